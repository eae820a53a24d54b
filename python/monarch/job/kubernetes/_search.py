"""This module waits for the ready pods of one mesh."""

import math
import socket
import time
from collections.abc import Callable, Sequence

from monarch._base.say import say
from monarch.job._worker_job import Poller
from monarch.job.kubernetes import _pods, _reasons
from monarch.job.kubernetes._api import Api, ApiError, Informer, Json, ignoring
from monarch.job.kubernetes._mesh import RANK_LABEL, Mesh
from monarch.job.kubernetes._pods import PodWorker

# After watching for this long, a search looks for the reason of the delay, and at the time.
_WATCH_S = 2
# A pod that is still there this long after its termination grace is removed by force.
_OVERDUE_S = 15
# Kubernetes takes up to 50 s to notice a dead node. A pod that stays ready for longer is alive.
_NOTICE_S = 60
_PROBE_S = 1
# An API server that has just started refuses everybody, until it has read the roles.
_SERVER_START_S = 30


class PodSearch:
    """This search watches a mesh's pods until each rank has a worker."""

    def __init__(self, api: Api, mesh: Mesh, selector: str, workload: str | None) -> None:
        """`workload` is the path of what makes the pods, if they are the job's own."""
        self._api = api
        self._mesh = mesh
        self._selector = selector
        self._workload = workload
        self._informer = Informer(api, "pods", selector)
        self._ending_since: dict[str, float] = {}  # by uid
        self._shown: set[str] = set()

    def workers(self, ranks: Sequence[int], poller: Poller) -> list[PodWorker]:
        unavailable_at = -math.inf
        while True:
            try:
                for _ in self._informer.follow(_WATCH_S):
                    pods = self._by_rank()
                    if all(rank in pods and self._is_usable(pods[rank]) for rank in ranks):
                        return [_pods.worker_of(pods[rank], self._mesh.port) for rank in ranks]
                reason = self._unblock(ranks)
            except ApiError as error:
                if error.is_transient:
                    unavailable_at = time.monotonic()
                elif time.monotonic() - unavailable_at > _SERVER_START_S:
                    raise
                reason = f"{error}; asking again"
            poller.pause(reason, quietly=reason in self._shown)
            self._shown.add(reason)

    def current_workers(self) -> list[PodWorker | str]:
        """Returns each rank's worker, or else the reason why it has none. It waits for no pod."""
        next(self._informer.follow(0), None)
        pods = self._by_rank()
        return [self._worker_or_reason(rank, pods.get(rank)) for rank in range(self._mesh.hosts)]

    def _worker_or_reason(self, rank: int, pod: Json | None) -> PodWorker | str:
        try:
            if not pod:
                return self._why_absent(rank)
            if _pods.is_ready(pod):
                return _pods.worker_of(pod, self._mesh.port)
            return self._why_not_ready(pod)
        except RuntimeError as error:
            return str(error)

    def _is_usable(self, pod: Json) -> bool:
        return _pods.is_ready(pod)

    def _by_rank(self) -> dict[int, Json]:
        found: dict[int, Json] = {}
        for name, pod in self._informer.objects.items():
            label = pod["metadata"].get("labels", {}).get(self._mesh.rank_label, "")
            if not label and self._workload:  # before Kubernetes 1.28
                label = name.rpartition("-")[2]
            if not label.isdecimal() or int(label) >= self._mesh.hosts:
                continue
            rank = int(label)
            if rank not in found or not _pods.is_ready(found[rank]):
                found[rank] = pod
            elif _pods.is_ready(pod):
                raise RuntimeError(
                    f"the pods {found[rank]['metadata']['name']} and {name} both have rank {rank} "
                    f"in the mesh {self._mesh.name!r}: narrow its label_selector"
                )
        return found

    def _unblock(self, ranks: Sequence[int]) -> str:
        """Removes the pods that are stuck, and returns the reason for waiting."""
        pods = self._by_rank()
        unready = [rank for rank in ranks if not (rank in pods and self._is_usable(pods[rank]))]
        for pod in (pods[rank] for rank in unready if rank in pods):
            if self._workload and self._is_stuck(pod):
                self._remove(pod)
        if not unready:
            return f"the mesh {self._mesh.name!r} is almost ready"
        if absent := [rank for rank in unready if rank not in pods]:
            reason = self._why_absent(absent[0])
        else:
            reason = self._why_not_ready(pods[unready[0]])
        listed = ", ".join(map(str, unready[:8])) + (", ..." if unready[8:] else "")
        return f"the mesh {self._mesh.name!r} is missing ranks [{listed}]: {reason}"

    def _why_not_ready(self, pod: Json) -> str:
        return _reasons.of_pod(self._api, pod)

    def _why_absent(self, rank: int) -> str:
        if not self._workload:
            hint = "" if self._mesh.rank_label == RANK_LABEL else " (see pod_rank_label)"
            return (
                f"no pod in the namespace {self._api.namespace} matches {self._selector} and has "
                f"the label {self._mesh.rank_label}={rank}{hint}"
            )
        if not self._api.exists(self._workload):
            raise RuntimeError(f"{self._workload} has been deleted: kill() the job, and start anew")
        kind, _, name = self._workload.partition("/")
        warning = _reasons.last_warning(self._api, "name", name)
        if kind == "monarchmeshes" and not warning:
            warning = ". If its operator does not run, give use_operator=False"
        return f"{self._workload} has not made pod {rank}{warning}"

    def _is_stuck(self, pod: Json) -> bool:
        if not _pods.is_ending(pod):
            return False
        metadata = pod["metadata"]
        now = time.monotonic()
        waited_s = now - self._ending_since.setdefault(metadata["uid"], now)
        is_overdue = waited_s > metadata.get("deletionGracePeriodSeconds", 0) + _OVERDUE_S
        return is_overdue or _pods.is_on_dead_node(pod)

    def _remove(self, pod: Json) -> None:
        """Removes a pod by force, where a StatefulSet would wait for its dead node to confirm.

        That is safe, because a host that is cut off ends its own procs.
        """
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        if uid not in self._shown:
            say(f"removing pod {name}, which is stuck on the node {pod['spec'].get('nodeName')}")
            self._shown.add(uid)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        with ignoring(404, 409):
            self._api.request("DELETE", f"pods/{name}", options)


class ReplacementSearch(PodSearch):
    """This search waits for a worker to replace a lost one, whose pod may still count as ready."""

    def after(
        self, lost: PodWorker, rank: int, can_dial: bool, poller: Poller, check: Callable[[], None]
    ) -> PodWorker:
        """Waits for the successor of `lost`. `check` raises once no worker would be of use."""
        self._lost = lost
        self._can_dial = can_dial
        self._began = time.monotonic()
        self._check = check
        return self.workers([rank], poller)[0]

    def _is_usable(self, pod: Json) -> bool:
        self._check()
        if not _pods.is_ready(pod):
            return False
        if _pods.worker_of(pod, self._mesh.port) != self._lost:
            return True
        if not self._can_dial:
            return time.monotonic() - self._began > _NOTICE_S
        try:  # it may only have been cut off
            socket.create_connection((self._lost.ip, self._lost.port), _PROBE_S).close()
        except OSError:
            return False
        return True

    def _why_not_ready(self, pod: Json) -> str:
        if _pods.is_ready(pod):
            return f"pod {self._lost.pod} does not answer, and Kubernetes has yet to notice"
        return super()._why_not_ready(pod)

    def _is_stuck(self, pod: Json) -> bool:
        return _pods.is_on_dead_node(pod) or super()._is_stuck(pod)
