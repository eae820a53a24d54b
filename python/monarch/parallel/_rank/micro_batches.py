"""Divides a step's batches into the micro-batches that one rank runs."""

from dataclasses import dataclass

from monarch._base.errors import UsageError
from monarch._native import deal
from monarch.parallel._batch.batch import Batch
from monarch.parallel._planning.rank_layout import RankLayout

#: The rows from the first number to the second, out of the third, are one replica's.
Share = tuple[int, int, int]
EVERYTHING: Share = 0, 1, 1


@dataclass(frozen=True)
class RowSpan:
    """The rows of one micro-batch. A rank with none left runs a few that count for nothing."""

    first: int
    rows: int
    #: The first row of all that one process would pass to the model at once.
    unit: int
    #: What its loss counts for: 1, 0, or a replica's share where all replicas compute everything.
    share: float = 1
    #: Whether other rows of its unit are in another micro-batch of this rank, or another replica.
    is_fraction: bool = False


@dataclass
class MicroBatch:
    """A micro-batch."""

    batch: Batch
    span: RowSpan
    #: The batch that it was cut from, unless it was collated by itself.
    whole: Batch | None = None


def spans_of(
    layout: RankLayout, rank: int, rows: int, share: Share, is_training: bool, offset: int = 0
) -> list[RowSpan]:
    """For a batch whose first row has the number `offset` in its step."""
    analysis, planned = layout.analysis, layout.plan.rows
    count, least = layout.size("micro_batches"), analysis.rows_min
    data_rank, coupling = layout.index(rank, "data", "shard"), layout.split_report.coupling
    if coupling and layout.size("data", "shard", "micro_batches") > 1:
        raise UsageError(coupling)
    stays_whole = bool(coupling or analysis.statistics_in(is_training))
    first, end, fraction = 0, rows, (share[1] - share[0]) / share[2]
    # Replicas exchange nothing but gradients, so they cannot merge buffers.
    if not ((stays_whole and count == 1) or layout.split_report.merges):
        units = max(rows // least, 1)
        first, end = (rows * (units * each // share[2]) // units for each in share[:2])
        fraction = 1
    if first == end or not fraction:
        return []

    def dealt(start: int, size: int, planned: list[int], count: int) -> list[RowSpan]:
        own = deal(size, planned, count, least, data_rank)
        is_fraction = len(own) > 1 or end - first < rows
        unit = offset + start
        return [
            RowSpan(unit + at, n, unit, fraction, is_fraction)
            if n
            else RowSpan(unit, min(least, size), unit, 0, is_fraction)
            for at, n in own
        ]

    if not stays_whole:
        return dealt(first, end - first, planned, count)
    # All data ranks work on one micro-batch at a time, each on one piece however large.
    roomy = [each * -(-rows // max(planned)) for each in planned]
    pieces = deal(end - first, [end - first], count, least, 0)
    return [span for at, size in pieces if size for span in dealt(first + at, size, roomy, 1)]


def cut(batch: Batch, spans: list[RowSpan], offset: int = 0) -> list[MicroBatch]:
    return [MicroBatch(batch.take(each.first - offset, each.rows), each, batch) for each in spans]
