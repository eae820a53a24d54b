"""`Rates` computes CPU use and call rates from the difference between two snapshots."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from monarch._inspection.client.job_client import JsonObject
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus


@dataclass
class CallRate:
    """This sums up the calls that some ranks of one actor have handled."""

    calls_per_s: float = 0.0
    latency_s: float | None = None  # the mean of the calls that ended, or else of earlier ones
    errors: int = 0  # since the actor began


class _CallCounters(NamedTuple):
    """These are one actor's counters, summed over its endpoints."""

    calls: float = 0
    seconds: float = 0
    errors: float = 0

    @staticmethod
    def of(actor: JsonObject) -> "_CallCounters":
        endpoints = [each for each in actor["endpoints"] if each["method"] != "__init__"]
        return _CallCounters(
            calls=sum(each["calls"] for each in endpoints),
            seconds=sum(each["total"] for each in endpoints),
            errors=sum(each["errors"] for each in endpoints),
        )


class Rates:
    """Rates compare a snapshot with an earlier one. Without that, they are zero."""

    def __init__(self, snapshot: JobSnapshot, earlier: JobSnapshot | None) -> None:
        self._interval_s = snapshot.time - earlier.time if earlier else 0.0
        self._before = {(proc.host, proc.pid): proc for proc in earlier.procs} if earlier else {}

    def cores(self, procs: Iterable[ProcStatus]) -> float:
        """Returns how many cores each of the procs has kept busy, on average."""
        used = []
        for proc in procs:
            if before := self._before.get((proc.host, proc.pid)):
                used.append(max(proc.cpu_seconds - before.cpu_seconds, 0))
        return sum(used) / len(used) / self._interval_s if used else 0.0

    def calls(self, actors: Iterable[tuple[ProcStatus, JsonObject]]) -> CallRate:
        new_calls = new_seconds = all_calls = all_seconds = errors = 0.0
        for proc, actor in actors:
            now = _CallCounters.of(actor)
            all_calls += now.calls
            all_seconds += now.seconds
            errors += now.errors
            before = self._before.get((proc.host, proc.pid))
            if before and before.actors:  # or it may only have been silent
                same = (
                    _CallCounters.of(each) for each in before.actors if each["id"] == actor["id"]
                )
                then = next(same, _CallCounters())
                new_calls += now.calls - then.calls
                new_seconds += now.seconds - then.seconds
        if new_calls:
            return CallRate(new_calls / self._interval_s, new_seconds / new_calls, int(errors))
        return CallRate(0.0, all_seconds / all_calls if all_calls else None, int(errors))
