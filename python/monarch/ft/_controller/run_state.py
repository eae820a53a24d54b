"""The controller's account of a run, made from the supervisor's news."""

import itertools
import math
import pickle
import sys
import threading
import weakref
from typing import Any

from monarch._runtime.telemetry import status
from monarch.ft._results import Failure, Kind, Record, Result, TrainingError

_POINTS_MAX = 400  # of a curve
_numbers = itertools.count(1)
_run_states: weakref.WeakValueDictionary[int, "RunState"] = weakref.WeakValueDictionary()
status.reporters["training"] = lambda: [each.describe() for each in list(_run_states.values())]


class Goodput:
    """The share of the time since the first commit that was not lost to failures."""

    def __init__(self) -> None:
        self._elapsed_s = self._lost_s = self._calm_s = 0.0
        self._calm_steps = 0

    def note(self, seconds: float, steps: int, failures: list[Failure]) -> None:
        self._elapsed_s += seconds
        if failures:
            net_steps = steps - sum(each.lost_steps for each in failures)
            self._lost_s += max(seconds - net_steps * self._calm_s / max(self._calm_steps, 1), 0)
        else:
            self._calm_s, self._calm_steps = self._calm_s + seconds, self._calm_steps + steps

    def fraction(self) -> float:
        return max(1 - self._lost_s / self._elapsed_s, 0) if self._elapsed_s else 1.0


def _loss_in(values: dict[str, Any]) -> float:
    try:
        return float(values["loss"])
    except (KeyError, TypeError, ValueError, RuntimeError):
        return math.nan


class RunState:
    """Whoever reads or writes it holds `changed`."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.step = 0
        self.members: list[int] = []
        self.procs: dict[int, list[Any]] = {}
        self.records: list[Record] = []
        self.failures: list[Failure] = []
        self.values: dict[int, Any] = {}  # by the replica's id
        self.outcome: Result | TrainingError | None = None
        self._committed_at: float | None = None
        self._last_loss: Failure | None = None
        self._pauses: list[Failure] = []
        self._absences: list[tuple[Failure, float]] = []
        self._causes_shown: set[str] = set()
        self._pace = Goodput()
        self._number = next(_numbers)
        _run_states[self._number] = self

    def describe(self) -> dict[str, Any]:
        """For the dashboard."""
        records = self.records
        sample = [*records[: -1 : len(records) // _POINTS_MAX + 1], *records[-1:]]
        losses = {each.step: _loss_in(each.values) for each in sample}
        return {
            "run": self._number,
            "step": self.step,
            "replicas": len(self.members),
            "failures": [{"step": each.step, "text": str(each)} for each in self.failures[-64:]],
            "goodput": self._pace.fraction(),
            "losses": sorted((step, loss) for step, loss in losses.items() if math.isfinite(loss)),
            "done": self.outcome is not None,
        }

    def started(self, index: int, procs: list[Any]) -> None:
        self.procs[index] = procs

    def gone(self, index: int) -> None:
        self.procs.pop(index, None)

    def homeless(self, index: int, is_one_coming: bool) -> None:
        lack = "waits for a host" if is_one_coming else "has no host left"
        _say(f"replica {index} {lack}, so the others take its samples")

    def recorded(self, index: int, rank: int, records: list[tuple[int, bytes]]) -> None:
        self.records += (Record(step, index, rank, pickle.loads(data)) for step, data in records)

    def committed(self, until: int, members: list[int], now: float) -> None:
        before, self.step, self.members = self.step, until, members
        if self._committed_at is not None:
            self._pace.note(now - self._committed_at, until - before, self._pauses)
            for failure in self._pauses:
                failure.pause_seconds = now - self._committed_at
        for failure, since in self._absences:
            if failure.replica in members:
                failure.recovery_seconds = now - since
        self._absences = [each for each in self._absences if each[0].recovery_seconds is None]
        self._pauses, self._committed_at, self._last_loss = [], now, None

    def failed(self, kind: Kind, index: int | None, step: int, cause: str, when: float) -> None:
        failure = Failure(kind, index, step, cause)
        self.failures.append(failure)
        self._pauses.append(failure)
        if index is not None:
            self._absences.append((failure, when))
            self._last_loss = failure
        if kind == "link":
            self._last_loss = self._last_loss or failure
        is_old = cause in self._causes_shown and kind == "raised"
        self._causes_shown.add(cause)
        _say(f"replica {index} failed at step {step} in the same way" if is_old else str(failure))

    def rewound(self, step: int) -> None:
        if self.failures:
            self.failures[-1].lost_steps += max(self.step - step, 0)
        if step:
            _say(f"going on from the checkpoint of step {step}")
        self.records = [record for record in self.records if record.step < step]
        self.step = step

    def ended(self, step: int, finished: list[tuple[int, int]], error: str) -> None:
        """`finished` has the index and the id of each."""
        if self.outcome is not None:
            return
        finished = sorted(finished)
        values, indices = [self.values[id] for _, id in finished], [index for index, _ in finished]
        self.records.sort(key=lambda record: (record.step, record.replica, record.rank))
        self.outcome = Result(values, indices, step, self.failures, self.records)
        self.values, self.procs = {}, {}
        if error:
            if self._last_loss:
                error += f"\nThe last failure: {self._last_loss}"
            self.outcome = TrainingError(error, self.outcome)


def _say(text: str) -> None:
    print(f"monarch.ft: {text}", file=sys.stderr, flush=True)
