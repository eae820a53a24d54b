"""This module has the base of the drivers, which turn a trainer's calls into commands."""

import abc
import contextlib
import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import Any, TypeVar

from monarch._base.errors import UsageError
from monarch._base.say import say
from monarch._runtime.serialization.pickling import PickledValue
from monarch._training.checkpoint.paths import Location
from monarch._training.dashboard import CURVE_POINTS, show_on_dashboard
from monarch.actor import ActorError, MeshFailure, Port, ProcMesh, SupervisionError
from monarch.ft import TrainingError
from monarch.parallel._cluster import Cluster
from monarch.parallel._controller.checkpoints import (
    AutoCheckpoints,
    CheckpointError,
    CheckpointOptions,
    RunCommand,
)
from monarch.parallel._controller.redo_log import RedoLog
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import commands
from monarch.parallel._rank.checks.split_check import retry_without_splitting
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.results import Loaded, StepReport
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")

#: The errors with which a call can end.
CALL_ERRORS = UsageError, ActorError, SupervisionError, TrainingError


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
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class DriverOptions:
    """`DriverOptions` are those arguments of `parallelize` that every driver has."""

    config: PickledValue  # a `TrainerConfig`
    device: str
    #: How far a step moves the position in `data`, if there is any.
    data_rows: int | None = None
    checkpoints: CheckpointOptions | None = None


class Driver(abc.ABC):
    """A `Driver` counts a trainer's steps, samples and inferences, and has it save by itself.

    Its subclasses bring the commands to the ranks: `MeshDriver` to those of the user's mesh,
    `ElasticDriver` to its own, and `ReplicaDriver` to those of the replicas that it starts.
    """

    #: The plan and each rank's place in it, from `start` on.
    layout: RankLayout

    def __init__(self, options: DriverOptions) -> None:
        self._options = options
        self.checkpoints: AutoCheckpoints | None = None
        if options.checkpoints:
            self.checkpoints = AutoCheckpoints(options.checkpoints, self.run)
        #: A driver that can replace its procs has one, if there are checkpoints.
        self._redo_log: RedoLog | None = None
        self._stats = Stats()
        self._samples = 0  # how many of `data` have been read
        self._inferences = 0
        #: Whether it has gone on from a checkpoint, and has not been asked to train since.
        self.has_just_resumed = False
        self.is_closed = False
        #: For the dashboard: a sample of the steps' losses, which ends with the latest.
        self._losses: list[tuple[int, float]] = []

    @abc.abstractmethod
    def _start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        """Makes a plan, and builds the model on the ranks."""

    @abc.abstractmethod
    def run(self, command: Command[_R]) -> list[_R]:
        """Returns each rank's result, or raises the root cause of their failures."""

    @abc.abstractmethod
    def _switch(self, requested: Strategy | Plan, procs: ProcMesh | None) -> None:
        """Moves the state to another plan."""

    @abc.abstractmethod
    def procs(self, replica: int) -> list[ProcMesh]:
        """Returns the procs of that replica. Any thread."""

    def plan_only(self, requested: Strategy) -> Plan:
        """Takes the place of `start`, and builds nothing. Only a `MeshDriver` is asked."""
        raise NotImplementedError

    def on_failure(self, failure: MeshFailure) -> None:  # noqa: B027
        """Hears that an actor that the driver has spawned has failed. Any thread."""

    def abort(self) -> None:  # noqa: B027
        """Kills whatever would not end with the `TrainerActor`. Any thread."""

    def start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        if self.checkpoints:
            self.checkpoints.lock()
        self._start(requested, cluster)
        if self.checkpoints:
            self._go_to(self.checkpoints.resume(self.run))
            self.has_just_resumed = self.steps > 0

    def close(self) -> None:
        """Saves the last step, if the ranks still can."""
        if self.is_closed:
            return
        self.is_closed = True
        try:
            self.save_now()
        except CALL_ERRORS as error:
            if isinstance(error, CheckpointError):
                raise
        finally:
            self._close()
            if self.checkpoints:
                self.checkpoints.unlock()

    @property
    def steps(self) -> int:
        return self._stats.steps

    def stats(self) -> Stats:
        return self._stats

    def step(self, batches: PickledValue | None) -> float:
        """Without `batches`, it takes the next of `data`. One that fails is not read again."""
        before, position, reads_data = self.steps, self._samples, batches is None
        began = time.perf_counter()
        try:
            reports = self._run_steps(commands.TrainStep(position if batches is None else batches))
        except TrainingError:
            reads_data = False  # the trainer may have gone back to its checkpoint's position
            raise
        finally:
            if reads_data:
                self._samples += self._data_rows
            if self.steps > before:
                redo = commands.Train(before, position, self._data_rows, self.steps)
                self._note_change(before, redo if batches is None else None)
        seconds = time.perf_counter() - began
        self._stats = dataclasses.replace(self._stats, seconds=seconds)
        self.observe(_of_all_ranks(reports, seconds))
        self.between_steps()
        return reports[0].loss

    def train(self, until: int, progress: Port[commands.ProgressMessage]) -> StepReport:
        """Steps on `data` until then, or until a checkpoint is due or the ranks are told to pause.

        The batch of a step that fails stays the next one.
        """
        before, seconds = self.steps, math.inf
        if self.checkpoints:
            due_step, seconds = self.checkpoints.next_due()
            until = int(min(until, before + 1 if self._needs_checkpoint() else due_step))
        redo = commands.Train(before, self._samples, self._data_rows, until)
        began = time.perf_counter()
        try:
            reports = self._run_steps(dataclasses.replace(redo, seconds=seconds, progress=progress))
        finally:
            if self.steps > before:
                self._samples = redo.batches_after(self.steps)
                self._note_change(before, dataclasses.replace(redo, until=self.steps))
        seconds = (time.perf_counter() - began) / (self.steps - before)
        self._stats = dataclasses.replace(self._stats, seconds=seconds)
        return _of_all_ranks(reports, seconds)

    def observe(self, report: StepReport) -> bool:
        """Takes note of a step, and returns whether `between_steps` has work. Any one thread."""
        if not self._losses:
            show_on_dashboard(self)
        losses = self._losses
        if len(losses) > 2:  # the last point stays only if it is as far on as the others are apart
            spacing = losses[1][0] - losses[0][0]
            losses = losses if losses[-1][0] - losses[-2][0] >= spacing else losses[:-1]
        if len(losses) > 2 * CURVE_POINTS:
            losses = losses[::2]
        self._losses = [*losses, (report.steps, report.loss)]
        return False

    def between_steps(self, is_in_fit: bool = False) -> None:
        if self.checkpoints:
            is_urgent = is_in_fit and self._needs_checkpoint()
            self.checkpoints.save_if_due(self.steps, self._samples, is_urgent)

    def save_now(self) -> None:
        if self.checkpoints:
            self.checkpoints.save(self.steps, self._samples)

    def call(self, command: Command[_R]) -> list[_R]:
        """Runs a command that the user has asked for."""
        if isinstance(command, commands.LoadStateDict) and self.has_just_resumed:
            self._refuse_to_undo_run("load_state_dict")
        results = self.run(command)
        if command.changes_state:
            is_small = isinstance(command, commands.SetLearningRates)
            self._note_change(self.steps, command if is_small else None)
        return results

    def infer(self, command: Command[_R]) -> list[_R]:
        self._inferences += 1
        return self.run(commands.Infer(self._inferences, command))

    def save(self, path: Location) -> None:
        self.run(commands.Save(path, self._samples))

    def load(self, path: Location, resume: bool) -> int:
        if self.checkpoints and self.checkpoints.begun:
            self._refuse_to_undo_run("load")
        self._go_to(self.run(commands.Load(path, resume))[0])
        self._note_change(self.steps, None)
        return self.steps

    def switch(self, requested: Strategy | Plan | None, procs: ProcMesh | None) -> Plan:
        """None stands for "auto", with the same precision."""
        present = self.layout.plan.strategy
        requested = requested or Strategy.auto(precision=present.precision, compile=present.compile)
        retry_without_splitting(lambda wanted: self._switch(wanted, procs), requested)
        return self.layout.plan

    def describe(self) -> dict[str, Any]:
        """Returns what the dashboard shows. Any thread."""
        losses = self._losses
        return {
            "step": losses[-1][0] if losses else self.steps,
            "replicas": 1,
            "failures": [],
            "goodput": 1.0,
            "losses": [(step, loss) for step, loss in losses if math.isfinite(loss)],
            "done": self.is_closed,
        }

    @property
    def _data_rows(self) -> int:
        return self._options.data_rows or 0

    def _run_steps(self, command: commands.Stepping) -> list[StepReport]:
        self.has_just_resumed = False
        try:
            reports = self.run(command)
        except (UsageError, ActorError):
            with contextlib.suppress(*CALL_ERRORS):  # the user needs the first error
                steps = self.run(commands.CountSteps())[0]
                self._stats = dataclasses.replace(self._stats, steps=steps)
            raise
        first = reports[0]
        self._stats = Stats(
            steps=first.steps,
            loss=first.loss,
            gradient_norm=first.gradient_norm,
            learning_rates=first.learning_rates,
            stragglers=self._stats.stragglers,
            metrics=first.metrics,
        )
        return reports

    def _go_to(self, loaded: Loaded) -> None:
        self._samples = loaded.samples
        self._stats = Stats(loaded.steps)

    def _refuse_to_undo_run(self, method: str) -> None:
        assert self.checkpoints
        raise UsageError(
            f"{method} would undo the run in {self.checkpoints.directory.path}, which is at step "
            f"{self.steps}. To give a run its first weights, call it only if "
            "trainer.stats().get().steps == 0. For another run, use another checkpoint_dir"
        )

    def _note_change(self, steps_before: int, redo: Command[Any] | None) -> None:
        """Hears that the state has changed, with the command that would do the same, if any."""
        if self.checkpoints and self._redo_log:
            self._redo_log.forget_before(self.checkpoints.saved)
            self._redo_log.add(steps_before, redo)

    def _needs_checkpoint(self) -> bool:
        """Returns whether a loss of all procs could not be made good without a new checkpoint."""
        assert self.checkpoints
        return self._redo_log is not None and self._redo_log.since(self.checkpoints.begun) is None

    def _go_back(self, run: RunCommand, lost: str) -> None:
        """Has new ranks load the newest checkpoint, and repeat what has followed it.

        It raises if the state is then not what the calls so far have left.
        """
        assert self.checkpoints and self._redo_log
        loaded = self.checkpoints.resume(run)
        redo = self._redo_log.since(loaded.steps)
        if redo is None:
            message = (
                f"{lost} was lost at step {self.steps}, and the trainer has gone back to step "
                f"{loaded.steps}. It cannot repeat the calls since then by itself, because it has "
                "not kept the batches or weights that it was given"
            )
            self._go_to(loaded)
            self._redo_log.start_at(loaded.steps)
            say(message, prefix="monarch.parallel")  # the script may never read this call's future
            raise TrainingError(message)
        for command in redo:
            run(command)

    def _close(self) -> None:  # noqa: B027
        """Ends whatever would not end with the `TrainerActor`."""


def _of_all_ranks(reports: list[StepReport], seconds: float) -> StepReport:
    busy_seconds = [each.busy_seconds[0] for each in reports]
    return dataclasses.replace(reports[0], busy_seconds=busy_seconds, seconds=seconds)
