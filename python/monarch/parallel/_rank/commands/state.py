"""These commands read, write and replace a trainer's state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from monarch._training.checkpoint.destinations import RunDirectory
from monarch._training.checkpoint.paths import Location
from monarch.parallel._rank.commands.base import Command
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.results import Loaded
from monarch.parallel._rank.state.background_writer import WriteOutcome
from monarch.parallel._rank.state.publishing import publish
from monarch.parallel._rank.state.sharded import StateMetadata
from monarch.parallel._rank.state.weights import StateDictShard
from monarch.parallel._rank.worker import TrainerWorker
from monarch.rdma import WeightStore

_R = TypeVar("_R")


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
class Publish(Command[int | None]):
    """`Publish` makes the weights a new version in a store."""

    store: WeightStore
    version: int | None
    merge_lora: bool

    def run(self, worker: TrainerWorker) -> int | None:
        return publish(worker.engine, worker.state(), self.store, self.version, self.merge_lora)


@dataclass
class Save(Command[None]):
    """`Save` writes a checkpoint, after so many `samples` of `data`."""

    path: Location
    samples: int

    def run(self, worker: TrainerWorker) -> None:
        worker.save(self.path, self.samples)


@dataclass
class Load(Command[Loaded]):
    """`Load` reads a checkpoint."""

    changes_state = True
    is_replayable = False  # a later save may have replaced it

    path: Location
    resume: bool

    def run(self, worker: TrainerWorker) -> Loaded:
        return worker.load(self.path, self.resume)


@dataclass
class Adopt(Command[None]):
    """`Adopt` gives a rank the state of the same rank of another replica."""

    metadata: StateMetadata
    tensors: dict[str, Tensor]

    def run(self, worker: TrainerWorker) -> None:
        worker.adopt(self.metadata, self.tensors, may_keep=True)


@dataclass
class BeginCheckpoint(Command[WriteOutcome | None]):
    """`BeginCheckpoint` starts a write in the background. It gives the outcome of the last one."""

    needs_audit = True

    directory: RunDirectory
    samples: int

    def run(self, worker: TrainerWorker) -> WriteOutcome | None:
        return worker.begin_checkpoint(self.directory, self.samples)


class FinishCheckpoint(Command[WriteOutcome | None]):
    """`FinishCheckpoint` waits for the write in the background, if these ranks have one."""

    def run(self, worker: TrainerWorker) -> WriteOutcome | None:
        return worker.finish_checkpoint()


@dataclass
class FindCheckpoint(Command[Location | None]):
    """`FindCheckpoint` gives the newest whole checkpoint of a directory."""

    needs_state = False

    directory: RunDirectory

    def run(self, worker: TrainerWorker) -> Location | None:
        return worker.find_checkpoint(self.directory)


@dataclass
class Resume(Command[Loaded]):
    """`Resume` has ranks that were just built go on from what `FindCheckpoint` gave."""

    changes_state = True
    is_replayable = False
    needs_state = False

    path: Location | None

    def run(self, worker: TrainerWorker) -> Loaded:
        if self.path is None:
            return Loaded(steps=0, samples=0)
        return worker.load(self.path, resume=True, is_verified=True)
