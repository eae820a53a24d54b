"""This module loads a `DataLoader`'s first batch, as the sample to plan and check a model with."""

import copy
from dataclasses import dataclass
from typing import Any

from monarch._base.errors import UsageError
from monarch._training.data.loaders import sequence_of
from monarch._training.data.sampling import Prefetcher, Sampling
from monarch._training.equality import are_equal
from monarch._training.variables import VariableFinder
from monarch.parallel._batch.batch import Batch, unpacked
from monarch.parallel._deferred_init.deferred_model import preserving_rng_state
from monarch.parallel._model.python_values import plain_values


class CountingLoader(UsageError):
    """A loader's batches depend on how many it has loaded before."""


@dataclass
class LoadedBatch(Batch):
    """This is the sample of a loader whose batches cannot be sliced. `take` collates rows anew."""

    loader: Any = None

    def take(self, first: int, count: int) -> Batch:
        return Batch.collated(*_load(self.loader, first, count), count)


def sample_of(loader: Any) -> Batch:
    """Returns a `Batch` if the collator gives a row for each sample, or else a `LoadedBatch`."""
    if sequence := sequence_of(loader):
        with preserving_rng_state():
            loader = sequence.first_batch()
    rows = loader.batch_size
    x, y = _load(loader, 0, rows)
    _require_no_counter(loader)
    try:
        sample = Batch.cut_or_whole(x, y)
        sample.require_clear(sample)
        other = rows - 1 if 1 < rows <= 3 else 3
        is_regular = sample.rows == rows and not sample.whole
        if is_regular and Batch.of(*_load(loader, 0, other)).rows == other:
            return sample
    except UsageError:
        pass
    return LoadedBatch(**vars(Batch.collated(x, y, rows)), loader=loader)


def _require_no_counter(loader: Any) -> None:
    """Refuses a data set or a collator whose results follow a number that each call changes."""
    owners = loader.dataset, loader.collate_fn
    finder = VariableFinder({"__getitem__", "__getitems__"})
    variables = [variable for each in owners for variable in finder.add(each)]

    def numbers() -> str:
        return repr([*map(plain_values, (*owners, *(each.get() for each in variables)))])

    rows, before = min(2, loader.batch_size), numbers()
    first = _load(loader, 0, rows)
    if before != (before := numbers()):
        second = _load(loader, 0, rows)
        if before != numbers() and not are_equal(first, second):
            raise CountingLoader(
                "the data set or the collate_fn counts its calls, and gives another batch each "
                "time. Each proc has its own copy of it, which sees only some of the samples. Let "
                "a batch depend on its samples and on random numbers alone, or give it to step"
            )


def _load(loader: Any, first: int, count: int) -> tuple[Any, Any]:
    """Loads these samples in order.

    It does so in this process, unless the loader has a `worker_init_fn`, which runs only in
    workers.
    """
    here = copy.copy(loader)
    if loader.worker_init_fn is None:
        vars(here).update(num_workers=0, prefetch_factor=None, timeout=0)
        vars(here).update(_DataLoader__multiprocessing_context=None)
    here.pin_memory = False
    prefetcher = Prefetcher(here, Sampling(0, len(loader.dataset), False))
    with preserving_rng_state():
        return unpacked(prefetcher.take((first, count), iter([(first, count)])))
