"""This module follows a loader's own `sampler` or `batch_sampler`."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader, Subset

from monarch._base.errors import UsageError
from monarch._training.change_detection import shallow_signature
from monarch._training.data.batch_sequence import BatchSequence, SpansFor
from monarch._training.data.digest import digest
from monarch._training.data.sampling import ORDER, Prefetcher, Sampling

#: The prefetcher knows a sample by one number: so many times its batch's, plus its place in that.
_STRIDE = 2**32


class SampledBatches(BatchSequence):
    """`SampledBatches` runs a copy of the sampler on each rank, and loads only that rank's samples.

    To resume, it draws the earlier indices again, and loads none of their samples.
    """

    def __init__(self, loader: DataLoader[Any], history: int) -> None:
        super().__init__(loader, history)
        self._signature = self._present_signature()
        #: The indices of the recent batches and of those that are drawn ahead, by their numbers.
        self._indices: dict[int, list[Any]] = {}

    def rows(self, number: int, group: Any) -> int:
        if self._present_signature() != self._signature:
            raise UsageError(
                "the sampler has been changed, as by set_epoch, but the run follows a copy of it. "
                "Let its __iter__ count the epochs"
            )
        self._number = number
        self._indices = {n: e for n, e in self._indices.items() if n >= number - self._history}
        return len(self._indices_of(number))

    def load(self, spans_for: SpansFor, group: Any) -> Iterator[tuple[Sequence[int], Any]]:
        number = self._number

        def spans_of(batch: int) -> list[tuple[int, int]]:
            own = spans_for(len(self._indices_of(batch)))
            return [(batch * _STRIDE + first, count) for first, count in own]

        self._prefetcher.follow_dataset(0)
        spans = spans_of(number)
        for position, span in enumerate(spans):
            # This ends at a batch of which the rank has no part, since it may have none of any.
            later = itertools.takewhile(bool, map(spans_of, itertools.count(number + 1)))
            upcoming = itertools.chain(spans[position:], itertools.chain.from_iterable(later))
            yield self._samples(*span), self._prefetcher.take(span, upcoming)

    def first_batch(self) -> DataLoader[Any]:
        loader, indices = self._loader, self._first_indices()
        return DataLoader(
            Subset(loader.dataset, indices),
            len(indices),
            collate_fn=loader.collate_fn,
            num_workers=min(loader.num_workers, 1),
            worker_init_fn=loader.worker_init_fn,
        )

    def _read_identity(self) -> dict[str, Any]:
        indices = self._first_indices()
        return {
            "source": "a sampler",
            "first batch's size": len(indices),
            "first batch's checksum": digest(indices),
        }

    def _restart(self, sampling: Sampling, cursor: Any) -> None:
        self._sampling = sampling
        self._prefetcher = Prefetcher(self._loader, sampling, self._samples)
        self._number = 0
        self._rewind()

    def _rewind(self) -> None:
        self._batches = enumerate(self._draw(self._sampling))
        self._drawn = 0
        self._indices = {}

    def _samples(self, first: int, count: int) -> Sequence[int]:
        number, offset = divmod(first, _STRIDE)
        return self._indices_of(number)[offset : offset + count]

    def _indices_of(self, number: int) -> list[Any]:
        if number < self._drawn and number not in self._indices:
            self._rewind()
        try:
            while number not in self._indices:
                drawn, indices = next(self._batches)
                self._drawn = drawn + 1
                if drawn >= self._number - self._history:
                    self._indices[drawn] = indices
        except BaseException:
            self._rewind()  # a generator that has raised is over
            raise
        return self._indices[number]

    def _first_indices(self) -> list[Any]:
        return next(self._draw(Sampling(0, None, False)))

    def _draw(self, sampling: Sampling) -> Iterator[list[Any]]:
        dataset = self._loader.dataset
        sampler: Any = copy.deepcopy(self._loader.batch_sampler, {id(dataset): dataset})
        draws = itertools.count()
        while True:
            sampling.reseed(ORDER, next(draws))
            is_empty = True
            for indices in sampler:
                if len(indices):
                    is_empty = False
                    yield list(indices)
                sampling.reseed(ORDER, next(draws))
            if is_empty:
                raise UsageError("the sampler of data gives no batch")

    def _present_signature(self) -> object:
        """Leaves out the data set's own attributes, which loading may change."""
        holders = self._loader.batch_sampler, self._loader.sampler
        members = (each for holder in holders for each in getattr(holder, "__dict__", {}).values())
        return [shallow_signature(e, 1) for e in members if e is not self._loader.dataset]
