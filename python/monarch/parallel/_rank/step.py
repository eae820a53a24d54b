"""The backward passes of one step on one rank, with the checks that come before its update."""

from torch import Tensor

from monarch._base.errors import UsageError
from monarch.parallel._batch.batch import Batch
from monarch.parallel._rank.buffers import BufferSnapshot
from monarch.parallel._rank.checks.split_check import check_if_unlike_the_sample, check_new_loss
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.feeder import Feeder
from monarch.parallel._rank.micro_batches import MicroBatch, Share, cut, spans_of
from monarch.parallel._rank.totals import Totals


def backward(
    engine: TrainingEngine,
    feeder: Feeder | None,
    batches: list[Batch] | int,
    share: Share,
    before: BufferSnapshot,
) -> tuple[Totals, dict[str, Tensor], int]:
    """Gives the totals and the gradients of one replica's share, and the rows of the whole step.
    A number in the place of batches stands for the one at that position of `data`."""
    parts: list[MicroBatch] = []
    if isinstance(batches, int):
        assert feeder
        rows = feeder.rows
        check_if_unlike_the_sample(engine, engine.config.first_loaded)
        parts = feeder.parts(batches, spans_of(engine.layout, engine.rank, rows, share, True))
    else:
        rows = 0
        for batch in batches:
            check_if_unlike_the_sample(engine, batch)
            parts += cut(
                batch, spans_of(engine.layout, engine.rank, batch.rows, share, True, rows), rows
            )
            rows += batch.rows
    if not parts:
        return Totals.of([], [False] * len(engine.gradients.names)), {}, rows
    known = engine.layout.split_report.coupling
    totals, sums = engine.backward(parts, rows)
    if totals.has_new_loss:
        check_new_loss(
            engine, engine.config.first_loaded if isinstance(batches, int) else batches[0], before
        )
        coupling = engine.layout.split_report.coupling
        if coupling and not known and any(part.span.is_fraction for part in parts):
            raise UsageError(coupling)
    return totals, sums, rows
