"""This module runs a step's backward passes on one rank, with the checks before its update."""

from torch import Tensor

from monarch._base.errors import UsageError
from monarch.parallel._batch.batch import Batch
from monarch.parallel._rank.buffers.model_buffers import BufferSnapshot
from monarch.parallel._rank.checks.split_check import check_before_training, check_new_loss
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.micro_batch_loader import MicroBatchLoader
from monarch.parallel._rank.micro_batches import (
    MicroBatch,
    Share,
    slice_batch,
    spans_of,
    whole_micro_batches,
)
from monarch.parallel._rank.totals import StepTotals


def backward(
    engine: TrainingEngine,
    micro_batch_loader: MicroBatchLoader | None,
    batches: list[Batch] | int,
    share: Share,
    before: BufferSnapshot,
) -> tuple[StepTotals, dict[str, Tensor], int]:
    """Returns the totals and the gradients of one replica's share, and the rows of the whole step.

    A number in the place of `batches` stands for the batch at that position of `data`. `before` is
    the state in which the step has begun.
    """
    micro_batches: list[MicroBatch] = []
    if isinstance(batches, int):
        assert micro_batch_loader
        check_before_training(engine, engine.config.first_loaded)
        micro_batches, rows = micro_batch_loader.load(
            batches,
            lambda rows: spans_of(engine.layout, engine.rank, rows, share, is_training=True),
            engine.world,
        )
    elif any(each.whole for each in batches):
        rows = len(batches)
        whole = [each.as_whole() for each in batches]
        micro_batches = whole_micro_batches(engine.layout, engine.rank, whole, share)
    else:
        rows = 0
        for batch in batches:
            check_before_training(engine, batch)
            spans = spans_of(
                engine.layout, engine.rank, batch.rows, share, is_training=True, offset=rows
            )
            micro_batches += slice_batch(batch, spans, rows)
            rows += batch.rows
    if not micro_batches:
        return StepTotals.of([], [False] * len(engine.gradients.names)), {}, rows
    known_coupling = engine.layout.split_report.coupling
    totals, sums = engine.backward(micro_batches, rows)
    if totals.has_new_loss:
        first_batch = engine.config.first_loaded if isinstance(batches, int) else batches[0]
        check_new_loss(engine, first_batch, before)
        coupling = engine.layout.split_report.coupling
        if coupling and not known_coupling and any(each.span.is_partial for each in micro_batches):
            raise UsageError(coupling)
    return totals, sums, rows
