"""A DataLoader's own code and arguments count, or it is refused."""

import itertools
import queue
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    RandomSampler,
    TensorDataset,
    get_worker_info,
)

from monarch._training.data.loaders import loader_of
from monarch._training.data.sampling import Prefetcher, Sampling

ROWS = TensorDataset(torch.arange(40.0))


def batches(loader, count, seed=0, first=0, size=4):
    """As a rank would take them."""
    loader = loader_of(loader)
    prefetcher = Prefetcher(loader, Sampling.of_loader(loader, seed))
    spans = [(number * size, size) for number in range(first, first + count)]
    return [prefetcher.take(span, iter(spans[at:])) for at, span in enumerate(spans)]


def subclass(iterate, **options):
    """`iterate(loader, batches)` is its `__iter__`."""

    class Own(DataLoader):
        epoch = 0

        def __iter__(self):
            return iterate(self, (rows for (rows,) in super().__iter__()))

    return Own(TensorDataset(ROWS.tensors[0].clone()), 4, **options)


def scales(loader, source):
    for rows in source:
        yield rows.div_(len(loader.dataset)).view(loader.batch_size, 1)


def looks_ahead(loader, source):
    ready = next(source)
    for rows in source:
        yield -ready
        ready = rows
    yield -ready


def uses_a_thread(loader, source):
    ready = queue.SimpleQueue()
    threading.Thread(target=lambda: [*map(ready.put, source), ready.put(None)]).start()
    while (rows := ready.get()) is not None:
        yield rows + 1


@pytest.mark.parametrize("iterate", [scales, looks_ahead, uses_a_thread])
def test_a_subclass_prepares_each_batch(iterate):
    assert_close(batches(subclass(iterate), 20), [*subclass(iterate), *subclass(iterate)])


def test_a_subclass_prepares_what_workers_have_loaded():
    loader = subclass(scales, num_workers=1, multiprocessing_context="fork", in_order=False)
    assert_close(batches(loader, 10), list(subclass(scales)))


@pytest.mark.parametrize("generator", [None, torch.Generator()], ids=["global", "its own"])
def test_a_subclass_draws_numbers_that_depend_only_on_the_seed_and_the_position(generator):
    def draws(loader, source):
        return (torch.rand((), generator=loader.generator).item() for _ in source)

    loader = subclass(draws, generator=generator)
    drawn = batches(loader, 12)
    assert len({*drawn, *batches(loader, 12, seed=1)}) == 24
    assert batches(loader, 5, first=7) == drawn[7:]


def shuffles(loader, source):
    loader.dataset.tensors[0].copy_(torch.randperm(40))
    return source


def counts_epochs(loader, source):
    loader.epoch += 1
    return (rows * (loader.epoch > 50) for rows in source)


@pytest.mark.parametrize(
    "iterate",
    [
        lambda _, source: (rows for rows in source if rows[0] > 0),
        lambda _, source: itertools.islice(source, 8),
        lambda _, source: (torch.cat([rows, *itertools.islice(source, 1)]) for rows in source),
        lambda _, source: (half for rows in source for half in rows.chunk(2)),
        lambda _, source: reversed(list(source)),
        lambda _, source: (rows * number for number, rows in enumerate(source)),
        lambda _, source: itertools.cycle(source),
        lambda loader, _: iter(loader.dataset[:4]),
        counts_epochs,
        shuffles,
    ],
    ids=[
        "drops",
        "stops",
        "merges",
        "splits",
        "reorders",
        "numbers",
        "repeats",
        "bypasses",
        "counts",
        "shuffles",
    ],
)
def test_a_subclass_that_does_more_than_prepare_each_batch_is_refused_at_once(iterate):
    with pytest.raises(ValueError, match="the __iter__ of Own"):
        batches(subclass(iterate), 1, first=1)


def test_a_subclass_that_swaps_its_collate_fn_is_refused():
    class Swapping(DataLoader):
        def __iter__(self):
            self.collate_fn = list
            return super().__iter__()

    with pytest.raises(ValueError, match="replaces its collate_fn"):
        batches(Swapping(ROWS), 1)


def test_a_loader_that_cannot_be_followed_is_refused():
    from accelerate.data_loader import DataLoaderShard

    class Shorter(DataLoader):
        def __len__(self):
            return 2

    for loader, words in [
        (DataLoaderShard(ROWS, batch_size=4), "wraps a DataLoader"),
        (iter(DataLoader(ROWS)), "needs a data set with __len__"),
        (DataLoader(ROWS, sampler=DistributedSampler(ROWS, 2, 0)), "leaves out most samples"),
        (DataLoader(ROWS, batch_size=None), "Give it a batch_size"),
        (DataLoader(ROWS, 41, drop_last=True), "40 samples give no batch of 41"),
        (Shorter(ROWS, 4), "has 2 batches where its samples make 10"),
    ]:
        with pytest.raises(ValueError, match=words):
            batches(loader, 1)


@pytest.mark.parametrize("of_sampler", [False, True])
def test_a_generator_fixes_the_order(of_sampler):
    def order(own_seed, seed):
        generator = torch.Generator().manual_seed(own_seed)
        loader = DataLoader(range(40), 4, shuffle=True, generator=generator)
        if of_sampler:
            loader = DataLoader(range(40), 4, sampler=RandomSampler(ROWS, generator=generator))
        return torch.cat(batches(loader, 10, seed)).tolist()

    assert order(1, 0) == order(1, 5) != order(2, 0)
    assert sorted(order(1, 0)) == list(range(40))


def test_drop_last_leaves_out_the_end_of_each_epoch():
    loader = DataLoader(range(10), 4, drop_last=True)
    assert_close(batches(loader, 6), [*loader, *loader, *loader])
    epochs = torch.cat(batches(DataLoader(range(10), 4, True, drop_last=True), 20)).view(10, 8)
    assert [len(epoch.unique()) for epoch in epochs] == [8] * 10
    assert len(epochs.unique()) == 10


class Opened(Dataset):
    seed = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.seed


def open_in_worker(worker):
    get_worker_info().dataset.seed = get_worker_info().seed


def test_a_worker_sets_up_the_data_set_itself_with_a_seed_of_its_own():
    loader = DataLoader(
        Opened(), 4, num_workers=1, worker_init_fn=open_in_worker, multiprocessing_context="fork"
    )
    seeds = [batches(loader, 1, first=first)[0][0].item() for first in (0, 1, 0)]
    assert seeds[0] == seeds[2] != seeds[1]
