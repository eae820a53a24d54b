"""This module runs the `__iter__` of a `DataLoader`'s subclass on batches that are loaded already.

A rank loads only some batches, and which ones changes with the replicas. So each batch goes through
`__iter__` alone, as an epoch of one batch. That is right for a subclass that makes one batch out of
each, whatever came before it. Any other is refused.
"""

import copy
import itertools
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader

from monarch._base.errors import UsageError
from monarch._torch.dataloader import forget_iterator, new_iterator, replace_new_iterator
from monarch._training.change_detection import shallow_signature
from monarch._training.rng import seed_all
from monarch._training.tensor_tree import fingerprint

#: Some samples' indices, and their collated batch.
Loaded = tuple[Sequence[int], Any]

# The check follows an epoch for so many batches, or for so long.
_CHECKED_BATCHES_MAX = 10_000
_CHECK_S_MAX = 1.0


class LoaderSubclass:
    """A `LoaderSubclass` applies what the user's loader does to batches, and checks that it may."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader

    def prepare(self, loaded: Loaded, seed: int) -> Any:
        """Returns what the subclass makes of that batch, with random numbers from `seed`."""
        source = _CollatedDataset([loaded], [seed], copies=False)
        epoch = self._epoch_of(source)
        numbers_before = _numbers_of(epoch)
        inputs_before = self._signature_of_inputs()
        batches = list(itertools.islice(epoch, 2))
        if not source.taken:
            raise self._refusal("does not take its batches from super().__iter__()")
        if len(batches) != 1:
            problem = "makes several batches out of one" if batches else "drops or merges batches"
            raise self._refusal(problem)
        for name, value in vars(epoch).items():
            if type(value) in (int, float) and numbers_before.get(name, value) != value:
                raise self._refusal(f"keeps count in `{name}`")
        if self._signature_of_inputs() != inputs_before:
            raise self._refusal("changes its data set or its collate_fn")
        return batches[0]

    def check(self, examples: Sequence[Loaded]) -> None:
        """Refuses unless an epoch that repeats `examples` gives what each of them gives alone."""
        expected = [
            fingerprint(self.prepare(copy.deepcopy(example), seed))
            for seed, example in enumerate(examples)
        ]
        count = max(min(len(self._loader), _CHECKED_BATCHES_MAX), len(examples))
        seeds = [number % len(examples) for number in range(count)]
        epoch = self._epoch_of(
            _CollatedDataset([examples[seed] for seed in seeds], seeds, copies=True)
        )
        deadline = time.monotonic() + _CHECK_S_MAX
        end = object()
        pairs = itertools.zip_longest(epoch, (expected[seed] for seed in seeds), fillvalue=end)
        for number, (batch, wanted) in enumerate(pairs):
            if batch is end or wanted is end or fingerprint(batch) != wanted:
                raise self._refusal(
                    "drops, merges or reorders batches, or gives one that depends on earlier ones"
                )
            if number >= len(examples) and time.monotonic() > deadline:
                break

    def _epoch_of(self, source: "_CollatedDataset") -> DataLoader[Any]:
        """Copies the loader as it is now, so that its base class gives the batches of `source`."""
        epoch = object.__new__(type(self._loader))
        base = object.__new__(type(self._loader))
        own = vars(self._loader) | {
            "batch_sampler": source.samples,
            "batch_size": len(source.samples[0]),
            "generator": None if self._loader.generator is None else source.generator,
            "persistent_workers": False,
        }
        vars(base).update(own, dataset=source, collate_fn=lambda batch: batch, generator=None)
        vars(base).update(num_workers=0, timeout=0, pin_memory=False)
        forget_iterator(base)
        epoch_proxy = weakref.proxy(epoch)  # a cycle would keep the batches alive

        def get_iterator() -> Any:
            if epoch_proxy.collate_fn is not own["collate_fn"]:
                raise self._refusal("replaces its collate_fn")
            return new_iterator(base)

        vars(epoch).update(own)
        forget_iterator(epoch)
        replace_new_iterator(epoch, get_iterator)
        source.reseed()
        return epoch

    def _signature_of_inputs(self) -> object:
        """Sums up what `__iter__` must not change, since the batches have been loaded already."""
        return shallow_signature(self._loader.dataset), shallow_signature(self._loader.collate_fn)

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(
            f"the __iter__ of {type(self._loader).__name__} {problem}, but each rank loads only "
            "its own samples, which are picked for each step. Let it yield one batch for each of "
            "super().__iter__(), from that batch alone, or move its work to the data set"
        )


class _CollatedDataset:
    """This stands for a data set, and gives batches that are collated already, one by one."""

    def __init__(self, batches: Sequence[Loaded], seeds: Sequence[int], copies: bool) -> None:
        self.samples = [samples for samples, _ in batches]
        self.generator = torch.Generator()
        self.taken = 0
        self._batches = batches
        self._seeds = seeds
        self._copies = copies

    def reseed(self) -> None:
        seed_all(self._seeds[self.taken])
        self.generator.manual_seed(self._seeds[self.taken])

    def __getitems__(self, samples: Sequence[int]) -> Any:
        if self.taken == len(self._batches):  # the subclass has begun another epoch
            self.taken = 0
        self.reseed()
        batch = self._batches[self.taken][1]
        self.taken += 1
        return copy.deepcopy(batch) if self._copies else batch


def _numbers_of(loader: DataLoader[Any]) -> dict[str, float]:
    """Returns the attributes of the loader and of its classes that are numbers."""
    holders = *reversed(type(loader).__mro__), loader
    found = (item for holder in holders for item in vars(holder).items())
    return {name: value for name, value in found if type(value) in (int, float)}
