"""This module explains why a pod is missing or not ready, in the cluster's own words."""

import contextlib

from monarch.job.kubernetes import _pods
from monarch.job.kubernetes._api import Api, ApiError, Json

_LOG_LINES, _LOG_BYTES = 10, 4096
# A pod whose container has failed this often is not waited for.
_CRASHES_MAX = 5
_PERMANENT_REASONS = "InvalidImageName", "ErrImageNeverPull"


def of_pod(api: Api, pod: Json) -> str:
    """Says why a pod is not ready. Raises `RuntimeError` if waiting is of no use."""
    name = pod["metadata"]["name"]
    status = pod["status"]
    if _pods.is_on_dead_node(pod):
        return f"pod {name} is on the node {pod['spec'].get('nodeName')}, which does not answer"
    if _pods.is_ending(pod):
        return f"pod {name} is terminating"
    scheduled = _pods.condition(pod, "PodScheduled")
    if scheduled.get("status") == "False":
        return _describe(name, scheduled)
    if status.get("reason"):
        return _describe(name, status)
    for container in _pods.statuses(pod):
        waiting = container.get("state", {}).get("waiting", {})
        if waiting.get("reason") in _PERMANENT_REASONS:
            raise RuntimeError(_describe(name, waiting))
        if waiting.get("reason") == "CrashLoopBackOff":
            return _of_crash(api, name, container)
        if waiting.get("reason") not in (None, "ContainerCreating", "PodInitializing"):
            return _describe(name, waiting)
    phase = status.get("phase", "Pending")
    state = "is running, but not ready" if phase == "Running" else f"is {phase}"
    return f"pod {name} {state}{last_warning(api, 'uid', pod['metadata']['uid'])}"


def _describe(name: str, cause: Json) -> str:
    return f"pod {name}: {cause.get('reason')}: {cause.get('message', '')}".rstrip(": \n")


def _of_crash(api: Api, name: str, container: Json) -> str:
    end = container.get("lastState", {}).get("terminated", {})
    lines = end.get("message", "").splitlines()
    with contextlib.suppress(ApiError):  # the role may not allow it
        query = {"container": container["name"], "tailLines": _LOG_LINES, "limitBytes": _LOG_BYTES}
        log = api.request("GET", f"pods/{name}/log", None, previous="true", **query)
        lines += log.decode(errors="replace").splitlines()
    reason = (
        f"pod {name}: CrashLoopBackOff: {container['name']} ended with status "
        f"{end.get('exitCode')} ({end.get('reason')})" + "".join(f"\n  {line}" for line in lines)
    )
    if end.get("exitCode") and container["restartCount"] >= _CRASHES_MAX:
        raise RuntimeError(f"gave up after {_CRASHES_MAX} restarts: {reason}")
    return reason


def last_warning(api: Api, field: str, value: str) -> str:
    """Returns the last warning of the object with that uid or name, to follow a message, if any."""
    with contextlib.suppress(ApiError):
        events, _ = api.list("events", fieldSelector=f"involvedObject.{field}={value},type=Warning")
        if events:
            last = max(events, key=lambda e: e.get("lastTimestamp") or e.get("eventTime") or "")
            return f": {last.get('reason')}: {last.get('message')}"
    return ""
