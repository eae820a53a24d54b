"""This module runs one update of Hugging Face's `Trainer` on the procs."""

import functools
from dataclasses import dataclass

from monarch.parallel._batch.batch import Batch
from monarch.parallel._controller.trainer import Trainer
from monarch.parallel._model.attributes import AttributeChanges
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._transformers.remote_model import changes_on
from monarch.parallel._transformers.remote_optimizer import Groups, edit_on, settings_on


@dataclass
class StepResult:
    """A `StepResult` is what the controller learns from one update."""

    loss: float
    gradient_norm: float
    metrics: dict[str, float]
    #: The optimizer's settings afterwards.
    groups: Groups
    #: Each rank's changes to the model's attributes.
    changes: list[AttributeChanges | None]


@dataclass
class RemoteStep:
    """A `RemoteStep` has the batches of one update, and all that callbacks have set for it."""

    batches: list[Batch]
    clip: float
    frozen: set[str]
    group_edits: Groups

    def run(self, trainer: Trainer) -> StepResult:
        prepare = functools.partial(_prepare, self.clip, self.frozen, self.group_edits)
        trainer._apply(prepare).get()
        loss = trainer._step(self.batches)
        stats = trainer.stats()
        reports = trainer._apply(_report)
        mean_loss = loss.get()
        gradient_norm = stats.get().gradient_norm or 0.0
        groups, changes = zip(*reports.get(), strict=True)
        return StepResult(mean_loss, gradient_norm, stats.get().metrics, groups[0], [*changes])


def _prepare(clip: float, frozen: set[str], group_edits: Groups, engine: TrainingEngine) -> None:
    engine.config.clip = clip
    engine.frozen = frozen
    edit_on(engine, group_edits)
    engine.watch()


def _report(engine: TrainingEngine) -> tuple[Groups, AttributeChanges | None]:
    return settings_on(engine), changes_on(engine)
