"""The backward passes of one step on one rank, with the checks that come before its update."""

from torch import Tensor

from monarch._base.errors import Refusal
from monarch.parallel._batch.batch import Batch
from monarch.parallel._rank.buffers import Mark
from monarch.parallel._rank.checks.split_check import check_if_unlike_the_sample, check_new_loss
from monarch.parallel._rank.engine import Engine
from monarch.parallel._rank.feeder import Feeder
from monarch.parallel._rank.micro_batches import Part, Share, cut, spans_of
from monarch.parallel._rank.totals import Totals


def backward(
    engine: Engine, feeder: Feeder | None, batches: list[Batch] | int, share: Share, before: Mark
) -> tuple[Totals, dict[str, Tensor], int]:
    """Gives the totals and the gradients of one replica's share, and the rows of the whole step.
    A number in the place of batches stands for the one at that position of `data`."""
    parts: list[Part] = []
    if isinstance(batches, int):
        assert feeder
        rows = feeder.rows
        check_if_unlike_the_sample(engine, engine.recipe.first_loaded)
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
    known = engine.layout.findings.coupling
    totals, sums = engine.backward(parts, rows)
    if totals.has_new_loss:
        check_new_loss(
            engine, engine.recipe.first_loaded if isinstance(batches, int) else batches[0], before
        )
        coupling = engine.layout.findings.coupling
        if coupling and not known and any(part.span.is_fraction for part in parts):
            raise Refusal(coupling)
    return totals, sums, rows
