"""This module has the commands that a trainer sends to its ranks.

Each is a message that calls one method of `TrainerWorker`, which says what it does. Commands are
objects and not endpoints, because a trainer with replicas logs them for a new replica to replay.
"""

import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor
from torch.distributed.distributed_c10d import Store

from monarch._runtime.serialization.pickling import PickledValue
from monarch.parallel._batch.batch import Batch
from monarch.parallel._cluster import Cluster
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.micro_batches import Share
from monarch.parallel._rank.state.sharded import StateMetadata
from monarch.parallel._rank.state.weights import StateDictShard
from monarch.parallel._rank.totals import StepTotals
from monarch.parallel._rank.worker import (
    BackwardResult,
    ForwardResult,
    Loaded,
    Planned,
    ProcessId,
    StepReport,
    TrainerWorker,
)
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")


class Command(abc.ABC, Generic[_R]):
    """A `Command` is carried out by every rank of a mesh, and gives an `_R` on each."""

    #: Whether it changes the state other than by a step, so that every replica must carry it out.
    changes_state: ClassVar[bool] = False
    #: Whether it ends the work of the command before it, and so keeps that one's buffer snapshot.
    keeps_snapshot: ClassVar[bool] = False

    def execute(self, worker: TrainerWorker, store: Store) -> _R:
        """Carries it out. If it raises, no other rank is left waiting in a group for this one.

        `store` is for the groups that it forms, and must be new to each command.
        """
        worker.begin_command(store, self.keeps_snapshot)
        try:
            return self.run(worker)
        except BaseException:
            worker.abort_groups()
            raise

    @abc.abstractmethod
    def run(self, worker: TrainerWorker) -> _R: ...


# Starting and recovering


@dataclass
class Join(Command[ProcessId]):
    """`Join` forms the group of all ranks, and takes a device."""

    device: str

    def run(self, worker: TrainerWorker) -> ProcessId:
        return worker.join(self.device)


@dataclass
class MakePlan(Command[Planned | None]):
    """`MakePlan` makes or checks a plan, which rank 0 gives."""

    requested: Strategy | Plan
    cluster: Cluster | None
    rows: int | None = None
    copies: int = 1

    def run(self, worker: TrainerWorker) -> Planned | None:
        return worker.plan(self.requested, self.cluster, self.rows, self.copies)


@dataclass
class Start(Command[None]):
    """`Start` builds and checks the model and its optimizers."""

    layout: RankLayout

    def run(self, worker: TrainerWorker) -> None:
        worker.start(self.layout)


class Recover(Command[None]):
    """`Recover` follows every command that has failed on any rank."""

    keeps_snapshot = True

    def run(self, worker: TrainerWorker) -> None:
        worker.recover()


# Training


@dataclass
class Step(Command[StepReport]):
    """`Step` is one update of the weights."""

    #: A sealed `list[Batch]`, which only the ranks unpickle, or else a position in `data`.
    batches: PickledValue | int

    def open_batches(self) -> list[Batch] | int:
        """Works once."""
        return self.batches if isinstance(self.batches, int) else self.batches.open()

    def run(self, worker: TrainerWorker) -> StepReport:
        return worker.step(self.open_batches())


@dataclass
class Backward(Command[BackwardResult]):
    """`Backward` is the first half of a replica's step, before the replicas sum their gradients."""

    step: Step
    share: Share

    def run(self, worker: TrainerWorker) -> BackwardResult:
        return worker.backward(self.step.open_batches(), self.share)


@dataclass
class Update(Command[StepReport]):
    """`Update` is the second half of a replica's step, with the sums over all replicas."""

    keeps_snapshot = True

    totals: StepTotals
    gradients: dict[str, Tensor]
    rows: int

    def run(self, worker: TrainerWorker) -> StepReport:
        return worker.update(self.totals, self.gradients, self.rows)


@dataclass
class SetLearningRates(Command[None]):
    """`SetLearningRates` sets one rate for all parameter groups, or one for each."""

    changes_state = True

    rates: list[float]

    def run(self, worker: TrainerWorker) -> None:
        worker.set_lr(self.rates)


@dataclass
class Apply(Command[_R]):
    """`Apply` calls a function with each rank's engine, which the function may change."""

    changes_state = True

    function: Callable[[TrainingEngine], _R]

    def run(self, worker: TrainerWorker) -> _R:
        return worker.apply(self.function)


# Inference


@dataclass
class Infer(Command[_R]):
    """`Infer` gives one of the three commands below a number, which seeds its random draws."""

    number: int
    command: Command[_R]

    def run(self, worker: TrainerWorker) -> _R:
        worker.begin_inference(self.number)
        return self.command.run(worker)


@dataclass
class Evaluate(Command[float]):
    """`Evaluate` gives the mean loss of a batch."""

    batch: Batch

    def run(self, worker: TrainerWorker) -> float:
        return worker.evaluate(self.batch)


@dataclass
class Forward(Command[ForwardResult]):
    """`Forward` gives the model's results for each rank's rows of a batch."""

    batch: Batch

    def run(self, worker: TrainerWorker) -> ForwardResult:
        return worker.forward(self.batch)


@dataclass
class Generate(Command[Any]):
    """`Generate` calls the model's own `generate`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    seed: int | None

    def run(self, worker: TrainerWorker) -> Any:
        return worker.generate(self.args, self.kwargs, self.seed)


# Weights and checkpoints


class StateDict(Command[StateDictShard]):
    """`StateDict` gives each rank's pieces of the model's `state_dict`."""

    def run(self, worker: TrainerWorker) -> StateDictShard:
        return worker.state_dict()


@dataclass
class LoadStateDict(Command[None]):
    """`LoadStateDict` replaces the weights."""

    changes_state = True

    weights: Mapping[str, Any]

    def run(self, worker: TrainerWorker) -> None:
        worker.load_state_dict(self.weights)


@dataclass
class SavePretrained(Command[None]):
    """`SavePretrained` calls a Hugging Face model's own method of that name."""

    path: Path
    options: dict[str, Any]

    def run(self, worker: TrainerWorker) -> None:
        worker.save_pretrained(self.path, self.options)


@dataclass
class Save(Command[None]):
    """`Save` writes a checkpoint, after so many `samples` of `data`."""

    path: Path
    samples: int

    def run(self, worker: TrainerWorker) -> None:
        worker.save(self.path, self.samples)


@dataclass
class Load(Command[Loaded]):
    """`Load` reads a checkpoint."""

    changes_state = True

    path: Path
    resume: bool

    def run(self, worker: TrainerWorker) -> Loaded:
        return worker.load(self.path, self.resume)


# Switching plans


@dataclass
class Switch(Command[None]):
    """`Switch` moves the state to another plan on the same procs."""

    layout: RankLayout

    def run(self, worker: TrainerWorker) -> None:
        worker.switch(self.layout)


class GetCatalog(Command[StateMetadata | None]):
    """`GetCatalog` has rank 0 describe the state, for a move to other procs."""

    def run(self, worker: TrainerWorker) -> StateMetadata | None:
        return worker.metadata()


@dataclass
class HandOver(Command[None]):
    """`HandOver` sends the state to another mesh, which is given `TakeOver` at the same time."""

    metadata: StateMetadata
    layout: RankLayout
    receivers: int

    def run(self, worker: TrainerWorker) -> None:
        worker.hand_over(self.metadata, self.layout, self.receivers)


@dataclass
class TakeOver(Command[None]):
    """`TakeOver` receives the state from the mesh that is given `HandOver`."""

    metadata: StateMetadata
    old_layout: RankLayout
    layout: RankLayout
    senders: int

    def run(self, worker: TrainerWorker) -> None:
        worker.take_over(self.metadata, self.old_layout, self.layout, self.senders)
