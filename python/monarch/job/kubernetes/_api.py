"""This module talks to the API server in plain JSON, with retries, pages and watches."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

from monarch.job.kubernetes._config import KubeConfig, configuration, library

Json = dict[str, Any]

_REQUEST_TIMEOUT_S = 15
# A request is repeated for this long while the server is away or overloaded.
_RETRY_S = 20.0
_PAGE_ITEMS = 500
_GROUPS = {"statefulsets": "apis/apps/v1", "monarchmeshes": "apis/monarch.pytorch.org/v1alpha1"}


class ApiError(RuntimeError):
    """The API server has refused a request, or has not answered."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status  # 0 without an answer

    @property
    def is_transient(self) -> bool:
        return self.status in (0, 408, 429) or self.status >= 500


def url_of(settings: Any, namespace: str, path: str) -> str:
    group = _GROUPS.get(path.partition("/")[0], "api/v1")
    return f"{settings.host.rstrip('/')}/{group}/namespaces/{namespace}/{path}"


def credentials(settings: Any) -> dict[str, str]:
    """Returns the headers that authenticate a request. The client renews an expired token."""
    entries = settings.auth_settings().values()
    return {entry["key"]: entry["value"] for entry in entries if entry["value"]}


class Api:
    """This is a client of the API server, for one namespace.

    A path names a resource, such as `pods` or `pods/NAME/log`. The official client's generated
    classes are not used, because they drop the fields that they do not know.
    """

    def __init__(self, config: KubeConfig | None, namespace: str, retries: bool = True) -> None:
        self.settings = configuration(config)
        self.namespace = namespace
        self._retry_s = _RETRY_S if retries else 0
        self._pool = library().client.rest.RESTClientObject(self.settings).pool_manager

    def close(self) -> None:
        self._pool.clear()

    def request(self, method: str, path: str, body: Json | None = None, **query: object) -> bytes:
        deadline = time.monotonic() + self._retry_s
        pause_s = 0.05
        while True:
            try:
                with self._exchange(method, path, body, query) as response:
                    return bytes(response.data)
            except ApiError as error:
                if not error.is_transient or time.monotonic() + pause_s > deadline:
                    raise
            time.sleep(pause_s)
            pause_s *= 2

    def get(self, path: str, **query: object) -> Json:
        found: Json = json.loads(self.request("GET", path, None, **query))
        return found

    def exists(self, path: str) -> bool:
        with ignoring(404):
            return "deletionTimestamp" not in self.get(path)["metadata"]
        return False

    def list(self, path: str, **query: object) -> tuple[list[Json], str]:
        """Returns the items, and the version to watch from. Raises 410 if a page has expired."""
        items: list[Json] = []
        while True:
            page = self.get(path, limit=_PAGE_ITEMS, **query)
            items += page.get("items") or []
            if not page["metadata"].get("continue"):
                return items, page["metadata"]["resourceVersion"]
            query["continue"] = page["metadata"]["continue"]

    def watch(self, path: str, **query: object) -> Iterator[Json]:
        with self._exchange("GET", path, None, query | {"watch": "true"}) as response:
            rest = b""
            for chunk in response.stream():
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    if event["type"] == "ERROR":
                        status = event["object"]
                        raise ApiError(f"cannot watch {path}: {status['message']}", status["code"])
                    yield event

    @contextlib.contextmanager
    def _exchange(self, method: str, path: str, body: Json | None, query: Json) -> Iterator[Any]:
        from urllib3.exceptions import HTTPError

        try:
            response = self._pool.request(
                method,
                f"{url_of(self.settings, self.namespace, path)}?{urlencode(query)}",
                body=body and json.dumps(body),
                headers=credentials(self.settings) | {"Content-Type": "application/json"},
                timeout=_REQUEST_TIMEOUT_S,
                retries=False,
                preload_content=False,
            )
            with contextlib.closing(response):
                if response.status >= 300:
                    why = _message(response.data) or response.reason
                    raise ApiError(
                        f"Kubernetes answered {response.status} to {method} {path} in the "
                        f"namespace {self.namespace}: {why}",
                        response.status,
                    )
                yield response
        except HTTPError as error:
            why = getattr(error.__cause__, "strerror", None) or error
            raise ApiError(f"no answer from Kubernetes at {self.settings.host}: {why}", 0) from None


def _message(body: bytes) -> str:
    with contextlib.suppress(ValueError, KeyError, TypeError):
        return str(json.loads(body)["message"])
    return ""


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status not in statuses:
            raise


class Informer:
    """An informer keeps a copy of the objects that a selector matches, by listing and watching."""

    def __init__(self, api: Api, path: str, selector: str) -> None:
        self._api = api
        self._path = path
        self._selector = selector
        self._version = ""
        self.objects: dict[str, Json] = {}

    def follow(self, seconds: int) -> Iterator[None]:
        """Yields at once, and at each change. However it ends, the next call goes on from there."""
        try:
            if not self._version:
                items, self._version = self._api.list(self._path, labelSelector=self._selector)
                self.objects = {item["metadata"]["name"]: item for item in items}
            yield
            for event in self._api.watch(
                self._path,
                labelSelector=self._selector,
                resourceVersion=self._version,
                allowWatchBookmarks="true",
                timeoutSeconds=seconds,
            ):
                metadata = event["object"]["metadata"]
                self._version = metadata["resourceVersion"]
                if event["type"] == "DELETED":
                    self.objects.pop(metadata["name"], None)
                elif event["type"] != "BOOKMARK":
                    self.objects[metadata["name"]] = event["object"]
                yield
        except ApiError as error:
            if error.status != 410:
                raise
            self._version = ""
