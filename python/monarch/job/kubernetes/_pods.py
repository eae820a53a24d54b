"""This module reads what a pod's JSON says about its worker."""

from typing import NamedTuple

from monarch.job.kubernetes._api import Json
from monarch.job.kubernetes._mesh import check_port


class PodWorker(NamedTuple):
    """This identifies a worker. Two are equal if they are the same run of the same container."""

    pod: str
    uid: str
    restarts: int
    ip: str
    port: int

    @property
    def address(self) -> str:
        return (
            f"tcp://[{self.ip}]:{self.port}" if ":" in self.ip else f"tcp://{self.ip}:{self.port}"
        )


def port_in(container: Json) -> int | None:
    for variable in container.get("env", ()):
        if variable["name"] == "MONARCH_PORT" and "value" in variable:
            return check_port(variable["value"])
    return None


def worker_of(pod: Json, default_port: int) -> PodWorker:
    containers, metadata = pod["spec"]["containers"], pod["metadata"]
    container = next(filter(port_in, containers), containers[0])
    restarts = {each["name"]: each["restartCount"] for each in statuses(pod)}
    ip, port = pod["status"].get("podIP", ""), port_in(container) or default_port
    return PodWorker(
        metadata["name"], metadata["uid"], restarts.get(container["name"], 0), ip, port
    )


def statuses(pod: Json) -> list[Json]:
    status = pod["status"]
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def condition(pod: Json, kind: str) -> Json:
    return next((each for each in pod["status"].get("conditions", ()) if each["type"] == kind), {})


def is_ending(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def is_ready(pod: Json) -> bool:
    is_up = condition(pod, "Ready").get("status") == "True" and "podIP" in pod["status"]
    return is_up and not is_ending(pod)


def is_on_dead_node(pod: Json) -> bool:
    """Tells whether only Ready is cleared, as by the node controller. A kubelet clears both."""
    ready = condition(pod, "Ready")
    if ready.get("status") == "True" or ready.get("reason") == "ReadinessGatesNotReady":
        return False
    return condition(pod, "ContainersReady").get("status") == "True"
