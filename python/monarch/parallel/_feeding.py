"""Workers that load their own data. A step's samples depend on no plan."""

import itertools
from typing import Any

from torch.utils.data import RandomSampler

from monarch.ft._data import Prefetcher, Sampling
from monarch.parallel._engine import Engine, Part
from monarch.parallel._nest import Batch
from monarch.parallel._recipe import batch_in


class Feeder:
    def __init__(self, loader: Any, seed: int) -> None:
        is_shuffled = isinstance(loader.sampler, RandomSampler)
        self._prefetcher = Prefetcher(loader, Sampling(seed, len(loader.dataset), is_shuffled))
        self.rows: int = loader.batch_size

    def parts(self, engine: Engine, position: int, offset: int, rows: int) -> list[Part]:
        """Of some rows of the batch at `position`. Ranks with the same ones use one seed."""
        spans, least = engine.spans(rows), min(engine.layout.anatomy.rows_min, rows)
        first, count = spans[0][0], sum(count for _, count in spans)
        start = position + offset + (first if count else 0)
        ahead = ((later, count or least) for later in itertools.count(start, self.rows))
        batch = batch_in(self._prefetcher.take((start, count or least), ahead))
        return [
            Part(batch.take(at - first, n) if n else batch.take(0, least), offset + at, n > 0)
            for at, n in spans
        ]


def parts_of(
    engine: Engine, feeder: Feeder | None, batches: list[Batch] | int, share: tuple[int, int, int]
) -> tuple[list[Part], int]:
    """This rank's micro-batches for one replica's share of a step, and the rows of all of it."""
    parts, rows = [], 0
    for batch in [batches] if isinstance(batches, int) else batches:
        size = batch.rows if isinstance(batch, Batch) else engine.recipe.data.batch_size
        units = max(size // engine.layout.anatomy.rows_min, 1)
        first, end = (size * (units * each // share[2]) // units for each in share[:2])
        if first < end and isinstance(batch, Batch):
            parts += engine.parts(batch.take(first, end - first), rows + first)
        elif first < end and isinstance(batch, int) and feeder:
            parts += feeder.parts(engine, batch, first, end - first)
        rows += size
    return parts, rows
