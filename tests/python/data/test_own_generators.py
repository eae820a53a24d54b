"""A data set's and a collator's own generators draw for each span, whichever rank loads that."""

import os
import random

import numpy
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from monarch._training.data.sampling import Prefetcher, Sampling
from monarch.parallel._batch.loader_sample import sample_of

SPANS = [(0, 2), (2, 2), (4, 2)]


class Noisy(Dataset):
    def __init__(self, seed):
        self.transforms = [{"noise": numpy.random.default_rng(seed)}]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.transforms[0]["noise"].random()


class Masking:
    """It makes its generator in each process's first call, as Transformers' collators do."""

    generator = pid = None

    def __init__(self, seed):
        self.seed = seed

    def __call__(self, samples):
        if self.pid != os.getpid():
            worker = getattr(get_worker_info(), "id", 0)
            self.generator = torch.Generator().manual_seed(self.seed + worker)
            self.pid = os.getpid()
        return torch.rand(len(samples), generator=self.generator)


def with_closure(seed):
    chance = random.Random(seed)
    return DataLoader(range(8), 2, collate_fn=lambda rows: torch.tensor([chance.random()]))


def sampled_with_workers(seed):
    loader = DataLoader(range(8), 2, collate_fn=Masking(seed), num_workers=2)
    sample_of(loader)
    return loader


LOADERS = {
    "data set": lambda seed: DataLoader(Noisy(seed), 2),
    "workers": lambda seed: DataLoader(Noisy(seed), 2, num_workers=2),
    "collator": lambda seed: DataLoader(range(8), 2, collate_fn=Masking(seed)),
    "collator in workers": sampled_with_workers,
    "closure": with_closure,
}


def load(loader, spans):
    prefetcher = Prefetcher(loader, Sampling(0, 8, False))
    return [prefetcher.take(span, iter(spans[n:])).tolist() for n, span in enumerate(spans)]


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_span_gets_the_same_draws_anywhere_and_no_other_span_or_seed_does(make):
    in_turn = load(make(1), SPANS)
    assert in_turn == [load(make(1), [span])[0] for span in SPANS]
    assert len({*map(tuple, in_turn + load(make(2), SPANS))}) == 2 * len(SPANS)


def test_a_collator_is_refused_if_its_batches_follow_a_count_of_its_calls():
    def counting(weight):
        calls = [0]

        def collate(rows):
            calls[0] += 1
            return default_collate(rows) + weight * calls[0]

        return DataLoader(torch.ones(8, 3), 4, collate_fn=collate)

    assert sample_of(counting(weight=0)).rows == 4
    with pytest.raises(ValueError, match="counts its calls"):
        sample_of(counting(weight=1))
