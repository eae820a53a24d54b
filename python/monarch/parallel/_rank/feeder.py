"""Ranks that load their own data. A step's samples depend on no plan.

The samples are shared out first, and the user's loader collates each micro-batch by itself. So a
collator may give any number of rows for a sample.
"""

import itertools
from typing import Any

from monarch._training.sampling import Prefetcher, Sampling
from monarch.parallel._batch.batch import Batch, unpacked
from monarch.parallel._rank.micro_batches import MicroBatch, RowSpan


class Feeder:
    def __init__(self, loader: Any, sampling: Sampling) -> None:
        self._prefetcher = Prefetcher(loader, sampling)
        self.rows: int = loader.batch_size

    def parts(self, position: int, spans: list[RowSpan]) -> list[MicroBatch]:
        """Of the batch at `position`. Ranks with the same samples load them with one seed."""
        parts = []
        for number, span in enumerate(spans):
            coming = (
                (later + each.first, each.rows)
                for later in itertools.count(position, self.rows)
                for each in spans
            )
            own = position + span.first, span.rows
            item = self._prefetcher.take(own, itertools.islice(coming, number, None))
            parts.append(MicroBatch(Batch.collated(*unpacked(item), span.rows), span))
        return parts
