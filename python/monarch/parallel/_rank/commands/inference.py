"""These commands run the model without training it."""

from dataclasses import dataclass
from typing import Any, TypeVar

from monarch.parallel._batch.batch import Batch
from monarch.parallel._rank.commands.base import Command
from monarch.parallel._rank.evaluation import Evaluation, evaluate
from monarch.parallel._rank.results import ForwardResult
from monarch.parallel._rank.worker import TrainerWorker

_R = TypeVar("_R")


@dataclass
class Infer(Command[_R]):
    """`Infer` gives one of the three commands below a number, which seeds its random draws."""

    number: int
    command: Command[_R]

    def run(self, worker: TrainerWorker) -> _R:
        worker.begin_inference(self.number)
        return self.command.run(worker)


@dataclass
class Evaluate(Command[Evaluation]):
    """`Evaluate` gives the mean loss of a `Batch`, or of all that a `DataLoader` gives."""

    source: Any

    def run(self, worker: TrainerWorker) -> Evaluation:
        return evaluate(worker.engine, self.source)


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
