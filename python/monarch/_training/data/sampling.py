"""This module decides which samples and random numbers each micro-batch gets, and prefetches it.

A run reads one endless sequence of samples, epoch after epoch. A *position* is an index into that
sequence, so any rank can load any micro-batch without having loaded those before it.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._native import Batching, mix_seed, shuffled
from monarch._torch.dataloader import has_own_iteration, index_sampler_of
from monarch._training.change_detection import shallow_signature
from monarch._training.data.loader_subclass import LoaderSubclass
from monarch._training.data.own_generators import OwnGenerators
from monarch._training.rng import seed_all

#: The first position of a micro-batch, and its number of samples.
Span = tuple[int, int]

# The uses of a seed: a micro-batch's passes, its loading, the code before and after those, and the
# order that a stream or a sampler draws.
MICRO_BATCH, LOADING, STEP_START, STEP_END, ORDER = range(5)

# How many different batches a subclass's `__iter__` is tried on.
_PROBED_BATCHES = 3


@dataclass(frozen=True)
class Sampling:
    """A `Sampling` fixes the sample at each position, and the random numbers of every step."""

    seed: int
    dataset_size: int | None
    shuffle: bool
    #: The seed of the sampler's generator. It takes the place of `seed` for the order.
    order_seed: int | None = None
    #: The seed of the loader's generator. With `seed`, it fixes the loading's random numbers.
    loading_seed: int | None = None
    #: How many samples an epoch has, if `drop_last` leaves some out.
    epoch_size: int | None = None

    @classmethod
    def of_loader(
        cls,
        loader: data.DataLoader[Any],
        seed: int,
        *,
        seed_wins: bool = False,
        batch_size: int | None = None,
    ) -> "Sampling":
        """Describes a loader from `loader_of`. `batch_size` takes the place of the loader's.

        With `seed_wins`, as when the user has given the seed, the loader's generators do not count.
        """

        def seed_of(generator: torch.Generator | None) -> int | None:
            return None if seed_wins or generator is None else generator.initial_seed()

        if not has_plain_order(loader):
            return cls(seed, None, False, loading_seed=seed_of(loader.generator))
        size = check_int("the length of data", len(loader.dataset))  # type: ignore[arg-type]
        batch_size = batch_size or loader.batch_size or 1
        dropped = size % batch_size if loader.drop_last else 0
        if dropped == size:
            raise UsageError(
                f"with drop_last=True, {size} samples give no batch of {batch_size}: use a smaller "
                "batch, or drop_last=False"
            )
        return cls(
            seed,
            size,
            shuffle=isinstance(loader.sampler, data.RandomSampler),
            order_seed=seed_of(getattr(loader.sampler, "generator", None)),
            loading_seed=seed_of(loader.generator),
            epoch_size=size - dropped if dropped else None,
        )

    def samples(self, first: int, count: int) -> Sequence[int]:
        """Returns the indices in the data set of the samples from position `first` on."""
        if self.dataset_size is None:
            return range(first, first + count)
        size = self.dataset_size
        samples: list[int] = []
        seed = self.seed if self.order_seed is None else self.order_seed
        epoch_size = self.epoch_size or size
        while len(samples) < count:
            epoch, offset = divmod(first + len(samples), epoch_size)
            taken = min(count - len(samples), epoch_size - offset)
            if self.shuffle:
                samples += shuffled(epoch * size + offset, taken, size, seed)
            else:
                samples += range(offset, offset + taken)
        return samples

    def seed_for(self, use: int, number: int) -> int:
        seed = mix_seed(self.seed, use)
        if use in (LOADING, ORDER) and self.loading_seed is not None:
            seed = mix_seed(seed, self.loading_seed)
        return mix_seed(seed, number)

    def reseed(self, use: int, number: int, device: torch.device | None = None) -> None:
        seed_all(self.seed_for(use, number), device)


def has_plain_order(loader: data.DataLoader[Any]) -> bool:
    """Tells whether each epoch has every sample once, in order or shuffled, in equal batches."""
    sampler = loader.sampler
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    return (
        (is_shuffle or type(sampler) is data.SequentialSampler)
        and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
        and getattr(index_sampler_of(loader), "sampler", None) is sampler
    )


class Prefetcher:
    """A `Prefetcher` loads ahead the micro-batches that this rank expects to be asked for.

    If another is asked for, as after a replica has died, it starts again from that one.
    `samples` gives a span's indices in the place of `sampling`.
    """

    def __init__(
        self,
        loader: data.DataLoader[Any],
        sampling: Sampling,
        samples: Callable[[int, int], Sequence[int]] | None = None,
    ) -> None:
        self._user_loader = loader
        self._sampling = sampling
        self._sampler = _SpanSampler(samples or sampling.samples)
        self._subclass = None
        if has_own_iteration(loader):
            self._subclass = LoaderSubclass(loader)
        self._is_checked = False
        self._dataset_seen: object = None
        self._restart()

    def follow_dataset(self, position: int) -> None:
        """Starts new workers before the step at `position`, if their data set may be stale.

        Workers have copies of the data set. A loader that is not persistent starts new ones for
        each epoch, so that `set_epoch` reaches them. The user's epochs may begin at other steps
        than ours, so a changed attribute starts new ones too.
        """
        loader = self._user_loader
        if loader.num_workers and not loader.persistent_workers:
            epoch = position // (self._sampling.epoch_size or self._sampling.dataset_size or 1)
            seen = epoch, shallow_signature(loader.dataset)
            if seen != self._dataset_seen:
                self._dataset_seen = seen
                self._restart()

    def _restart(self) -> None:
        loader = self._user_loader
        self._generator = torch.Generator()  # for the workers' own seeds
        self._loader = data.DataLoader(
            _SpanDataset(loader, self._sampling),
            batch_sampler=self._sampler,
            collate_fn=_unchanged,
            num_workers=loader.num_workers,
            persistent_workers=loader.num_workers > 0,
            pin_memory=loader.pin_memory,
            prefetch_factor=loader.prefetch_factor,
            timeout=loader.timeout,
            worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
            multiprocessing_context=loader.multiprocessing_context,
            generator=self._generator,
        )
        self._expected: Iterator[Span] = iter(())
        self._batches: Iterator[Any] = iter(())

    def take(self, span: Span, from_here: Iterator[Span]) -> Any:
        """Returns the batch of `span`, as the user's loader would give it.

        `from_here` lists that span, and those that are expected after it.
        """
        if self._subclass is None:
            return self._load(span, from_here)
        if not self._is_checked:
            spans = [(number * span[1], span[1]) for number in range(_PROBED_BATCHES)]
            self._subclass.check(
                [(self._sampling.samples(*each), self._load(each, iter(spans))) for each in spans],
            )
            self._is_checked = True
        seed = mix_seed(self._sampling.seed_for(LOADING, span[0]), LOADING)
        loaded = self._sampling.samples(*span), self._load(span, from_here)
        return self._subclass.prepare(loaded, seed)

    def _load(self, span: Span, from_here: Iterator[Span]) -> Any:
        if next(self._expected, None) != span:
            self._sampler.spans, self._expected = itertools.tee(from_here)
            next(self._expected)
            self._generator.manual_seed(self._sampling.seed_for(LOADING, span[0]))
            self._batches = iter(self._loader)
        try:
            return next(self._batches)
        except BaseException:
            self._expected = iter(())  # the loader may or may not have moved on
            raise


def spans_from(
    batching: Batching, steps: range, skipped: int, position: int, members: int, data_rank: int
) -> Iterator[Span]:
    """Lists a data rank's micro-batches in these steps, without the first `skipped`."""
    each_step = (batching.parts(step, position, members, data_rank)[1] for step in steps)
    return itertools.islice(itertools.chain.from_iterable(each_step), skipped, None)


class _SpanSampler:
    """This batch sampler gives each span's first position, and its samples' indices."""

    spans: Iterator[Span]

    def __init__(self, samples: Callable[[int, int], Sequence[int]]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[list[Any]]:
        return ([span[0], self._samples(*span)] for span in self.spans)


class _SpanDataset(data.Dataset[Any]):
    """This data set loads and collates a span's samples, with that span's random numbers."""

    def __init__(self, loader: data.DataLoader[Any], sampling: Sampling) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._generators = OwnGenerators(loader, loader.dataset, loader.collate_fn)
        self._sampling = sampling

    def __getitems__(self, span: list[Any]) -> Any:
        first, samples = span

        def load() -> Any:
            self._sampling.reseed(LOADING, first)
            batched = getattr(self.dataset, "__getitems__", None)
            return self._collate(
                batched(samples) if batched else [self.dataset[n] for n in samples]
            )

        return self._generators.call_seeded(self._sampling.seed_for(LOADING, first), load)


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Lets the user's code find its own data set in `get_worker_info()`."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)
