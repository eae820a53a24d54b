"""This module has the actor that runs a trainer's calls in order, and the base of its drivers."""

import abc
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from monarch._base.errors import UsageError
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import (
    Actor,
    ActorError,
    MeshFailure,
    ProcMesh,
    SupervisionError,
    context,
    endpoint,
)
from monarch.ft import TrainingError
from monarch.parallel._cluster import Cluster
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.worker import Loaded, StepReport
from monarch.parallel._strategy import Strategy

_P = ParamSpec("_P")
_R = TypeVar("_R")


@dataclass(frozen=True)
class Stats:
    """`Stats` describes the last step.

    `stragglers` has, for each rank that has stayed slow, the factor by which it has slowed down.
    """

    steps: int = 0
    loss: float | None = None
    gradient_norm: float | None = None
    learning_rates: list[float] = field(default_factory=list)
    seconds: float | None = None
    stragglers: dict[int, float] = field(default_factory=dict)
    replicas: list[int] = field(default_factory=lambda: [0])


class Driver(abc.ABC):
    """A `Driver` turns a trainer's calls into commands, and counts steps, samples and inferences.

    Its subclasses bring the commands to the ranks: `MeshDriver` to those of one mesh, and
    `ReplicaDriver` to those of replicas.
    """

    #: The plan and each rank's place in it, from `start` on.
    layout: RankLayout

    def __init__(self) -> None:
        self._stats = Stats()
        self._samples = 0  # how many of `data` have been read
        self._inferences = 0

    @abc.abstractmethod
    def start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        """Makes a plan, and builds the model on the ranks."""

    @abc.abstractmethod
    def run(self, command: Command[_R]) -> list[_R]:
        """Returns each rank's result, or raises the root cause of their failures."""

    @abc.abstractmethod
    def switch(self, requested: Strategy | Plan | None, procs: ProcMesh | None) -> Plan:
        """Moves the state to another plan. None stands for "auto", with the same precision."""

    @abc.abstractmethod
    def procs(self, replica: int) -> list[ProcMesh]:
        """Returns the procs of that replica."""

    def plan_only(self, requested: Strategy) -> Plan:
        """Takes the place of `start`, and builds nothing. Only a `MeshDriver` is asked."""
        raise NotImplementedError

    def on_failure(self, failure: MeshFailure) -> None:  # noqa: B027
        """Hears that an actor that the driver has spawned has failed. Any thread."""

    def close(self) -> None:  # noqa: B027
        """Ends whatever would not end with the `TrainerActor`."""

    def stats(self) -> Stats:
        return self._stats

    def step(self, batches: PickledValue | int) -> float:
        began = time.perf_counter()
        reports = self.run(commands.Step(batches))
        seconds = time.perf_counter() - began
        first = reports[0]
        self._stats = Stats(
            steps=first.steps,
            loss=first.loss,
            gradient_norm=first.gradient_norm,
            learning_rates=first.learning_rates,
            seconds=seconds,
            stragglers=self._stats.stragglers,
        )
        self._after_step(reports, seconds)
        return first.loss

    def step_on_data(self, rows: int) -> float:
        """Steps on the next batch of `data`. One that fails is not read again."""
        position = self._samples
        self._samples += rows
        return self.step(position)

    def infer(self, command: Command[_R]) -> list[_R]:
        self._inferences += 1
        return self.run(commands.Infer(self._inferences, command))

    def save(self, path: Path) -> None:
        self.run(commands.Save(path, self._samples))

    def load(self, path: Path, resume: bool) -> int:
        loaded = self.run(commands.Load(path, resume))[0]
        self._samples = loaded.samples
        self._after_load(loaded)
        self._stats = Stats(loaded.steps)
        return loaded.steps

    def _after_step(self, reports: list[StepReport], seconds: float) -> None:  # noqa: B027
        pass

    def _after_load(self, loaded: Loaded) -> None:  # noqa: B027
        pass


@dataclass
class Raised:
    """`Raised` carries an error that the caller gets as itself, and not inside an `ActorError`."""

    error: Exception


def _returning_errors(method: Callable[_P, _R]) -> Callable[_P, _R | Raised]:
    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R | Raised:
        try:
            return method(*args, **kwargs)
        except (UsageError, ActorError, SupervisionError, TrainingError) as error:
            return Raised(error)

    return call


class TrainerActor(Actor):
    """The `TrainerActor` gives a trainer's calls to its `Driver`, one at a time and in order.

    It lives in the controller's process, so that a call returns to the script at once.
    """

    def __init__(self, make_driver: Callable[[], Driver]) -> None:
        self._driver = make_driver()

    @endpoint
    @_returning_errors
    def start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        self._driver.start(requested, cluster)

    @endpoint
    @_returning_errors
    def plan_only(self, requested: Strategy) -> Plan:
        return self._driver.plan_only(requested)

    @endpoint
    @_returning_errors
    def plan(self) -> Plan:
        return self._driver.layout.plan

    @endpoint
    @_returning_errors
    def stats(self) -> Stats:
        return self._driver.stats()

    @endpoint
    @_returning_errors
    def procs(self, replica: int) -> list[ProcMesh]:
        return self._driver.procs(replica)

    @endpoint
    @_returning_errors
    def step(self, batches: PickledValue) -> float:
        return self._driver.step(batches)

    @endpoint
    @_returning_errors
    def step_on_data(self, rows: int) -> float:
        return self._driver.step_on_data(rows)

    @endpoint
    @_returning_errors
    def infer(self, command: Command[Any]) -> list[Any]:
        return self._driver.infer(command)

    @endpoint
    @_returning_errors
    def run(self, command: Command[Any]) -> list[Any]:
        return self._driver.run(command)

    @endpoint
    @_returning_errors
    def save(self, path: Path) -> None:
        self._driver.save(path)

    @endpoint
    @_returning_errors
    def load(self, path: Path, resume: bool) -> int:
        return self._driver.load(path, resume)

    @endpoint
    @_returning_errors
    def switch(self, requested: Strategy | Plan | None, procs: ProcMesh | None) -> Plan:
        return self._driver.switch(requested, procs)

    @endpoint
    @_returning_errors
    def close(self) -> None:
        self._driver.close()

    @endpoint
    def close_and_stop(self) -> None:
        """Ends a trainer whose handle was dropped, for which nobody waits."""
        self._driver.close()
        context().actor_instance.stop()

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._driver.on_failure(failure)
        return True  # the calls that need the failed actor raise
