"""The first batch of a `DataLoader`, which stands for all while a model is planned and checked."""

import copy
from dataclasses import dataclass
from typing import Any

from monarch._base.errors import UsageError
from monarch._training.sampling import Prefetcher, Sampling
from monarch.parallel._batch.batch import Batch, unpacked
from monarch.parallel._deferred_init.deferred_model import keeping_generators


@dataclass
class LoadedBatch(Batch):
    """A loader's first samples, where its batches cannot be cut. Its parts are collated anew."""

    loader: Any = None

    def take(self, first: int, count: int) -> Batch:
        return Batch.collated(*_load(self.loader, first, count), count)


def sample_of(loader: Any) -> Batch:
    rows = loader.batch_size
    x, y = _load(loader, 0, rows)
    try:
        sample = Batch.of(x, y)
        sample.require_clear(sample)
        other = rows - 1 if 1 < rows <= 3 else 3
        if sample.rows == rows and Batch.of(*_load(loader, 0, other)).rows == other:
            return sample
    except UsageError:
        pass
    return LoadedBatch(**vars(Batch.collated(x, y, rows)), loader=loader)


def _load(loader: Any, first: int, count: int) -> tuple[Any, Any]:
    """In this process and in order. A loader's `worker_init_fn` runs only in its workers."""
    here = copy.copy(loader)
    if loader.worker_init_fn is None:
        vars(here).update(num_workers=0, prefetch_factor=None, timeout=0)
        vars(here).update(_DataLoader__multiprocessing_context=None)
    here.pin_memory = False
    prefetcher = Prefetcher(here, Sampling(0, len(loader.dataset), False))
    with keeping_generators():
        return unpacked(prefetcher.take((first, count), iter([(first, count)])))
