"""The samples of each part, its random numbers, and the prefetching of its data."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from monarch._base.errors import UsageError
from monarch._native import Batching, mix_seed, shuffled
from monarch._training.change_detection import outline
from monarch._training.loader_subclass import LoaderSubclass
from monarch._training.rng import seed_all

#: The first position of a part, and its number of samples.
Span = tuple[int, int]

# What a seed is for.
PART, LOADING, STEP_START, STEP_END = range(4)

# How many different batches a subclass's `__iter__` is tried on.
_PROBED_BATCHES = 3


@dataclass(frozen=True)
class Sampling:
    """With the batch size, it fixes the samples of every step, and their random numbers."""

    seed: int
    dataset_size: int | None
    shuffle: bool
    #: That of the sampler's generator. It takes the place of `seed` for the order.
    order_seed: int | None = None
    #: That of the loader's generator. With `seed`, it fixes the random numbers of the loading.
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
        """For a loader from `loader_of`. With `seed_wins`, as when the user has given the seed,
        its generators do not count. `batch_size` takes the place of the loader's."""
        size = len(loader.dataset)  # type: ignore[arg-type]
        batch_size = batch_size or loader.batch_size or 1
        dropped = size % batch_size if loader.drop_last else 0
        if dropped == size:
            raise UsageError(
                f"with drop_last=True, {size} samples give no batch of {batch_size}: use a smaller "
                "batch, or drop_last=False"
            )
        order_seed, loading_seed = (
            None if seed_wins or generator is None else generator.initial_seed()
            for generator in (getattr(loader.sampler, "generator", None), loader.generator)
        )
        shuffle = isinstance(loader.sampler, data.RandomSampler)
        return cls(
            seed, size, shuffle, order_seed, loading_seed, size - dropped if dropped else None
        )

    def samples(self, first: int, count: int) -> Sequence[int]:
        if self.dataset_size is None:
            return range(first, first + count)
        size, samples = self.dataset_size, list[int]()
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
        if use == LOADING and self.loading_seed is not None:
            seed = mix_seed(seed, self.loading_seed)
        return mix_seed(seed, number)

    def reseed(self, use: int, number: int, device: torch.device | None = None) -> None:
        seed_all(self.seed_for(use, number), device)


def loader_of(source: Any) -> data.DataLoader[Any]:
    """`source` is a data set or a `DataLoader`. One that picks its own samples is refused."""
    # Not `isinstance`, which a wrapper such as Accelerate's answers for what it wraps.
    is_loader = issubclass(type(source), data.DataLoader)
    if not is_loader and hasattr(source, "dataset") and not _has_random_access(source):
        raise UsageError(
            f"data is a {type(source).__name__}, which wraps a DataLoader in a way that cannot "
            "be followed. Give the DataLoader itself, and prepare each batch in its collate_fn"
        )
    loader: data.DataLoader[Any] = source if is_loader else data.DataLoader(source)
    if isinstance(loader.dataset, data.IterableDataset) or not _has_random_access(loader.dataset):
        raise UsageError(
            "data needs a length and random access, so that any replica can take a sample: give "
            "a data set with __len__ and __getitem__, or a DataLoader of one"
        )
    sampler, batches = loader.sampler, loader._index_sampler
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    is_whole = is_shuffle or type(sampler) is data.SequentialSampler
    is_whole = is_whole and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    if (
        not is_whole
        or loader.batch_size is None
        or getattr(batches, "sampler", None) is not sampler
    ):
        raise UsageError(
            "the samples are picked for each step, so the DataLoader cannot have its own sampler "
            "or batch_sampler. Give it a batch_size and shuffle, and pick samples with a Subset"
        )
    if len(loader) != len(batches):
        raise UsageError(
            f"{type(loader).__name__} has {len(loader)} batches where its samples make "
            f"{len(batches)}, but the samples are picked for each step. Pick them with a Subset"
        )
    return loader


def _has_random_access(dataset: Any) -> bool:
    can_index = hasattr(type(dataset), "__getitem__") or hasattr(type(dataset), "__getitems__")
    return can_index and hasattr(dataset, "__len__")


class Prefetcher:
    """Loads the parts that will come if the members stay the same, and starts again if not."""

    def __init__(self, like: data.DataLoader[Any], sampling: Sampling) -> None:
        self._like, self._sampling = like, sampling
        self._plan = _Plan()
        self._subclass = LoaderSubclass(like) if LoaderSubclass.has_own_iteration(like) else None
        self._is_checked = False
        self._dataset_seen: object = None
        self._restart()

    def follow_dataset(self, position: int) -> None:
        """Before the step at `position`. Workers have copies of the data set, so a loader that is
        not persistent starts new ones for each epoch, and `set_epoch` reaches them. The user's
        epochs may begin at other steps than ours, so a changed attribute starts new ones too."""
        if self._like.num_workers and not self._like.persistent_workers:
            epoch = position // (self._sampling.epoch_size or self._sampling.dataset_size or 1)
            if (seen := (epoch, outline(self._like.dataset))) != self._dataset_seen:
                self._dataset_seen = seen
                self._restart()

    def _restart(self) -> None:
        like = self._like
        self._generator = torch.Generator()  # for the workers' own seeds
        self._loader = data.DataLoader(
            _Parts(like.dataset, self._sampling),
            batch_sampler=self._plan,
            collate_fn=like.collate_fn,
            num_workers=like.num_workers,
            persistent_workers=like.num_workers > 0,
            pin_memory=like.pin_memory,
            prefetch_factor=like.prefetch_factor,
            timeout=like.timeout,
            worker_init_fn=functools.partial(_start_worker, like.worker_init_fn),
            multiprocessing_context=like.multiprocessing_context,
            generator=self._generator,
        )
        self._expected: Iterator[Span] = iter(())
        self._batches: Iterator[Any] = iter(())

    def take(self, span: Span, from_here: Iterator[Span]) -> Any:
        """The batch of `span`, as the user's loader would give it. `from_here` begins with it."""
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
            self._plan.spans, self._expected = itertools.tee(from_here)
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
    each_step = (batching.parts(step, position, members, data_rank)[1] for step in steps)
    return itertools.islice(itertools.chain.from_iterable(each_step), skipped, None)


class _Plan:
    spans: Iterator[Span]

    def __iter__(self) -> Iterator[list[Any]]:
        return (list(span) for span in self.spans)


class _Parts(data.Dataset[Any]):
    def __init__(self, dataset: Any, sampling: Sampling) -> None:
        self.dataset, self._sampling = dataset, sampling

    def __getitems__(self, span: list[int]) -> Any:
        samples = self._sampling.samples(*span)
        self._sampling.reseed(LOADING, span[0])
        if batched := getattr(self.dataset, "__getitems__", None):
            return batched(samples)
        return [self.dataset[sample] for sample in samples]


def _start_worker(users: Callable[[int], None] | None, worker: int) -> None:
    """The user's code finds its own data set in `get_worker_info()`."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users is not None:
        users(worker)
