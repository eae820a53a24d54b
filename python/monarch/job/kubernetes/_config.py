"""This module says which cluster a job is in, and finds this process's credentials for it."""

import contextlib
import dataclasses
import os
from typing import Any

# What `from_config` was last given for each server, for the jobs that this process loads.
_given: dict[str, Any] = {}


def library() -> Any:
    """Imports the official client, which workers do not need."""
    try:
        import kubernetes.client
    except ImportError as error:
        raise ImportError(
            f"KubernetesJob needs the Kubernetes client ({error}): "
            'run `pip install "monarch-cpp[kubernetes]"`'
        ) from None
    return kubernetes


@dataclasses.dataclass(frozen=True)
class KubeConfig:
    """This names the cluster for a script that is outside it. It is pickled without credentials."""

    server: str
    path: str | None = None
    context: str | None = None
    _configuration: Any = dataclasses.field(default=None, repr=False, compare=False)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], context: str | None = None) -> "KubeConfig":
        """Reads a kubeconfig, and keeps to `context` or to the one that is current now."""
        files = os.fspath(path).split(os.pathsep)
        path = os.pathsep.join(os.path.abspath(os.path.expanduser(file)) for file in files)
        servers, current = _contexts(path)
        context = context or current
        if context not in servers:
            raise ValueError(f"{path} has no context {context!r}, but has {list(servers)}")
        return cls(servers[context], path, context)

    @classmethod
    def from_config(cls, config: Any) -> "KubeConfig":
        """Takes a `kubernetes.client.Configuration`."""
        if not isinstance(config, library().client.Configuration):
            raise TypeError(
                f"expected a kubernetes.client.Configuration, not a {type(config).__name__}"
            )
        server = config.host.rstrip("/")
        _given[server] = config
        return cls(server, _configuration=config)

    def __reduce__(self) -> tuple[Any, ...]:
        return KubeConfig, (self.server, self.path, self.context)


def configuration(config: KubeConfig | None) -> Any:
    """Returns the client's settings, with credentials. None means this pod's service account."""
    client = library()
    if config and not config.path:
        if given := config._configuration or _given.get(config.server):
            return given
        config = _find(config.server)
    loaded = client.client.Configuration()
    try:
        if config is None:
            client.config.load_incluster_config(loaded)
            return loaded
        client.config.load_kube_config(config.path, config.context, loaded, persist_config=False)
    except client.config.ConfigException as error:
        raise RuntimeError(
            f"cannot use the context {config.context!r} of {config.path}: {error}"
            if config
            else f"this script is not in a pod that has a service account ({error}) From outside "
            'the cluster, give kubeconfig=KubeConfig.from_path("~/.kube/config")'
        ) from None
    if loaded.host.rstrip("/") != config.server:
        raise RuntimeError(
            f"this job is at {config.server}, but {config.path} now leads to {loaded.host}"
        )
    return loaded


def _find(server: str) -> KubeConfig:
    path = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    with contextlib.suppress(FileNotFoundError):
        servers, current = _contexts(path)
        for context in sorted(servers, key=lambda name: name != current):
            if servers[context] == server:
                return KubeConfig(server, path, context)
    raise RuntimeError(
        f"a saved job holds no credentials, and {path} has none for {server}: "
        "set KUBECONFIG to a file that has, or call KubeConfig.from_config first"
    )


def _contexts(path: str) -> tuple[dict[str, str], str]:
    """Returns the server of each context, and the current context. It runs no credential plugin."""
    merger = library().config.kube_config.KubeConfigMerger
    if not any(map(os.path.exists, path.split(os.pathsep))):
        raise FileNotFoundError(f"the kubeconfig {path} does not exist")
    try:
        merged = merger(path).config
        clusters = {each["name"]: each["cluster"]["server"] for each in merged["clusters"]}
        servers = {
            each["name"]: clusters.get(each["context"]["cluster"], "").rstrip("/")
            for each in merged["contexts"]
        }
        return servers, merged.safe_get("current-context")
    except OSError:
        raise
    except Exception as error:  # its text may quote a token
        raise ValueError(f"{path} is not a valid kubeconfig ({type(error).__name__})") from None
