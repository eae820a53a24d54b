"""This module loads each rank's micro-batches from the user's `DataLoader`.

A step's samples depend on no plan. They are divided first, and the loader collates each micro-batch
by itself, so a collator may give any number of rows for a sample.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from monarch._training.data.loaders import sequence_of
from monarch._training.data.sampling import Prefetcher, Sampling
from monarch.parallel._batch.batch import Batch, unpacked
from monarch.parallel._rank.micro_batches import MicroBatch, RowSpan


class MicroBatchLoader:
    """This loads one rank's micro-batches, and prefetches those of the steps that follow."""

    def __init__(self, loader: Any, sampling: Sampling) -> None:
        self._loader = loader
        #: The loader's own batches, if it has a stream or a sampler.
        self.sequence = sequence_of(loader)
        self.restart(sampling, None)

    def restart(self, sampling: Sampling, bookmark: str | None) -> None:
        if self.sequence:
            self.sequence.restart(sampling, bookmark)
        else:
            self._prefetcher = Prefetcher(self._loader, sampling)

    def bookmark(self, position: int | None = None) -> str | None:
        number = None if position is None else position // stride_of(self._loader)
        return self.sequence.bookmark(number) if self.sequence else None

    def load(
        self, position: int, spans_for: Callable[[int], list[RowSpan]], world: Any
    ) -> tuple[list[MicroBatch], int]:
        """Returns this rank's micro-batches of the batch at `position`, and the rows of all.

        `spans_for` gives their spans for a number of rows. Equal spans are loaded with equal seeds.
        """
        rows = stride_of(self._loader)
        if self.sequence:
            rows = self.sequence.rows(position // rows, world)
            spans = spans_for(rows)
            loaded = self.sequence.load(lambda n: [(e.first, e.rows) for e in spans_for(n)], world)
            items: Iterator[Any] = (item for _, item in loaded)
        else:
            spans = spans_for(rows)
            items = self._prefetched(position, rows, spans)
        return [
            MicroBatch(Batch.collated(*unpacked(item), span.rows), span)
            for span, item in zip(spans, items, strict=True)
        ], rows

    def _prefetched(self, position: int, rows: int, spans: list[RowSpan]) -> Iterator[Any]:
        for number, span in enumerate(spans):
            upcoming = (
                (later + each.first, each.rows)
                for later in itertools.count(position, rows)
                for each in spans
            )
            own = position + span.first, span.rows
            yield self._prefetcher.take(own, itertools.islice(upcoming, number, None))


def stride_of(loader: Any) -> int:
    """Returns how far a step moves the position in `data`. With a `batch_sampler` it is 1."""
    return loader.batch_size or 1
