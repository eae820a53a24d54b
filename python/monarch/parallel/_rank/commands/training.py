"""These commands make steps of the optimizer."""

import abc
import dataclasses
import math
import time
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Channel, Future, Port
from monarch.parallel._batch.batch import Batch
from monarch.parallel._rank.commands.base import Command
from monarch.parallel._rank.micro_batches import Share
from monarch.parallel._rank.results import BackwardResult, StepReport
from monarch.parallel._rank.totals import StepTotals
from monarch.parallel._rank.worker import TrainerWorker

#: What rank 0 sends during `Train`: first a port on which it can be asked to pause, then reports.
ProgressMessage = Port[None] | StepReport


class Stepping(Command[StepReport]):
    """A `Stepping` makes one step or more, and gives the report of the last."""

    #: Whether a loss that is not finite is an error, which then changes nothing.
    needs_finite_loss: ClassVar[bool] = False

    @abc.abstractmethod
    def batches_after(self, steps: int) -> list[Batch] | int:
        """Returns the batches of the step that follows so many, or their position in `data`."""

    def step(self, worker: TrainerWorker) -> StepReport:
        result = worker.backward(self.batches_after(worker.engine.steps))
        return Update(*result, self.needs_finite_loss).run(worker)


@dataclass
class TrainStep(Stepping):
    """`TrainStep` is one update of the weights."""

    #: A sealed `list[Batch]`, which only the ranks unpickle, or else a position in `data`.
    batches: PickledValue | list[Batch] | int

    def batches_after(self, steps: int) -> list[Batch] | int:
        batches = self.batches.open() if isinstance(self.batches, PickledValue) else self.batches
        self.batches = batches  # replicas may have to try again
        return batches

    def run(self, worker: TrainerWorker) -> StepReport:
        return self.step(worker)


@dataclass
class Train(Stepping):
    """`Train` makes steps on `data` without the controller, until it is done or asked to pause."""

    needs_finite_loss = True

    #: The steps so far, the position in `data` after them, and the samples of one step.
    steps: int
    samples: int
    rows: int
    until: int
    #: It pauses after the first step that ends later than this.
    seconds: float = math.inf
    progress: Port[ProgressMessage] | None = None
    #: It does not pause before this step, which ranks that have been lost had reported.
    reported: int = 0

    def batches_after(self, steps: int) -> int:
        return self.samples + (steps - self.steps) * self.rows

    def run(self, worker: TrainerWorker) -> StepReport:
        world, rank = worker.engine.world, worker.engine.rank
        link = ProgressLink(self) if rank == 0 else None
        while True:
            report = self.step(worker)
            # One sum tells all ranks whether to pause, and rank 0 how long each has worked.
            votes = torch.zeros(1 + world.size(), dtype=torch.float64, device="cpu")
            votes[0] = bool(link and link.must_pause())
            votes[1 + rank] = report.busy_seconds[0]
            world.allreduce([votes]).wait()
            must_pause, *busy_seconds = votes.tolist()
            if link:
                link.send(dataclasses.replace(report, busy_seconds=busy_seconds))
            if (must_pause and report.steps >= self.reported) or report.steps >= self.until:
                return report


class ProgressLink:
    """A `ProgressLink` sends the reports of a `Train` from rank 0, and hears when to pause."""

    def __init__(self, command: Train) -> None:
        self._port = command.progress
        self._last_step_ended = time.monotonic()
        self._deadline = self._last_step_ended + command.seconds
        self._pause: Future[None] | None = None
        if self._port:
            self._port.return_undeliverable = False
            pause, receiver = Channel[None].open()
            self._pause = receiver.recv()
            self._port.send(pause)

    def must_pause(self) -> bool:
        return time.monotonic() >= self._deadline or bool(self._pause and self._pause.done())

    def send(self, report: StepReport) -> None:
        began, self._last_step_ended = self._last_step_ended, time.monotonic()
        if self._port:
            self._port.send(dataclasses.replace(report, seconds=self._last_step_ended - began))


@dataclass
class Backward(Command[BackwardResult]):
    """`Backward` is the first half of a replica's step, before the replicas sum their gradients."""

    command: Stepping
    share: Share

    def run(self, worker: TrainerWorker) -> BackwardResult:
        return worker.backward(self.command.batches_after(worker.engine.steps), self.share)


@dataclass
class Update(Command[StepReport]):
    """`Update` is the second half of a step, with the sums over all replicas."""

    keeps_snapshot = True

    totals: StepTotals
    gradients: dict[str, Tensor]
    rows: int
    needs_finite_loss: bool

    def run(self, worker: TrainerWorker) -> StepReport:
        if self.needs_finite_loss and self.totals.count and not math.isfinite(self.totals.mean):
            raise UsageError(
                f"the loss is {self.totals.mean} after step {worker.engine.steps}, so the training "
                "has stopped there"
            )
        return worker.update(self.totals, self.gradients, self.rows)


class CountSteps(Command[int]):
    """`CountSteps` gives the steps so far, which a `Train` that has failed does not."""

    def run(self, worker: TrainerWorker) -> int:
        return worker.unchecked_engine.steps
