"""Divides a step's batches into the micro-batches that one rank runs."""

from dataclasses import dataclass

from monarch._base.errors import Refusal
from monarch._native import deal
from monarch.parallel._batch.batch import Batch
from monarch.parallel._planning.rank_layout import Layout

#: The rows from the first number to the second, out of the third, are one replica's.
Share = tuple[int, int, int]
EVERYTHING: Share = 0, 1, 1


@dataclass(frozen=True)
class Span:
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
class Part:
    """A micro-batch."""

    batch: Batch
    span: Span
    #: The batch that it was cut from, unless it was collated by itself.
    whole: Batch | None = None


def spans_of(
    layout: Layout, rank: int, rows: int, share: Share, is_training: bool, offset: int = 0
) -> list[Span]:
    """For a batch whose first row has the number `offset` in its step."""
    anatomy, planned = layout.anatomy, layout.plan.rows
    count, least = layout.size("micro_batches"), anatomy.rows_min
    data_rank, coupling = layout.index(rank, "data", "shard"), layout.findings.coupling
    if coupling and layout.size("data", "shard", "micro_batches") > 1:
        raise Refusal(coupling)
    stays_whole = bool(coupling or anatomy.statistics_in(is_training))
    first, end, fraction = 0, rows, (share[1] - share[0]) / share[2]
    # Replicas exchange nothing but gradients, so they cannot merge buffers.
    if not ((stays_whole and count == 1) or layout.findings.merges):
        units = max(rows // least, 1)
        first, end = (rows * (units * each // share[2]) // units for each in share[:2])
        fraction = 1
    if first == end or not fraction:
        return []

    def dealt(start: int, size: int, planned: list[int], count: int) -> list[Span]:
        own = deal(size, planned, count, least, data_rank)
        is_fraction = len(own) > 1 or end - first < rows
        unit = offset + start
        return [
            Span(unit + at, n, unit, fraction, is_fraction)
            if n
            else Span(unit, min(least, size), unit, 0, is_fraction)
            for at, n in own
        ]

    if not stays_whole:
        return dealt(first, end - first, planned, count)
    # All data ranks work on one micro-batch at a time, each on one piece however large.
    roomy = [each * -(-rows // max(planned)) for each in planned]
    pieces = deal(end - first, [end - first], count, least, 0)
    return [span for at, size in pieces if size for span in dealt(first + at, size, roomy, 1)]


def cut(batch: Batch, spans: list[Span], offset: int = 0) -> list[Part]:
    return [Part(batch.take(each.first - offset, each.rows), each, batch) for each in spans]
