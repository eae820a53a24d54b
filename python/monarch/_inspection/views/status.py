"""This module formats a snapshot for `monarch status`, as JSON or as text.

In the text, procs that are alike share their lines.
"""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from monarch._inspection.client.diagnosis import Diagnosis
from monarch._inspection.client.formatting import counted, duration, listed, numbers, size
from monarch._inspection.client.job_client import JsonObject
from monarch._inspection.client.kinds import HostReachability, ProcState
from monarch._inspection.client.ranges import from_ranges
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus

#: This number changes when a reader of the JSON would have to.
FORMAT = 1
_FAILURES_SHOWN = 5
_STATE_TEXTS = {
    ProcState.BUSY: "holding the GIL",
    ProcState.PAUSED: "at a breakpoint",
    ProcState.SILENT: "not answering",
}
# A proc stands out if one of these measures exceeds twice the median by its margin.
_MEASURES: list[tuple[Callable[[ProcStatus], float], float]] = [
    (lambda proc: max((handler["age"] for _, handler in proc.handlers()), default=0), 1),
    (lambda proc: sum(actor["queued"] for actor in proc.actors), 8),
    (lambda proc: proc.memory_bytes, 256 << 20),
]
_MAIN_THREAD = 0  # as the sender of a call


def as_json(snapshot: JobSnapshot, diagnoses: list[Diagnosis]) -> JsonObject:
    living_meshes = {proc.mesh_id for proc in snapshot.procs}
    return {
        "format": FORMAT,
        "job": {"pid": snapshot.pid, "command": snapshot.command, "directory": snapshot.directory},
        "time": snapshot.time,
        "problems": [
            {
                "kind": diagnosis.kind,
                "text": diagnosis.text,
                "culprits": [[proc.mesh, proc.rank] for proc in diagnosis.culprits],
            }
            for diagnosis in diagnoses
        ],
        "hosts": [
            {name: value for name, value in vars(host).items() if name != "agent_answer"}
            for host in snapshot.hosts.values()
        ],
        "meshes": [
            {"name": mesh["name"], "sizes": dict(zip(mesh["labels"], mesh["sizes"], strict=True))}
            for mesh_id, mesh in snapshot.meshes.items()
            if mesh_id in living_meshes
        ],
        "procs": [
            {field.name: getattr(proc, field.name) for field in dataclasses.fields(proc)}
            for proc in snapshot.procs
        ],
        "failures": snapshot.failures,
    }


def headline(snapshot: JobSnapshot) -> str:
    hosts = sum(host.state is not HostReachability.LOST for host in snapshot.hosts.values())
    procs = sum(not (proc.has_ended or proc.is_controller) for proc in snapshot.procs)
    age = f"{duration(snapshot.procs[0].age)}, " if snapshot.procs else ""
    counts = f"{counted(hosts, 'host')}, {counted(procs, 'proc')}"
    return f"{snapshot.command} (pid {snapshot.pid}): {age}{counts}"


def as_text(snapshot: JobSnapshot, diagnoses: list[Diagnosis]) -> str:
    problems = [f"! {diagnosis.text}" for diagnosis in diagnoses]
    paragraphs = [[headline(snapshot)], problems, list(_tree(snapshot))]
    if failures := list(recent_failures(snapshot)):
        paragraphs.append(["Recent failures:", *(f"  {line}" for line in failures)])
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def recent_failures(snapshot: JobSnapshot) -> Iterator[str]:
    yield from {host.report.partition("\n")[0] for host in snapshot.hosts.values() if host.report}
    alike = defaultdict(list)
    for failure in snapshot.failures:
        alike[failure["name"], failure["summary"]].append(failure)
    for (name, summary), failures in list(alike.items())[-_FAILURES_SHOWN:]:
        ago = duration(max(snapshot.time - failures[-1]["time"], 0))
        yield f"{ago} ago: {name}[{numbers(each['rank'] for each in failures)}] {summary}"


def similar_procs(snapshot: JobSnapshot) -> list[list[ProcStatus]]:
    """Groups the procs that do the same. Those that stand out by age, queue or memory are apart."""
    alike = defaultdict(list)
    for proc in snapshot.procs:
        running = [(a["id"], sorted({r["method"] for r in a["running"]})) for a in proc.actors]
        waits = sorted({(wait["sender"], wait["actor"], wait["method"]) for wait in proc.waits})
        key = proc.mesh_id, proc.state, proc.end, proc.restarts, running, waits, _operations(proc)
        alike[repr(key)].append(proc)
    groups: list[list[ProcStatus]] = []
    for procs in alike.values():
        limits = [
            (measure, 2 * statistics.median_low(map(measure, procs)) + margin)
            for measure, margin in _MEASURES
        ]
        by_excess = defaultdict(list)
        for proc in procs:
            excess = tuple(measure(proc) > limit for measure, limit in limits)
            by_excess[excess].append(proc)
        groups += by_excess.values()
    return groups


def _operations(proc: ProcStatus) -> list[str]:
    """Returns what the proc has under way in its process groups."""
    return sorted({each["what"] for group in proc.groups for each in group["open"]})


def _range_of(values: list[Any], format_one: Callable[[Any], str]) -> str:
    least, most = format_one(min(values)), format_one(max(values))
    return least if least == most else f"{least} to {most}"


def title(procs: list[ProcStatus]) -> str:
    """Names some procs of one mesh."""
    if procs[0].is_controller:
        return "controller"
    return f"{procs[0].mesh}[{numbers(proc.rank for proc in procs)}]"


def state_text(proc: ProcStatus) -> str:
    text = proc.end or _STATE_TEXTS.get(proc.state, proc.state.value)
    return f"{text}, restarted {counted(proc.restarts, 'time')}" if proc.restarts else text


def _tree(snapshot: JobSnapshot) -> Iterator[str]:
    """Gives the lines of the hosts, with their procs below them, and their actors below those."""
    by_hosts = defaultdict(list)
    for procs in similar_procs(snapshot):
        by_hosts[tuple(sorted({proc.host for proc in procs}))].append(procs)
    actor_names = snapshot.actor_names()
    for indices, groups in sorted(by_hosts.items()):
        first, last = snapshot.hosts[indices[0]].name, snapshot.hosts[indices[-1]].name
        host_names = first if first == last else f"{first} … {last}"
        yield f"{listed('host', indices)} ({host_names})"
        for procs in groups:
            yield f"  {title(procs)}: {_summary(procs)}"
            yield from (f"    {line}" for line in _details(procs, actor_names))


def _summary(procs: list[ProcStatus]) -> str:
    first = procs[0]
    parts = [state_text(first)]
    if len(procs) == 1 and first.pid > 0:
        parts.append(f"pid {first.pid}")
    if first.memory_bytes:
        parts.append(_range_of([proc.memory_bytes for proc in procs], size))
    if on_gpu := [proc.program["gpu_bytes"] for proc in procs if "gpu_bytes" in proc.program]:
        parts.append(f"{_range_of(on_gpu, size)} on the GPU")
    return ", ".join(parts)


def _details(procs: list[ProcStatus], actor_names: dict[int, str]) -> Iterator[str]:
    first = procs[0]
    if not first.actors:
        yield from (f"last seen in {name}" for name in first.last_seen_running)
    yield from _waits(procs, _MAIN_THREAD, actor_names)
    for index, actor in enumerate(first.actors):
        yield f"{actor['name']}: {activity([proc.actors[index] for proc in procs])}"
        yield from (f"  {line}" for line in _waits(procs, actor["id"], actor_names))
    operations = [each for proc in procs for group in proc.groups for each in group["open"]]
    for what in _operations(first):
        ages = [each["age"] for each in operations if each["what"] == what]
        yield f"in {what} for {_range_of(ages, duration)}"


def activity(actors: list[JsonObject]) -> str:
    """Says what some ranks of one actor are running, and what they have queued."""
    ages_by_method = defaultdict(list)
    for actor in actors:
        for handler in actor["running"]:
            ages_by_method[handler["method"]].append(handler["age"])
    parts = [f"{method} for {_range_of(ages, duration)}" for method, ages in ages_by_method.items()]
    if not parts:
        parts.append("idle")
    concurrent = [actor["concurrent"] for actor in actors]
    if max(concurrent) > 1:
        parts.append(f"{_range_of(concurrent, str)} at once")
    queued = [actor["queued"] for actor in actors]
    if any(queued):
        methods = list(dict.fromkeys(method for actor in actors for method in actor["next"]))
        parts.append(f"{_range_of(queued, str)} queued ({', '.join(methods[:3])})")
    if any(actor["stopping"] for actor in actors):
        parts.append("stopping")
    return ", ".join(parts)


def _waits(procs: list[ProcStatus], sender: int, actor_names: dict[int, str]) -> Iterator[str]:
    alike = defaultdict(list)
    for proc in procs:
        for wait in proc.waits:
            if wait["sender"] == sender:
                alike[wait["actor"], wait["method"]].append(wait)
    for (actor, method), waits in alike.items():
        ranks = numbers(rank for wait in waits for rank in from_ranges(wait["ranks"]))
        ages = _range_of([wait["age"] for wait in waits], duration)
        yield f"waits for {actor_names.get(actor, 'rank')}[{ranks}].{method}, called {ages} ago"
