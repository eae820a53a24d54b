"""This module has the job whose hosts are pods, which it either makes or finds."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from monarch._base.say import say
from monarch._runtime.network import key as keys
from monarch._runtime.network.addresses import to_dial
from monarch._settings import store as config
from monarch.actor import HostMesh, attach_with_key
from monarch.job._host_targets import AttachedHost, HostTarget, MissingHost
from monarch.job._job import JobState, JobTrait, outcome
from monarch.job._worker_job import (
    Poller,
    WorkerJob,
    check_mesh,
    uninterrupted,
    wait_until_attached,
)
from monarch.job.kubernetes import _mesh
from monarch.job.kubernetes._api import Api, ApiError, ignoring
from monarch.job.kubernetes._config import KubeConfig, library
from monarch.job.kubernetes._manifests import Manifests
from monarch.job.kubernetes._mesh import JOB_LABEL, RANK_LABEL, ImageSpec, Mesh
from monarch.job.kubernetes._pods import PodWorker
from monarch.job.kubernetes._search import PodSearch, ReplacementSearch
from monarch.job.kubernetes._tunnel import Tunnel

_S = TypeVar("_S", bound=PodSearch)


@dataclasses.dataclass
class _Connections:
    """These are this process's connections to one job. They are not saved with it."""

    workers: dict[str, list[PodWorker]] = dataclasses.field(default_factory=dict)  # by mesh
    tunnels: dict[PodWorker, Tunnel] = dataclasses.field(default_factory=dict)
    relays: list[HostMesh] = dataclasses.field(default_factory=list)


_connections: dict[str | None, _Connections] = {}  # by `apply_id`


class KubernetesJob(WorkerJob):
    """This job has a pod for each host. Without `kubeconfig`, the script is in a pod itself."""

    def __init__(
        self,
        namespace: str,
        timeout: float | None = None,
        kubeconfig: KubeConfig | None = None,
        attach_to: str | None = None,
        *,
        use_operator: bool | None = None,
    ) -> None:
        super().__init__()
        library()
        label = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
        if not (isinstance(namespace, str) and re.fullmatch(label, namespace)):
            raise ValueError(f"{namespace!r} is not the name of a namespace")
        if not (timeout is None or (isinstance(timeout, int | float) and timeout >= 0)):
            raise ValueError(f"timeout is a number of seconds or None, not {timeout!r}")
        if not (kubeconfig is None or isinstance(kubeconfig, KubeConfig)):
            kind = type(kubeconfig).__name__
            raise TypeError(f"kubeconfig takes KubeConfig.from_path(PATH), not a {kind}")
        self._namespace = namespace
        self._use_operator = use_operator
        self._timeout_s = timeout
        self._kubeconfig = kubeconfig
        self._attach_to = None if attach_to is None else to_dial(attach_to)
        self._meshes: dict[str, Mesh] = {}
        self._has_operator = False
        self._made: list[str] = []  # the paths of its objects

    def add_mesh(
        self,
        name: str,
        num_replicas: int,
        label_selector: str | None = None,
        pod_rank_label: str = RANK_LABEL,
        image_spec: ImageSpec | None = None,
        port: int = 26600,
        pod_template: Any = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
    ) -> None:
        """Adds a mesh, whose pods the job makes if it is given `image_spec` or `pod_template`."""
        if self.active:
            raise RuntimeError("this job has started, so it cannot take more pods")
        _mesh.check_name(name)
        mesh = Mesh(name, check_mesh(name, num_replicas), _mesh.check_port(port), pod_rank_label)
        if image_spec is not None and pod_template is not None:
            raise ValueError("image_spec and pod_template are mutually exclusive")
        if image_spec is None and pod_template is None:
            if labels is not None or annotations is not None:
                raise ValueError("labels and annotations need image_spec or pod_template")
            # The pods of another job have a key of their own.
            default = f"{_mesh.APP_LABEL}={_mesh.APP},{_mesh.MESH_LABEL}={name},!{JOB_LABEL}"
            self._meshes[name] = dataclasses.replace(mesh, selector=label_selector or default)
            return
        if label_selector is not None or pod_rank_label != RANK_LABEL:
            raise ValueError(
                "label_selector and pod_rank_label find existing pods, so they cannot go with "
                "image_spec or pod_template"
            )
        template = pod_template if image_spec is None else _mesh.template_of_image(image_spec)
        self._meshes[name] = dataclasses.replace(
            mesh,
            template=_mesh.plain_template(template),
            labels=_mesh.check_texts("labels", labels),
            annotations=_mesh.check_texts("annotations", annotations),
        )

    def can_run(self, spec: JobTrait) -> bool:
        """If this job fits `spec`, it also takes over the way in which `spec` reaches it."""
        if not (isinstance(spec, KubernetesJob) and spec._settings() == self._settings()):
            return False
        self._kubeconfig = spec._kubeconfig
        self._attach_to = spec._attach_to
        self._timeout_s = spec._timeout_s
        return super().can_run(spec)

    def kill(self) -> None:
        """Deletes what the job made. If that is nothing, it lets go of the pods and raises."""
        super().kill()
        if self._meshes and not self._own_meshes:
            raise NotImplementedError(
                "this job only attaches to existing pods, which it leaves running: "
                "delete them with kubectl"
            )

    @property
    def _own_meshes(self) -> list[Mesh]:
        return [mesh for mesh in self._meshes.values() if mesh.template]

    @property
    def _manifests(self) -> Manifests:
        job_id = str(self._apply_id).replace("-", "")[:12]
        return Manifests(job_id, self._namespace, self._has_operator)

    def _api(self, retries: bool = True) -> contextlib.closing[Api]:
        return contextlib.closing(Api(self._kubeconfig, self._namespace, retries))

    def _settings(self) -> object:
        server = self._kubeconfig and self._kubeconfig.server
        return server, self._namespace, [*self._meshes.values()], self._use_operator

    def _check(self, client_script: str | None) -> None:
        super()._check(client_script)
        if not self._meshes:
            raise ValueError("this job has no pods: call add_mesh first")
        if self._attach_to and 0 < len(self._own_meshes) < len(self._meshes):
            raise ValueError(
                "attach_to cannot lead both to the job's own pods and to existing ones, which "
                "have another key: leave it out, or make two jobs"
            )

    def _start(self, client_script: str | None) -> None:
        assert self._key_text
        self._made = []
        with self._api() as api:
            api.get("pods", limit=1)  # a cluster that is out of reach fails with nothing made
            if not self._own_meshes:
                self._key_text = None
                return
            self._has_operator = self._finds_operator(api)
            for path, body in self._manifests.objects(self._own_meshes, self._key_text).items():
                self._make(api, path, body)
        say(f"made {', '.join(self._made)} in the namespace {self._namespace}")

    def _finds_operator(self, api: Api) -> bool:
        if self._use_operator is not False:
            absent = [404] if self._use_operator else [403, 404]
            with ignoring(*absent):
                api.get("monarchmeshes", limit=1)
                return True
        if self._use_operator:
            raise RuntimeError("use_operator is set, but this cluster has no MonarchMesh resource")
        return False

    def _make(self, api: Api, path: str, body: dict[str, Any]) -> None:
        self._made.append(path)
        # A custom resource's schema may leave out a template's metadata.
        validation = "Warn" if self._has_operator else "Strict"
        try:
            with uninterrupted():
                api.request("POST", path.partition("/")[0], body, fieldValidation=validation)
        except ApiError as error:
            if error.status == 409:  # the answer to an earlier try may have been lost
                return
            if not error.is_transient:
                self._made.remove(path)
            # An admission webhook may quote what it refuses.
            hidden = body.get("data", {}).get("key", "\0")
            raise ApiError(str(error).replace(hidden, "(the key)"), error.status) from None

    def _search(self, kind: type[_S], api: Api, mesh: Mesh) -> _S:
        if not mesh.template:
            return kind(api, mesh, mesh.selector, None)
        return kind(api, mesh, self._manifests.selector(mesh), self._manifests.workload(mesh))

    def _addresses(self) -> dict[str, list[str]]:
        poller = Poller(self._timeout_s, "timeout")
        found: dict[str, list[PodWorker]] = {}
        with self._api() as api:
            while True:  # one mesh may lose a pod while another is waited for
                before = found
                found = {
                    name: self._search(PodSearch, api, mesh).workers(range(mesh.hosts), poller)
                    for name, mesh in self._meshes.items()
                }
                if len(found) == 1 or found == before:
                    break
        _connections.setdefault(self._apply_id, _Connections()).workers = found
        return {name: [worker.address for worker in workers] for name, workers in found.items()}

    def _state(self) -> JobState:
        """Attaches with a relay for each key, since a worker dials only with its own key."""
        addresses = self._addresses()
        meshes = {}
        for is_own in True, False:
            alike = {
                name: listed
                for name, listed in addresses.items()
                if bool(self._meshes[name].template) == is_own
            }
            if not alike:
                continue
            key = self._key() if is_own else keys.load(None)
            via = None
            if relay := self._relay(alike):
                via = attach_with_key([relay], [], key)
                _connections[self._apply_id].relays.append(via)
                wait_until_attached(via)
            for name, listed in alike.items():
                replace = functools.partial(self._replace, name)
                meshes[name] = attach_with_key([*listed], [], key, replace, via)
        for mesh in meshes.values():
            wait_until_attached(mesh)
        return JobState({name: meshes[name] for name in addresses})

    def _attach_each_host(self, timeout_s: float) -> list[HostTarget]:
        targets: list[HostTarget] = []
        connections = _connections.setdefault(self._apply_id, _Connections())
        with self._api() as api:
            for name, mesh in self._meshes.items():
                ready = {}
                for rank, found in enumerate(self._search(PodSearch, api, mesh).current_workers()):
                    if isinstance(found, str):
                        targets.append(MissingHost(f"{name}[{rank}]", found))
                    else:
                        ready[f"{name}[{rank}]"] = found
                key = self._key() if mesh.template else keys.load(None)
                connections.workers[name] = [*ready.values()]
                addresses = [worker.address for worker in ready.values()]
                relay = self._relay({name: addresses}) if ready else None
                via = attach_with_key([relay], [], key) if relay else None
                for label, worker in ready.items():
                    targets.append(AttachedHost.at(label, worker.address, key, via))
        return targets

    def _relay(self, addresses: dict[str, list[str]]) -> str | None:
        if self._attach_to or not self._kubeconfig:
            return self._attach_to
        connections = _connections[self._apply_id]
        worker = connections.workers[next(iter(addresses))][0]
        if not (worker in connections.tunnels and connections.tunnels[worker].is_open):
            connections.tunnels[worker] = Tunnel(self._kubeconfig, self._namespace, worker)
        return connections.tunnels[worker].address

    def _replace(self, mesh: str, index: int) -> str:
        connections = _connections.get(self._apply_id)
        if not connections:
            raise RuntimeError("the job has been killed")
        wanted = self._meshes[mesh]
        lost = connections.workers[mesh][index]
        # The tunnel leads to the first pod of the first mesh that has the same key.
        is_own = bool(wanted.template)
        first = next(each for each in self._meshes.values() if bool(each.template) == is_own)
        tunnel = connections.tunnels.get(connections.workers[first.name][0])
        if tunnel and tunnel.worker == lost:
            tunnel.close()

        def require_tunnel() -> None:
            if tunnel and not tunnel.is_open:
                raise RuntimeError(
                    f"this script reached the cluster through pod {tunnel.worker.pod}, and has "
                    "lost that. The job still runs: start the script again"
                )

        poller = Poller(config.effective()["host_replacement_timeout"], "host_replacement_timeout")
        can_dial = not (self._kubeconfig or self._attach_to)
        with self._api() as api:
            search = self._search(ReplacementSearch, api, wanted)
            found = search.after(lost, index, can_dial, poller, require_tunnel)
        connections.workers[mesh][index] = found
        return found.address

    def _workloads_left(self, retries: bool) -> int:
        with self._api(retries) as api:
            return sum(api.exists(self._manifests.workload(mesh)) for mesh in self._own_meshes)

    def _is_complete(self) -> bool:
        return self._workloads_left(retries=True) == len(self._own_meshes)

    def _is_over(self) -> bool:
        """Says False for a cluster that is out of reach, so that a job in another can start."""
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            return not (self._own_meshes and self._workloads_left(retries=False))
        return False

    def _kill(self) -> None:
        connections = _connections.pop(self._apply_id, _Connections())
        with uninterrupted():
            for relay in connections.relays:
                outcome(relay.stop())
            for tunnel in connections.tunnels.values():
                tunnel.close()
            if self._made:
                self._delete_objects()

    def _delete_objects(self) -> None:
        failure = None
        with self._api() as api:
            for path in self._made[::-1]:
                try:
                    with ignoring(404):
                        api.request("DELETE", path, {"propagationPolicy": "Background"})
                    self._made.remove(path)
                except ApiError as error:
                    failure = error
                    if error.is_transient:
                        break
        if failure:
            say(f"to end the job, run: kubectl -n {self._namespace} delete {' '.join(self._made)}")
            raise failure
