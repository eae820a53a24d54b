"""This module has the controller's record of a run, made from what the supervisor reports."""

import math
import threading
from typing import Any

from monarch._base.say import say
from monarch._training.dashboard import CURVE_POINTS
from monarch.actor import ProcMesh
from monarch.ft._controller.record_log import RecordLog
from monarch.ft._protocol import Records, SupervisorInterface
from monarch.ft._results import Failure, Result, TrainingError


class Goodput:
    """`Goodput` is the share of the time since the first commit that was not lost to failures."""

    def __init__(self) -> None:
        self._elapsed_s = self._lost_s = 0.0
        # The intervals without a failure, which tell how long a step should take.
        self._healthy_s = 0.0
        self._healthy_steps = 0

    def add_interval(self, seconds: float, steps: int, failures: list[Failure]) -> None:
        """Takes the time from one commit to the next, and what happened in it."""
        self._elapsed_s += seconds
        if failures:
            net_steps = steps - sum(each.lost_steps for each in failures)
            useful_s = net_steps * self._healthy_s / max(self._healthy_steps, 1)
            self._lost_s += max(seconds - useful_s, 0)
        else:
            self._healthy_s += seconds
            self._healthy_steps += steps

    def fraction(self) -> float:
        return max(1 - self._lost_s / self._elapsed_s, 0) if self._elapsed_s else 1.0


class RunState:
    """A `RunState` has a run's progress, failures and outcome. `changed` is its lock."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.supervisor: SupervisorInterface | None = None
        self.step = 0
        self.members: list[int] = []
        self.procs: dict[int, list[ProcMesh]] = {}
        self.records = RecordLog()
        self.failures: list[Failure] = []
        self.values: dict[int, Any] = {}  # by the replica's id
        self.outcome: Result | TrainingError | None = None
        self._committed_at: float | None = None
        #: The failure since the last commit that best explains an end of the run.
        self._last_loss: Failure | None = None
        self._failures_since_commit: list[Failure] = []
        #: The failures of the replicas that have not come back yet, each with its time.
        self._absences: list[tuple[Failure, float]] = []
        self._causes_shown: set[str] = set()
        self._goodput = Goodput()

    def describe(self) -> dict[str, Any]:
        """Returns what the dashboard shows."""
        losses = self.records.losses(CURVE_POINTS)
        return {
            "step": self.step,
            "replicas": len(self.members),
            "failures": [{"step": each.step, "text": str(each)} for each in self.failures[-64:]],
            "goodput": self._goodput.fraction(),
            "losses": sorted((step, loss) for step, loss in losses.items() if math.isfinite(loss)),
            "done": self.outcome is not None,
        }

    def add_records(self, index: int, rank: int, records: Records) -> None:
        self.records.add(index, rank, records)

    def commit(self, until: int, members: list[int], now: float) -> None:
        steps = until - self.step
        self.step = until
        self.members = members
        if self._committed_at is not None:
            seconds = now - self._committed_at
            self._goodput.add_interval(seconds, steps, self._failures_since_commit)
            for failure in self._failures_since_commit:
                failure.pause_seconds = seconds
        still_absent = []
        for failure, since in self._absences:
            if failure.replica in members:
                failure.recovery_seconds = now - since
            else:
                still_absent.append((failure, since))
        self._absences = still_absent
        self._failures_since_commit = []
        self._committed_at = now
        self._last_loss = None

    def add_failure(self, failure: Failure, when: float) -> None:
        self.failures.append(failure)
        self._failures_since_commit.append(failure)
        if failure.replica is not None:
            self._absences.append((failure, when))
            self._last_loss = failure
        if failure.kind == "link":
            self._last_loss = self._last_loss or failure
        if failure.kind == "raised" and failure.cause in self._causes_shown:
            text = f"replica {failure.replica} failed at step {failure.step} in the same way"
        else:
            text = str(failure)
        self._causes_shown.add(failure.cause)
        say(text, prefix="monarch.ft")

    def rewind(self, step: int) -> None:
        if self.failures:
            self.failures[-1].lost_steps += max(self.step - step, 0)
        if step:
            say(f"going on from the checkpoint of step {step}", prefix="monarch.ft")
        self.records.drop_from(step)
        self.step = step

    def end(self, step: int, finished: list[tuple[int, int]], error: str) -> None:
        """Only the first call counts. `finished` has the index and the id of each such replica."""
        if self.outcome is not None:
            return
        finished = sorted(finished)
        values = [self.values[replica_id] for _, replica_id in finished]
        indices = [index for index, _ in finished]
        self.records.sort()
        result = Result(values, indices, step, self.failures, self.records.view())
        self.values = {}
        self.procs = {}
        if error and self._last_loss:
            error += f"\nThe last failure: {self._last_loss}"
        self.outcome = TrainingError(error, result) if error else result
