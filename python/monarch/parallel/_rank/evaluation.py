"""This module evaluates the model on a batch, or on all batches of a `DataLoader`."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from monarch._base.errors import UsageError
from monarch._native import mix_seed
from monarch._training.rng import seed_all
from monarch.parallel._batch.batch import Batch, unpacked
from monarch.parallel._rank.checks.split_check import check_before_inferring
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.micro_batches import EVERYTHING, MicroBatch, spans_of
from monarch.parallel._rank.totals import StepTotals


class Evaluation(NamedTuple):
    """An `Evaluation` has the mean loss, and the means of the metrics that the loss has named."""

    loss: float
    metrics: dict[str, float]


def evaluate(engine: TrainingEngine, source: Any) -> Evaluation:
    """Takes a `Batch` or a `DataLoader`. It is collective."""
    if isinstance(source, Batch):
        check_before_inferring(engine, source, with_loss=True)
        totals = engine.evaluate(engine.micro_batches_to_infer(source, with_loss=True))
        return Evaluation(totals.mean, totals.metrics)
    totals = StepTotals.of([], [])
    batches = 0
    for micro_batches in _micro_batches_of_each(engine, source):
        totals.add(engine.evaluate(micro_batches))
        batches += 1
    if not batches:
        raise UsageError("the DataLoader to evaluate on gives no batch")
    return Evaluation(totals.mean, totals.metrics)


def _micro_batches_of_each(engine: TrainingEngine, loader: Any) -> Iterator[list[MicroBatch]]:
    """Every rank reads all samples, with the same random numbers, and collates only its own."""
    uncollated = copy.copy(loader)
    uncollated.collate_fn = list
    uncollated.pin_memory = False
    seed_all(engine.config.seed)
    batches = iter(uncollated)
    for number in itertools.count():
        seed = mix_seed(engine.config.seed, number)
        seed_all(seed)
        samples = next(batches, None)
        if samples is None:
            return
        micro_batches = []
        for span in spans_of(engine.layout, engine.rank, len(samples), EVERYTHING, False):
            seed_all(mix_seed(seed, span.first))
            item = loader.collate_fn(samples[span.first : span.first + span.rows])
            micro_batches.append(MicroBatch(Batch.collated(*unpacked(item), span.rows), span))
        yield micro_batches
