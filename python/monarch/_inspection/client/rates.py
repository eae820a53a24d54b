"""What has happened between two pictures."""

from collections.abc import Iterable
from dataclasses import dataclass

from monarch._inspection.client.snapshot import Facts, JobSnapshot, Proc


@dataclass
class Traffic:
    """Of some ranks of one actor."""

    calls_per_s: float = 0.0
    latency_s: float | None = None  # the mean of the calls that ended, or else of earlier ones
    errors: int = 0  # ever


class Rates:
    def __init__(self, picture: JobSnapshot, earlier: JobSnapshot | None) -> None:
        self._seconds = picture.time - earlier.time if earlier else 0.0
        self._before = {(p.host, p.pid): p for p in earlier.procs} if earlier else {}

    def cores(self, procs: Iterable[Proc]) -> float:
        """How many they kept busy, each on average."""
        pairs = [(p, self._before[p.host, p.pid]) for p in procs if (p.host, p.pid) in self._before]
        used = sum(max(now.cpu_seconds - then.cpu_seconds, 0) for now, then in pairs)
        return used / len(pairs) / self._seconds if pairs else 0.0

    def traffic(self, ranks: Iterable[tuple[Proc, Facts]]) -> Traffic:
        calls = seconds = errors = all_calls = all_seconds = 0.0
        for proc, actor in ranks:
            now = _sums(actor)
            errors, all_calls, all_seconds = (
                errors + now[2],
                all_calls + now[0],
                all_seconds + now[1],
            )
            if before := self._before.get((proc.host, proc.pid)):
                then = next((_sums(a) for a in before.actors if a["id"] == actor["id"]), None)
                then = then or ((0, 0, 0) if before.actors else now)
                calls, seconds = calls + now[0] - then[0], seconds + now[1] - then[1]
        latency_s = seconds / calls if calls else all_seconds / all_calls if all_calls else None
        return Traffic(calls / self._seconds if calls else 0.0, latency_s, int(errors))


def _sums(actor: Facts) -> tuple[float, float, float]:
    own = [each for each in actor["endpoints"] if each["method"] != "__init__"]
    calls, seconds, errors = (
        sum(each[name] for each in own) for name in ("calls", "total", "errors")
    )
    return calls, seconds, errors
