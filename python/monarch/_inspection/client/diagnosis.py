"""Finds what is wrong in a picture, and names the culprits."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from monarch._inspection.client import snapshot
from monarch._inspection.client.deadlocks import cycles
from monarch._inspection.client.formatting import duration, listed, numbers
from monarch._inspection.client.probe import Job
from monarch._inspection.client.snapshot import Facts, JobSnapshot, Proc

#: A wait is not called stuck before this.
STUCK_S = 1.0
# A rank is slow if it takes so many times as long as the median of the others, and so much longer.
_SLOW_FACTOR, _SLOW_S = 1.5, 0.02
_CALLS_MIN, _LATELY_S = 3, 30

Member = tuple[Proc, Facts]
_T = TypeVar("_T")


@dataclass
class Problem:
    kind: str
    text: str
    culprits: list[Proc]


def examine(job: Job) -> tuple[JobSnapshot, list[Problem]]:
    """Gloo and NCCL tell no ages, so unequal counts are looked at twice."""
    picture, earlier = snapshot.take(job), None
    if any(len({*_counts(each)}) > 1 for each in _groups(picture, "torch").values()):
        time.sleep(STUCK_S)
        picture, earlier = snapshot.take(job), picture
    return picture, diagnose(picture, earlier)


class Watch:
    """For a series of pictures."""

    def __init__(self) -> None:
        self._pictures: deque[JobSnapshot] = deque()

    def diagnose(self, picture: JobSnapshot) -> list[Problem]:
        self._pictures.append(picture)
        while len(self._pictures) > 1 and picture.time - self._pictures[1].time >= STUCK_S:
            self._pictures.popleft()
        return diagnose(picture, self._pictures[0])


def diagnose(picture: JobSnapshot, earlier: JobSnapshot | None = None) -> list[Problem]:
    """The likeliest first causes come first."""
    found = [*_hosts(picture), *_states(picture)]
    found += (Problem("deadlock", text, procs) for text, procs in cycles(picture, STUCK_S))
    found += _absences(picture)
    if earlier and picture.time - earlier.time >= STUCK_S:
        found += _torch_absences(picture, earlier)
    slow = list(_slow_in_groups(picture))
    named = {proc for each in slow for proc in each.culprits}
    return (
        found + slow + [each for each in _slow_endpoints(picture) if not named & {*each.culprits}]
    )


def who(picture: JobSnapshot, procs: list[Proc]) -> str:
    if len(procs) == 1:
        name = "the controller" if procs[0].is_controller else f"{procs[0].mesh}[{procs[0].rank}]"
        return f"{name} ({picture.where(procs[0])})"
    ranks = _by((proc.mesh, proc.rank) for proc in procs)
    return ", ".join(f"{mesh}[{numbers(own)}]" for mesh, own in ranks.items())


def _by(pairs: Iterable[tuple[Any, _T]]) -> dict[Any, list[_T]]:
    grouped = defaultdict(list)
    for key, value in pairs:
        grouped[key].append(value)
    return grouped


def _running(proc: Proc) -> str:
    names = [f"{actor['name']}.{each['method']}" for actor, each in proc.handlers()]
    return ", ".join(dict.fromkeys(names or proc.last_seen_running))


def _doing(proc: Proc) -> str:
    if waits := [each["what"] for group in proc.groups for each in group["open"]]:
        return f"is in {waits[0]} of another group"
    if not _running(proc):
        return "is running no endpoint"
    return f"is running {_running(proc)}"


def _hosts(picture: JobSnapshot) -> Iterator[Problem]:
    states = {"silent": "no answer", "vacant": "lost, and a replacement is awaited"}
    for state, what in states.items():
        if hosts := [host for host in picture.hosts.values() if host.state == state]:
            address = f" ({hosts[0].address})" * (len(hosts) == 1)
            yield Problem(
                "host", f"{listed('host', (h.index for h in hosts))}{address}: {what}", []
            )


def _states(picture: JobSnapshot) -> Iterator[Problem]:
    states = {
        "suspended": ("suspended", "stopped by a signal, such as Ctrl-Z's{}"),
        "silent": ("silent", "no answer, even from the runtime's own thread{}"),
        "paused": ("paused", "at a breakpoint{}. Run `monarch debug`"),
        "busy": ("gil", "holding the GIL{}. `monarch stacks` shows where"),
    }
    for state, (kind, what) in states.items():
        alike = _by((_running(proc), proc) for proc in picture.procs if proc.state == state)
        for running, procs in alike.items():
            text = f"{who(picture, procs)}: {what.format(f' in {running}' * bool(running))}"
            yield Problem(kind, text, procs)


def _groups(picture: JobSnapshot, backend: str) -> dict[object, list[Member]]:
    if backend == "torch":
        pairs = ((p, g) for p in picture.procs for g in p.program.get("torch_groups", ()))
    else:
        pairs = ((p, g) for p in picture.procs for g in p.groups)
    return _by(((group["name"], group["ranks"]), (proc, group)) for proc, group in pairs)


def _absences(picture: JobSnapshot) -> Iterator[Problem]:
    for members in _groups(picture, "monarch").values():
        stuck = [
            (group, each)
            for _, group in members
            for each in group["open"][:1]
            if each["is_collective"] and each["age"] >= STUCK_S
        ]
        if stuck:
            group, first = max(stuck, key=lambda pair: pair[1]["age"])
            what = f"{first['what']} has waited {duration(first['age'])}"
            yield from _absent(picture, members, group["finished"] + 1, what)
        waits = [(proc, each) for proc, group in members for each in group["open"][:1]]
        receives = [w["what"].startswith("recv") and w["age"] >= STUCK_S for _, w in waits]
        if len(waits) == members[0][1]["ranks"] and all(receives):
            procs = [proc for proc, _ in waits]
            yield Problem(
                "deadlock",
                f"deadlock: {who(picture, procs)} all wait to receive from each other",
                procs,
            )


def _counts(members: list[Member], name: str = "operations") -> list[Any]:
    return [group[name] for _, group in members]


def _torch_absences(picture: JobSnapshot, earlier: JobSnapshot) -> Iterator[Problem]:
    before = _groups(earlier, "torch")
    for key, members in _groups(picture, "torch").items():
        begun = set(_counts(members, "begun"))
        if (
            len(begun) > 1
            and None not in begun
            and _counts(members) == _counts(before.get(key, []))
        ):
            number = min(begun) + 1
            yield from _absent(picture, members, number, f"collective number {number} waits")


def _absent(
    picture: JobSnapshot, members: list[Member], number: int, what: str
) -> Iterator[Problem]:
    late = [(proc, group["rank"]) for proc, group in members if group["begun"] < number]
    unheard = set(range(members[0][1]["ranks"])) - {group["rank"] for _, group in members}
    if late or unheard:
        text = f"{what} for {listed('rank', {rank for _, rank in late} or unheard)}"
        text += f" of a group of {members[0][1]['ranks']}"
        for doing, procs in _by((_doing(proc), proc) for proc, _ in late).items():
            text += f". {who(picture, procs)}: {doing.removeprefix('is ')}"
        if unheard:
            text += f". Nothing is known of {listed('rank', unheard)}"
        yield Problem("collective", text, [proc for proc, _ in late])


def _slow_in_groups(picture: JobSnapshot) -> Iterator[Problem]:
    """Ranks that wait for each other all take equally long. The slow one waits least."""
    named: set[Proc] = set()
    for members in _groups(picture, "monarch").values():
        busy = {p: g["between"] for p, g in members if g["finished"] >= _CALLS_MIN + 3}
        if (slow := _outliers(busy, 10 * _SLOW_S)) and not named & {*slow}:
            shares = {p: g["inside"] / ((g["inside"] + g["between"]) or 1) for p, g in members}
            others = statistics.median(share for p, share in shares.items() if p not in slow)
            text = f"{who(picture, slow)}: slow. The others wait in collectives"
            own = max(shares[proc] for proc in slow)
            named.update(slow)
            yield Problem("slow", f"{text} {others:.0%} of the time, against {own:.0%}", slow)


def _slow_endpoints(picture: JobSnapshot) -> Iterator[Problem]:
    alike = _by(
        ((actor["id"], actor["name"], each["method"]), (proc, each["recent"]))
        for proc in picture.procs
        for actor in proc.actors
        for each in actor["endpoints"]
        if each["calls"] >= _CALLS_MIN and each["ago"] < max(_LATELY_S, 3 * each["recent"])
    )
    for (_, actor, method), pairs in alike.items():
        if slow := _outliers(times := dict(pairs), _SLOW_S):
            others = statistics.median(took for proc, took in pairs if proc not in slow)
            text = f"{actor}.{method} takes {duration(max(times[proc] for proc in slow))}"
            yield Problem(
                "slow", f"{who(picture, slow)}: slow. {text}, against {duration(others)}", slow
            )


def _outliers(times: dict[Proc, float], margin_s: float) -> list[Proc]:
    usual = statistics.median_low(times.values()) if times else 0
    return [p for p, took in times.items() if took > max(usual * _SLOW_FACTOR, usual + margin_s)]
