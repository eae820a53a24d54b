"""This module divides a step's batches into the micro-batches that one rank runs."""

from dataclasses import dataclass

from monarch._base.errors import UsageError
from monarch._native import partition_batch
from monarch.parallel._batch.batch import Batch
from monarch.parallel._planning.rank_layout import DATA_RANKS, RankLayout

#: A replica's share `(begin, end, total)` is the rows from `begin / total` to `end / total` of each
#: batch.
Share = tuple[int, int, int]
EVERYTHING: Share = 0, 1, 1


@dataclass(frozen=True)
class RowSpan:
    """This names the rows of one micro-batch, which are numbered within their step.

    A rank for which no rows are left runs a few dummy ones, which count for nothing.
    """

    first: int
    rows: int
    #: The first row of its batch, which is what one process would pass to the model at once.
    batch_start: int
    #: What its loss counts for: 1, 0, or a replica's share where all replicas compute everything.
    loss_weight: float = 1
    #: Whether other rows of its batch are in another micro-batch of this rank, or another replica.
    is_partial: bool = False


@dataclass
class MicroBatch:
    """A micro-batch is the data for one forward pass on one rank, with its place in the step."""

    batch: Batch
    span: RowSpan
    #: The batch that it was sliced from, unless it was collated by itself.
    source: Batch | None = None


def spans_of(
    layout: RankLayout, rank: int, rows: int, share: Share, is_training: bool, offset: int = 0
) -> list[RowSpan]:
    """Returns this rank's micro-batches of a batch whose first row is its step's row `offset`."""
    analysis = layout.analysis
    planned = layout.plan.rows
    count = layout.size("micro_batches")
    least = analysis.rows_min
    data_rank = layout.index(rank, *DATA_RANKS)
    coupling = layout.split_report.coupling
    if coupling and layout.size(*DATA_RANKS, "micro_batches") > 1:
        raise UsageError(coupling)
    rows_interact = bool(coupling or analysis.statistics_in(is_training))
    share_begin, share_end, share_total = share
    if (rows_interact and count == 1) or layout.split_report.merges:
        # Replicas exchange nothing but gradients, so they cannot share statistics or merge buffers.
        # Each computes the whole batch, and its loss counts for its share.
        first, end = 0, rows
        loss_weight = (share_end - share_begin) / share_total
    else:
        units = max(rows // least, 1)
        first, end = (rows * (units * each // share_total) // units for each in share[:2])
        loss_weight = 1
    if first == end or not loss_weight:
        return []

    def own_spans(start: int, size: int, planned: list[int], count: int) -> list[RowSpan]:
        own = partition_batch(size, planned, count, least, data_rank)
        is_partial = len(own) > 1 or end - first < rows
        batch_start = offset + start
        dummy = RowSpan(batch_start, min(least, size), batch_start, 0, is_partial)
        return [
            RowSpan(batch_start + at, n, batch_start, loss_weight, is_partial) if n else dummy
            for at, n in own
        ]

    if not rows_interact:
        return own_spans(first, end - first, planned, count)
    # All data ranks work on one micro-batch at a time, each on a single piece of it. So the planned
    # rows are scaled up until no piece can be too large for them.
    scale = -(-rows // max(planned))
    scaled = [each * scale for each in planned]
    pieces = partition_batch(end - first, [end - first], count, least, 0)
    return [span for at, size in pieces if size for span in own_spans(first + at, size, scaled, 1)]


def slice_batch(batch: Batch, spans: list[RowSpan], offset: int = 0) -> list[MicroBatch]:
    return [MicroBatch(batch.take(each.first - offset, each.rows), each, batch) for each in spans]


def whole_micro_batches(
    layout: RankLayout, rank: int, batches: list[Batch], share: Share
) -> list[MicroBatch]:
    """Deals out batches that are never cut. A rank that gets fewer runs some that do not count."""
    first, end = (len(batches) * each // share[2] for each in share[:2])
    data_ranks, data_rank = layout.size(*DATA_RANKS), layout.index(rank, *DATA_RANKS)
    turns = []
    if layout.analysis.batches_interact:
        # All ranks of all replicas go through every batch, and one of each has the real rows.
        weight = (share[1] - share[0]) / share[2]
        turns = [(number, number, weight * (data_rank == 0)) for number in range(len(batches))]
    else:
        for start in range(first, end, data_ranks):
            number = start + data_rank
            turns.append((number, min(number, end - 1), number < end))
    return [
        MicroBatch(batches[index], RowSpan(row, 1, row, float(weight)), batches[index])
        for row, index, weight in turns
    ]
