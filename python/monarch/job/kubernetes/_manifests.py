"""This module writes the manifests of the Kubernetes objects that a job makes."""

import base64
import copy
import dataclasses
import hashlib
import math

from monarch._settings import store as config
from monarch.job.kubernetes._api import Json
from monarch.job.kubernetes._mesh import APP, APP_LABEL, JOB_LABEL, MESH_LABEL, Mesh
from monarch.job.kubernetes._pods import port_in

_KEY_FOLDER = "/var/run/monarch-key"
_KEY_GROUP = 65532  # any would do
# The worker has this long to end, once it has killed the procs that overran `preemption_grace`.
_EXIT_S = 5
# An fsGroup makes the kubelet change the group of every file in these.
_PERSISTENT_VOLUMES = {"persistentVolumeClaim", "csi", "iscsi", "fc"}


@dataclasses.dataclass(frozen=True)
class Manifests:
    """This class names and describes one job's objects. No two jobs share a name."""

    job_id: str
    namespace: str
    has_operator: bool

    @property
    def name(self) -> str:
        """The name of the Secret and of the Service."""
        return f"monarch-{self.job_id}"

    def workload(self, mesh: Mesh) -> str:
        """Returns the path of the object that makes the mesh's pods.

        Its name is cut short, because that of a StatefulSet has at most 52 characters.
        """
        suffix = hashlib.sha256(f"{self.job_id} {mesh.name}".encode()).hexdigest()[:10]
        if self.has_operator:
            return f"monarchmeshes/{mesh.name[:30]}{suffix}"
        return f"statefulsets/{mesh.name[:30]}-{suffix}"

    def selector(self, mesh: Mesh) -> str:
        return ",".join(f"{name}={value}" for name, value in self._pod_labels(mesh).items())

    def objects(self, meshes: list[Mesh], key: bytes) -> dict[str, Json]:
        """Returns the manifests by path, in the order in which to make them."""
        labels = {JOB_LABEL: self.job_id}
        core = {"apiVersion": "v1", "metadata": {"name": self.name, "labels": labels}}
        data = {"key": base64.b64encode(key).decode()}
        found = {f"secrets/{self.name}": core | {"kind": "Secret", "immutable": True, "data": data}}
        if not self.has_operator:
            spec = {"clusterIP": "None", "selector": labels, "publishNotReadyAddresses": True}
            found[f"services/{self.name}"] = core | {"kind": "Service", "spec": spec}
        return found | {self.workload(mesh): self._workload(mesh) for mesh in meshes}

    def _pod_labels(self, mesh: Mesh) -> dict[str, str]:
        if self.has_operator:  # the operator sets only these
            return {APP_LABEL: APP, MESH_LABEL: self.workload(mesh).partition("/")[2]}
        return {APP_LABEL: APP, MESH_LABEL: mesh.name, JOB_LABEL: self.job_id}

    def _workload(self, mesh: Mesh) -> Json:
        labels = mesh.labels | self._pod_labels(mesh) | {JOB_LABEL: self.job_id}
        name = self.workload(mesh).partition("/")[2]
        metadata = {"name": name, "labels": labels, "annotations": mesh.annotations}
        template = copy.deepcopy(mesh.template or {})
        template.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
        template["metadata"].setdefault("annotations", {}).update(mesh.annotations)
        pod = template["spec"]
        port = _run_worker(pod, mesh.port)
        _mount_key(pod, self.name)
        if self.has_operator:
            spec = {"replicas": mesh.hosts, "port": port, "podTemplate": template}
            kind = {"apiVersion": "monarch.pytorch.org/v1alpha1", "kind": "MonarchMesh"}
            return kind | {"metadata": metadata, "spec": spec}
        # Torch's ranks find rank 0 by its bare host name.
        searches = pod.setdefault("dnsConfig", {}).setdefault("searches", [])
        searches.append(f"{self.name}.{self.namespace}.svc.cluster.local")
        spec = {
            "replicas": mesh.hosts,
            "serviceName": self.name,
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": self._pod_labels(mesh)},
            "template": template,
        }
        return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": metadata, "spec": spec}


def _run_worker(pod: Json, default_port: int) -> int:
    """Fills in what the template leaves open, and returns the worker's port."""
    worker = pod["containers"][0]
    port = port_in(worker)
    if not port:
        port = default_port
        worker.setdefault("env", []).insert(0, {"name": "MONARCH_PORT", "value": str(port)})
    if not (worker.get("command") or worker.get("args")):
        worker["command"] = ["python", "-m", "monarch.job.kubernetes._worker"]
    worker.setdefault("name", "worker")
    worker.setdefault("readinessProbe", {"tcpSocket": {"port": port}, "periodSeconds": 2})
    grace_s = math.ceil(config.effective()["preemption_grace"])
    pod.setdefault("terminationGracePeriodSeconds", grace_s + _EXIT_S)
    mounted = {mount.get("mountPath", "").rstrip("/") for mount in worker.get("volumeMounts", ())}
    if "/dev/shm" not in mounted and not pod.get("hostIPC"):  # a container's own has 64 MiB
        _mount(pod, "monarch-shm", "/dev/shm", {"emptyDir": {"medium": "Memory"}})
    return port


def _mount_key(pod: Json, secret: str) -> None:
    """Mounts the job's key. The file is root's, so any other user needs to be in its group."""
    security = pod.setdefault("securityContext", {})
    if not any(_PERSISTENT_VOLUMES & set(volume) for volume in pod.get("volumes", ())):
        security.setdefault("fsGroup", _KEY_GROUP)
    elif "fsGroup" not in security:
        security["supplementalGroups"] = sorted({0, *security.get("supplementalGroups", ())})
    _mount(
        pod, "monarch-key", _KEY_FOLDER, {"secret": {"secretName": secret, "defaultMode": 0o440}}
    )
    variable = {"name": "MONARCH_KEY_FILE", "value": f"{_KEY_FOLDER}/key"}
    pod["containers"][0]["env"].insert(0, variable)


def _mount(pod: Json, name: str, path: str, source: Json) -> None:
    pod.setdefault("volumes", []).append({"name": name} | source)
    pod["containers"][0].setdefault("volumeMounts", []).append({"name": name, "mountPath": path})
