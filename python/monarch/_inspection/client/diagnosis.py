"""This module finds the problems in a job's snapshot, and names the procs that cause them."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from monarch._inspection.client.deadlocks import cycles
from monarch._inspection.client.formatting import duration, listed, numbers
from monarch._inspection.client.job_client import JobClient, JsonObject
from monarch._inspection.client.kinds import DiagnosisKind, HostReachability, ProcState
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus, take

#: A wait is not called stuck before this.
STUCK_S = 1.0
# A rank is slow if it takes so many times as long as the median of all, and so much longer.
_SLOW_FACTOR, _SLOW_S = 1.5, 0.02
# An endpoint's times count if it has had so many calls, and the last was this recent.
_CALLS_MIN, _RECENT_S = 3, 30
_COLLECTIVES_MIN = 6

_HOST_PROBLEMS = {
    HostReachability.SILENT: "no answer",
    HostReachability.VACANT: "lost, and a replacement is awaited",
}
# Each text has a place for the endpoints that are running.
_PROC_PROBLEMS = {
    ProcState.SUSPENDED: (DiagnosisKind.SUSPENDED, "stopped by a signal, such as Ctrl-Z's{}"),
    ProcState.SILENT: (DiagnosisKind.SILENT, "no answer, even from the runtime's own thread{}"),
    ProcState.PAUSED: (DiagnosisKind.PAUSED, "at a breakpoint{}. Run `monarch debug`"),
    ProcState.BUSY: (DiagnosisKind.GIL, "holding the GIL{}. `monarch stacks` shows where"),
}

#: A member of a process group is a proc, with what it reports of that group.
_Member = tuple[ProcStatus, JsonObject]
_T = TypeVar("_T")


@dataclass
class Diagnosis:
    """A diagnosis describes one problem of a job, and names the procs that cause it."""

    kind: DiagnosisKind
    text: str
    culprits: list[ProcStatus]


def examine(job: JobClient) -> tuple[JobSnapshot, list[Diagnosis]]:
    """Takes a snapshot of the job, and diagnoses it.

    Gloo and NCCL do not tell how long a collective has waited. So if the ranks of such a group have
    different counts of operations, it takes a second snapshot to see whether those move.
    """
    first = take(job)
    if all(len(set(_counts(members))) == 1 for members in _torch_groups(first).values()):
        return first, diagnose(first)
    time.sleep(STUCK_S)
    second = take(job)
    return second, diagnose(second, first)


class SeriesDiagnoser:
    """This diagnoses a series of snapshots, each beside one that is at least `STUCK_S` older."""

    def __init__(self) -> None:
        self._snapshots: deque[JobSnapshot] = deque()

    def diagnose(self, snapshot: JobSnapshot) -> list[Diagnosis]:
        self._snapshots.append(snapshot)
        while len(self._snapshots) > 1 and snapshot.time - self._snapshots[1].time >= STUCK_S:
            self._snapshots.popleft()
        return diagnose(snapshot, self._snapshots[0])


def diagnose(snapshot: JobSnapshot, earlier: JobSnapshot | None = None) -> list[Diagnosis]:
    """Returns the job's problems, with the likeliest root causes first."""
    found = [*_unreachable_hosts(snapshot), *_unresponsive_procs(snapshot)]
    for text, procs in cycles(snapshot, STUCK_S):
        found.append(Diagnosis(DiagnosisKind.DEADLOCK, text, procs))
    found += _stuck_monarch_groups(snapshot)
    if earlier and snapshot.time - earlier.time >= STUCK_S:
        found += _stuck_torch_groups(snapshot, earlier)
    stragglers = list(_stragglers_in_groups(snapshot))
    found += stragglers
    named = {proc for straggler in stragglers for proc in straggler.culprits}
    found += (
        each for each in _stragglers_in_endpoints(snapshot) if named.isdisjoint(each.culprits)
    )
    return found


def _names(snapshot: JobSnapshot, procs: list[ProcStatus]) -> str:
    if len(procs) == 1:
        [proc] = procs
        name = "the controller" if proc.is_controller else f"{proc.mesh}[{proc.rank}]"
        return f"{name} ({snapshot.location_of(proc)})"
    ranks_by_mesh = _grouped((proc.mesh, proc.rank) for proc in procs)
    return ", ".join(f"{mesh}[{numbers(ranks)}]" for mesh, ranks in ranks_by_mesh.items())


def _grouped(pairs: Iterable[tuple[Any, _T]]) -> dict[Any, list[_T]]:
    grouped = defaultdict(list)
    for key, value in pairs:
        grouped[key].append(value)
    return grouped


def _running_endpoints(proc: ProcStatus) -> str:
    names = [f"{actor['name']}.{handler['method']}" for actor, handler in proc.handlers()]
    return ", ".join(dict.fromkeys(names or proc.last_seen_running))


def _occupation(proc: ProcStatus) -> str:
    """Says what a proc does instead of joining a collective."""
    if operations := [each["what"] for group in proc.groups for each in group["open"]]:
        return f"in {operations[0]} of another group"
    return f"running {_running_endpoints(proc) or 'no endpoint'}"


def _unreachable_hosts(snapshot: JobSnapshot) -> Iterator[Diagnosis]:
    for state, problem in _HOST_PROBLEMS.items():
        if hosts := [host for host in snapshot.hosts.values() if host.state is state]:
            names = listed("host", (host.index for host in hosts))
            if len(hosts) == 1:
                names += f" ({hosts[0].address})"
            yield Diagnosis(DiagnosisKind.HOST, f"{names}: {problem}", [])


def _unresponsive_procs(snapshot: JobSnapshot) -> Iterator[Diagnosis]:
    for state, (kind, template) in _PROC_PROBLEMS.items():
        affected = (proc for proc in snapshot.procs if proc.state is state)
        for running, procs in _grouped((_running_endpoints(p), p) for p in affected).items():
            problem = template.format(f" in {running}" if running else "")
            yield Diagnosis(kind, f"{_names(snapshot, procs)}: {problem}", procs)


def _monarch_groups(snapshot: JobSnapshot) -> dict[object, list[_Member]]:
    return _by_group((proc, group) for proc in snapshot.procs for group in proc.groups)


def _torch_groups(snapshot: JobSnapshot) -> dict[object, list[_Member]]:
    """Returns the groups of Gloo and NCCL."""
    return _by_group(
        (proc, group) for proc in snapshot.procs for group in proc.program.get("torch_groups", ())
    )


def _by_group(members: Iterable[_Member]) -> dict[object, list[_Member]]:
    return _grouped(((group["name"], group["ranks"]), (proc, group)) for proc, group in members)


def _group_size(members: list[_Member]) -> int:
    _, group = members[0]
    return int(group["ranks"])


def _counts(members: list[_Member], name: str = "operations") -> list[int | None]:
    return [group[name] for _, group in members]


def _stuck_monarch_groups(snapshot: JobSnapshot) -> Iterator[Diagnosis]:
    for members in _monarch_groups(snapshot).values():
        # These are the members that have an operation under way, each with its oldest.
        waiting = [(proc, group, group["open"][0]) for proc, group in members if group["open"]]
        stuck = [entry for entry in waiting if entry[2]["age"] >= STUCK_S]
        if collectives := [
            (group, oldest) for _, group, oldest in stuck if oldest["is_collective"]
        ]:
            group, oldest = max(collectives, key=lambda pair: pair[1]["age"])
            what = f"{oldest['what']} has waited {duration(oldest['age'])}"
            yield from _absent_ranks(snapshot, members, group["finished"] + 1, what)
        receivers = [proc for proc, _, oldest in stuck if oldest["what"].startswith("recv")]
        if len(receivers) == len(waiting) == _group_size(members):
            text = f"deadlock: {_names(snapshot, receivers)} all wait to receive from each other"
            yield Diagnosis(DiagnosisKind.DEADLOCK, text, receivers)


def _stuck_torch_groups(snapshot: JobSnapshot, earlier: JobSnapshot) -> Iterator[Diagnosis]:
    before = _torch_groups(earlier)
    for key, members in _torch_groups(snapshot).items():
        begun: set[Any] = set(_counts(members, "begun"))
        has_moved = _counts(members) != _counts(before.get(key, []))
        if len(begun) > 1 and None not in begun and not has_moved:
            number = min(begun) + 1
            yield from _absent_ranks(snapshot, members, number, f"collective number {number} waits")


def _absent_ranks(
    snapshot: JobSnapshot, members: list[_Member], number: int, what: str
) -> Iterator[Diagnosis]:
    """Blames the ranks that have not begun the collective of this number, if there are any."""
    size = _group_size(members)
    late = [(proc, group["rank"]) for proc, group in members if group["begun"] < number]
    unknown = set(range(size)) - {group["rank"] for _, group in members}
    if not (late or unknown):
        return
    ranks = {rank for _, rank in late} or unknown
    text = f"{what} for {listed('rank', ranks)} of a group of {size}"
    for occupation, procs in _grouped((_occupation(proc), proc) for proc, _ in late).items():
        text += f". {_names(snapshot, procs)}: {occupation}"
    if unknown:
        text += f". Nothing is known of {listed('rank', unknown)}"
    yield Diagnosis(DiagnosisKind.COLLECTIVE, text, [proc for proc, _ in late])


def _stragglers_in_groups(snapshot: JobSnapshot) -> Iterator[Diagnosis]:
    """Ranks that wait for each other all take equally long. The slow one waits least."""
    named: set[ProcStatus] = set()
    for members in _monarch_groups(snapshot).values():
        working_s = {
            proc: group["between"]
            for proc, group in members
            if group["finished"] >= _COLLECTIVES_MIN
        }
        slow = _outliers(working_s, 10 * _SLOW_S)
        if not slow or not named.isdisjoint(slow):
            continue
        named.update(slow)
        waiting = {
            proc: group["inside"] / ((group["inside"] + group["between"]) or 1)
            for proc, group in members
        }
        of_others = statistics.median(share for proc, share in waiting.items() if proc not in slow)
        of_slow = max(waiting[proc] for proc in slow)
        text = (
            f"{_names(snapshot, slow)}: slow. The others wait in collectives "
            f"{of_others:.0%} of the time, against {of_slow:.0%}"
        )
        yield Diagnosis(DiagnosisKind.SLOW, text, slow)


def _stragglers_in_endpoints(snapshot: JobSnapshot) -> Iterator[Diagnosis]:
    by_endpoint = _grouped(
        ((actor["id"], actor["name"], entry["method"]), (proc, entry["recent"]))
        for proc in snapshot.procs
        for actor in proc.actors
        for entry in actor["endpoints"]
        if entry["calls"] >= _CALLS_MIN and entry["ago"] < max(_RECENT_S, 3 * entry["recent"])
    )
    for (_, actor, method), pairs in by_endpoint.items():
        times = dict(pairs)
        if slow := _outliers(times, _SLOW_S):
            of_others = statistics.median(took for proc, took in pairs if proc not in slow)
            of_slow = max(times[proc] for proc in slow)
            text = (
                f"{_names(snapshot, slow)}: slow. {actor}.{method} takes {duration(of_slow)}, "
                f"against {duration(of_others)}"
            )
            yield Diagnosis(DiagnosisKind.SLOW, text, slow)


def _outliers(times: dict[ProcStatus, float], margin_s: float) -> list[ProcStatus]:
    usual = statistics.median_low(times.values()) if times else 0
    limit = max(usual * _SLOW_FACTOR, usual + margin_s)
    return [proc for proc, took in times.items() if took > limit]
