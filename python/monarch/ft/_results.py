"""This module has the types in which a run reports to the user."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from monarch._base.errors import JobError

Kind = Literal["died", "raised", "stalled", "diverged", "link", "non_finite", "checkpoint"]


@dataclass(frozen=True)
class LostValue:
    """A `LostValue` stands in a `Record` for a value that could not reach the controller."""

    cause: str


@dataclass(frozen=True)
class Record:
    """A `Record` has the values of one call of `step.record`, in a step that was committed."""

    step: int
    replica: int
    rank: int
    values: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]


@dataclass
class Failure:
    """A `Failure` describes something that went wrong in a run, and what it has cost."""

    kind: Kind
    replica: int | None
    step: int
    cause: str
    #: The time from the commit before it to the commit after it, if there have been both.
    pause_seconds: float | None = None
    #: The time until the replica took part in a commit again, if it has.
    recovery_seconds: float | None = None
    #: Committed steps that had to be done again from a checkpoint.
    lost_steps: int = 0

    def __str__(self) -> str:
        if self.replica is None:
            return self.cause
        return f"replica {self.replica} failed at step {self.step}: {self.cause}"


@dataclass(repr=False)
class Result:
    """A `Result` is what a run has come to."""

    #: What each replica that finished returned, in the order of `replicas`, their indices.
    values: list[Any]
    replicas: list[int]
    steps: int
    failures: list[Failure]
    records: Sequence[Record]

    def __repr__(self) -> str:
        return (
            f"<Result of {self.steps} steps: replicas {self.replicas} finished, "
            f"{len(self.failures)} failures>"
        )


class TrainingError(JobError, RuntimeError):
    """The run could not go on. `result` has what it had done."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result
