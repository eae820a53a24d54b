"""Waits for the ready pods of one mesh."""

import math
import socket
import time
from collections.abc import Callable, Sequence

from monarch._base.say import say
from monarch.job._worker_job import Wait
from monarch.job.kubernetes import _pods, _reasons
from monarch.job.kubernetes._api import Api, ApiError, Json, Mirror, ignoring
from monarch.job.kubernetes._mesh import RANK_LABEL, Mesh
from monarch.job.kubernetes._pods import Worker

# After each such stretch of watching, it looks for the reason and at the time.
_WATCH_S = 2
# A pod that is still there this long after its termination grace is removed by force.
_OVERDUE_S = 15
# Kubernetes takes up to 50 s to notice a dead node. A pod that stays ready for longer is alive.
_NOTICE_S = 60
_PROBE_S = 1
# An API server that has just started refuses everybody, until it has read the roles.
_SERVER_START_S = 30


class Search:
    def __init__(self, api: Api, mesh: Mesh, selector: str, workload: str | None) -> None:
        """`workload` is the path of what makes the pods, if they are the job's own."""
        self._api, self._mesh, self._selector, self._workload = api, mesh, selector, workload
        self._mirror = Mirror(api, "pods", selector)
        self._ending_since: dict[str, float] = {}  # by uid
        self._shown: set[str] = set()

    def workers(self, ranks: Sequence[int], wait: Wait) -> list[Worker]:
        away_at = -math.inf
        while True:
            try:
                for _ in self._mirror.follow(_WATCH_S):
                    pods = self._by_rank()
                    if all(rank in pods and self._serves(pods[rank]) for rank in ranks):
                        return [_pods.worker_of(pods[rank], self._mesh.port) for rank in ranks]
                reason = self._attend(ranks)
            except ApiError as error:
                if error.may_pass:
                    away_at = time.monotonic()
                elif time.monotonic() - away_at > _SERVER_START_S:
                    raise
                reason = f"{error}; asking again"
            wait.pause(reason, quietly=reason in self._shown)
            self._shown.add(reason)

    def _serves(self, pod: Json) -> bool:
        return _pods.is_ready(pod)

    def _by_rank(self) -> dict[int, Json]:
        found: dict[int, Json] = {}
        for name, pod in self._mirror.objects.items():
            label = pod["metadata"].get("labels", {}).get(self._mesh.rank_label, "")
            if not label and self._workload:  # before Kubernetes 1.28
                label = name.rpartition("-")[2]
            if not label.isdecimal() or (rank := int(label)) >= self._mesh.hosts:
                continue
            if rank not in found or not _pods.is_ready(found[rank]):
                found[rank] = pod
            elif _pods.is_ready(pod):
                raise RuntimeError(
                    f"the pods {found[rank]['metadata']['name']} and {name} both have rank {rank} "
                    f"in the mesh {self._mesh.name!r}: narrow its label_selector"
                )
        return found

    def _attend(self, ranks: Sequence[int]) -> str:
        """Clears away the pods that are stuck, and gives the reason for waiting."""
        pods = self._by_rank()
        late = [rank for rank in ranks if not (rank in pods and self._serves(pods[rank]))]
        for pod in (pods[rank] for rank in late if rank in pods):
            if self._workload and self._is_stuck(pod):
                self._remove(pod)
        if not late:
            return f"the mesh {self._mesh.name!r} is almost ready"
        if absent := [rank for rank in late if rank not in pods]:
            reason = self._why_absent(absent[0])
        else:
            reason = self._why_late(pods[late[0]])
        listed = ", ".join(map(str, late[:8])) + (", ..." if late[8:] else "")
        return f"the mesh {self._mesh.name!r} is missing ranks [{listed}]: {reason}"

    def _why_late(self, pod: Json) -> str:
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
        metadata, now = pod["metadata"], time.monotonic()
        waited_s = now - self._ending_since.setdefault(metadata["uid"], now)
        is_overdue = waited_s > metadata.get("deletionGracePeriodSeconds", 0) + _OVERDUE_S
        return is_overdue or _pods.is_on_dead_node(pod)

    def _remove(self, pod: Json) -> None:
        """A StatefulSet waits for the dead node's word. We need not: a lost host ends its procs."""
        name, uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        if uid not in self._shown:
            say(f"removing pod {name}, which is stuck on the node {pod['spec'].get('nodeName')}")
            self._shown.add(uid)
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        with ignoring(404, 409):
            self._api.request("DELETE", f"pods/{name}", options)


class Succession(Search):
    """For a worker that was lost, whose pod may still be called ready."""

    def after(
        self, lost: Worker, rank: int, can_dial: bool, wait: Wait, check: Callable[[], None]
    ) -> Worker:
        """`check` raises when no worker would be of use any more."""
        self._lost, self._can_dial, self._began = lost, can_dial, time.monotonic()
        self._check = check
        return self.workers([rank], wait)[0]

    def _serves(self, pod: Json) -> bool:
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

    def _why_late(self, pod: Json) -> str:
        if _pods.is_ready(pod):
            return f"pod {self._lost.pod} does not answer, and Kubernetes has yet to notice"
        return super()._why_late(pod)

    def _is_stuck(self, pod: Json) -> bool:
        return _pods.is_on_dead_node(pod) or super()._is_stuck(pod)
