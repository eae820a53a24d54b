"""A picture as text, in which like ranks share a line; and as JSON."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from monarch._inspection.client.diagnosis import Problem
from monarch._inspection.client.formatting import counted, duration, listed, numbers, size
from monarch._inspection.client.probe import members
from monarch._inspection.client.snapshot import Facts, JobSnapshot, Proc

#: Changes when a reader of the JSON would have to.
FORMAT = 1
_FAILURES_SHOWN = 5
_STATES = {"busy": "holding the GIL", "paused": "at a breakpoint", "silent": "not answering"}


def as_json(picture: JobSnapshot, problems: list[Problem]) -> Facts:
    return {
        "format": FORMAT,
        "job": {"pid": picture.pid, "command": picture.command, "directory": picture.directory},
        "time": picture.time,
        "problems": [
            {
                "kind": each.kind,
                "text": each.text,
                "culprits": [[p.mesh, p.rank] for p in each.culprits],
            }
            for each in problems
        ],
        "hosts": [
            {name: value for name, value in vars(host).items() if name != "facts"}
            for host in picture.hosts.values()
        ],
        "meshes": [
            {"name": mesh["name"], "sizes": dict(zip(mesh["labels"], mesh["sizes"], strict=True))}
            for number, mesh in picture.meshes.items()
            if number in {proc.mesh_id for proc in picture.procs}
        ],
        "procs": [
            {f.name: getattr(p, f.name) for f in dataclasses.fields(p)} for p in picture.procs
        ],
        "failures": picture.failures,
    }


def headline(picture: JobSnapshot) -> str:
    hosts = sum(host.state != "lost" for host in picture.hosts.values())
    procs = sum(not (proc.has_ended or proc.is_controller) for proc in picture.procs)
    age = f"{duration(picture.procs[0].age)}, " if picture.procs else ""
    counts = f"{counted(hosts, 'host')}, {counted(procs, 'proc')}"
    return f"{picture.command} (pid {picture.pid}): {age}{counts}"


def as_text(picture: JobSnapshot, problems: list[Problem]) -> str:
    parts = [[headline(picture)], [f"! {each.text}" for each in problems], list(_tree(picture))]
    if failures := list(recent_failures(picture)):
        parts.append(["Recent failures:", *(f"  {line}" for line in failures)])
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def recent_failures(picture: JobSnapshot) -> Iterator[str]:
    yield from {host.report.partition("\n")[0] for host in picture.hosts.values() if host.report}
    alike = defaultdict(list)
    for each in picture.failures:
        alike[each["name"], each["summary"]].append(each)
    for (name, summary), own in list(alike.items())[-_FAILURES_SHOWN:]:
        ago = duration(max(picture.time - own[-1]["time"], 0))
        yield f"{ago} ago: {name}[{numbers(each['rank'] for each in own)}] {summary}"


def folded(picture: JobSnapshot) -> list[list[Proc]]:
    """Procs that are alike, without those that stand out by age, queue or memory."""
    alike = defaultdict(list)
    for proc in picture.procs:
        running = [(a["id"], sorted({r["method"] for r in a["running"]})) for a in proc.actors]
        waits = {(each["sender"], each["actor"], each["method"]) for each in proc.waits}
        key = proc.mesh_id, proc.state, proc.end, proc.restarts, running, sorted(waits), _open(proc)
        alike[repr(key)].append(proc)
    folds: list[list[Proc]] = []
    measures: list[tuple[Callable[[Proc], float], float]] = [
        (lambda proc: max((each["age"] for _, each in proc.handlers()), default=0), 1),
        (lambda proc: sum(actor["queued"] for actor in proc.actors), 8),
        (lambda proc: proc.memory_bytes, 256 << 20),
    ]
    for procs in alike.values():
        limits = [2 * statistics.median_low(map(f, procs)) + margin for f, margin in measures]
        parts = defaultdict(list)
        for proc in procs:
            parts[tuple(f(proc) > n for (f, _), n in zip(measures, limits, strict=True))].append(
                proc
            )
        folds += parts.values()
    return folds


def _open(proc: Proc) -> list[str]:
    return sorted({each["what"] for group in proc.groups for each in group["open"]})


def spread(values: list[Any], say: Callable[[Any], str]) -> str:
    least, most = say(min(values)), say(max(values))
    return least if least == most else f"{least} to {most}"


def title(procs: list[Proc]) -> str:
    return (
        "controller"
        if procs[0].is_controller
        else f"{procs[0].mesh}[{numbers(p.rank for p in procs)}]"
    )


def state_of(procs: list[Proc]) -> str:
    first = procs[0]
    restarts = f", restarted {counted(first.restarts, 'time')}" * bool(first.restarts)
    return (first.end or _STATES.get(first.state, first.state)) + restarts


def _tree(picture: JobSnapshot) -> Iterator[str]:
    by_hosts = defaultdict(list)
    for procs in folded(picture):
        by_hosts[tuple(sorted({proc.host for proc in procs}))].append(procs)
    names = picture.actor_names()
    for indices, folds in sorted(by_hosts.items()):
        first, last = (picture.hosts[indices[n]].name for n in (0, -1))
        yield f"{listed('host', indices)} ({first}{f' … {last}' * (last != first)})"
        for procs in folds:
            facts = [
                state_of(procs),
                *[f"pid {procs[0].pid}"] * (len(procs) == 1 and procs[0].pid > 0),
            ]
            if procs[0].memory_bytes:
                facts.append(spread([proc.memory_bytes for proc in procs], size))
            if on_gpu := [
                proc.program["gpu_bytes"] for proc in procs if "gpu_bytes" in proc.program
            ]:
                facts.append(f"{spread(on_gpu, size)} on the GPU")
            yield f"  {title(procs)}: {', '.join(facts)}"
            yield from (f"    {line}" for line in _inside(procs, names))


def _inside(procs: list[Proc], names: dict[int, str]) -> Iterator[str]:
    first = procs[0]
    if not first.actors:
        yield from (f"last seen in {name}" for name in first.last_seen_running)
    yield from _waits(procs, 0, names)
    for place, actor in enumerate(first.actors):
        yield f"{actor['name']}: {activity([proc.actors[place] for proc in procs])}"
        yield from (f"  {line}" for line in _waits(procs, actor["id"], names))
    for what in _open(first):
        ages = [e["age"] for p in procs for g in p.groups for e in g["open"] if e["what"] == what]
        yield f"in {what} for {spread(ages, duration)}"


def activity(actors: list[Facts]) -> str:
    ages = defaultdict(list)
    for each in (handler for actor in actors for handler in actor["running"]):
        ages[each["method"]].append(each["age"])
    parts = [f"{method} for {spread(own, duration)}" for method, own in ages.items()] or ["idle"]
    if max(at_once := [actor["concurrent"] for actor in actors]) > 1:
        parts.append(f"{spread(at_once, str)} at once")
    if max(queues := [actor["queued"] for actor in actors]):
        waiting = list(dict.fromkeys(method for actor in actors for method in actor["next"]))
        parts.append(f"{spread(queues, str)} queued ({', '.join(waiting[:3])})")
    return ", ".join(parts + ["stopping"] * any(actor["stopping"] for actor in actors))


def _waits(procs: list[Proc], sender: int, names: dict[int, str]) -> Iterator[str]:
    alike = defaultdict(list)
    for wait in (each for proc in procs for each in proc.waits if each["sender"] == sender):
        alike[wait["actor"], wait["method"]].append(wait)
    for (actor, method), waits in alike.items():
        ranks = numbers(rank for wait in waits for rank in members(wait["ranks"]))
        ages = spread([wait["age"] for wait in waits], duration)
        yield f"waits for {names.get(actor, 'rank')}[{ranks}].{method}, called {ages} ago"
