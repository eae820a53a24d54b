"""One update of Hugging Face's `Trainer` on the procs, with all that callbacks have set for it."""

import functools
from dataclasses import dataclass

from monarch.parallel._batch.batch import Batch
from monarch.parallel._controller.trainer import Trainer
from monarch.parallel._model.attributes import Changes
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._transformers.remote_model import changes_on, watch_on
from monarch.parallel._transformers.remote_optimizer import Groups, edit_on, settings_on


@dataclass
class Result:
    loss: float
    gradient_norm: float
    #: The optimizer's settings afterwards, and each rank's changes to the model's attributes.
    groups: Groups
    changes: list[Changes | None]


@dataclass
class Step:
    batches: list[Batch]
    clip: float
    frozen: set[str]
    group_edits: Groups

    def run(self, trainer: Trainer) -> Result:
        prepare = functools.partial(_prepare, self.clip, self.frozen, self.group_edits)
        trainer._apply(prepare).get()
        loss, stats = trainer._step(self.batches), trainer.stats()
        reports = trainer._apply(_report)
        figures = loss.get(), stats.get().gradient_norm or 0.0
        groups, changes = zip(*reports.get(), strict=True)
        return Result(*figures, groups[0], [*changes])


def _prepare(clip: float, frozen: set[str], group_edits: Groups, engine: TrainingEngine) -> None:
    engine.config.clip, engine.frozen = clip, frozen
    edit_on(engine, group_edits)
    watch_on(engine)


def _report(engine: TrainingEngine) -> tuple[Groups, Changes | None]:
    return settings_on(engine), changes_on(engine)
