"""This module loads each rank's micro-batches from the user's `DataLoader`.

A step's samples depend on no plan. They are divided first, and the loader collates each micro-batch
by itself, so a collator may give any number of rows for a sample.
"""

import itertools
from typing import Any

from monarch._training.sampling import Prefetcher, Sampling
from monarch.parallel._batch.batch import Batch, unpacked
from monarch.parallel._rank.micro_batches import MicroBatch, RowSpan


class MicroBatchLoader:
    """This loads one rank's micro-batches, and prefetches those of the steps that follow."""

    def __init__(self, loader: Any, sampling: Sampling) -> None:
        self._prefetcher = Prefetcher(loader, sampling)
        self.rows: int = loader.batch_size

    def load(self, position: int, spans: list[RowSpan]) -> list[MicroBatch]:
        """Loads these spans of the batch at `position`. Equal spans are loaded with equal seeds."""
        micro_batches = []
        for number, span in enumerate(spans):
            upcoming = (
                (later + each.first, each.rows)
                for later in itertools.count(position, self.rows)
                for each in spans
            )
            own = position + span.first, span.rows
            item = self._prefetcher.take(own, itertools.islice(upcoming, number, None))
            micro_batches.append(MicroBatch(Batch.collated(*unpacked(item), span.rows), span))
        return micro_batches
