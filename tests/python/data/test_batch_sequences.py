"""A stream or a sampler gives the batches that one process gets, from wherever it is resumed."""

import contextlib
import copy
import json
import random

import pytest
import torch
from streams import Buffered, NeverRewinds, Numbers, Resumable, first_batches
from torch.distributed import HashStore
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from monarch._groups.groups import Groups
from monarch._training.data.batch_sequence import require_same_data
from monarch._training.data.loaders import loader_of, sequence_of
from monarch._training.data.sampling import Sampling


@pytest.fixture(scope="module")
def group():
    with contextlib.closing(Groups(HashStore(), 0, needs_default=False)) as groups:
        yield groups.form("alone", [0])


def opened(loader, group, bookmark=None, seed=0):
    sequence = sequence_of(loader_of(loader))
    sequence.identify(group)
    sequence.restart(Sampling(seed, None, False), bookmark)
    return sequence


def read(sequence, numbers, group):
    batches = []
    for number in numbers:
        sequence.rows(number, group)
        batches += [batch for _, batch in sequence.load(lambda rows: [(0, rows)], group)]
    return batches


def assert_resumes(loader, group, stops, total):
    expected = first_batches(copy.deepcopy(loader), total)
    sequence, done = opened(loader, group), 0
    for stop in stops:
        assert read(sequence, range(done, stop), group) == expected[done:stop]
        sequence, done = opened(loader, group, sequence.bookmark(stop)), stop
    assert read(sequence, range(done, total), group) == expected[done:]
    assert read(sequence, [total - 1, 2], group) == [expected[-1], expected[2]]


@pytest.mark.parametrize("kind", [Numbers, Resumable, NeverRewinds, Buffered])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True},
        pytest.param({"num_workers": 3}, marks=pytest.mark.slow),
        pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_a_stream_goes_on_exactly(group, kind, options):
    assert_resumes(
        DataLoader(kind(481), 32, collate_fn=list, **options), group, [1, 12, 16, 40], 60
    )


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("buffer", [0, 50])
def test_a_hugging_face_stream_goes_on_exactly(group, tmp_path, workers, buffer):
    import datasets

    files = [tmp_path / f"{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text("".join(json.dumps({"n": 1000 * number + n}) + "\n" for n in range(150)))
    stream = datasets.IterableDataset.from_json([*map(str, files)])
    stream = stream.shuffle(seed=1, buffer_size=buffer) if buffer else stream
    assert_resumes(
        DataLoader(stream, 32, collate_fn=list, num_workers=workers), group, [11, 30], 50
    )


def test_an_exact_state_spares_reading_again(group, tmp_path):
    loader = DataLoader(Resumable(10**6, log := tmp_path / "log"), 16, collate_fn=list)
    sequence = opened(loader, group)
    read(sequence, [400], group)
    log.unlink()
    resumed = opened(loader, group, sequence.bookmark(401))
    assert read(resumed, [401], group) == [list(range(16 * 401, 16 * 402))]
    assert len(log.read_text().splitlines()) < 16 * 200


class Shuffled(IterableDataset):
    def __init__(self, generator=None):
        self.generator = generator

    def __iter__(self):
        return iter((self.generator or random).sample(range(40), 40))


def test_the_global_generators_give_each_epoch_and_each_seed_another_order(group):
    loader = DataLoader(Shuffled(), 40, collate_fn=list)
    first, second = read(opened(loader, group), [0, 1], group)
    assert first != second and sorted(first) == sorted(second) == list(range(40))
    assert read(opened(loader, group), [1], group) == [second]
    assert read(opened(loader, group, seed=1), [0], group) != [first]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_samplers_are_followed(group, workers):
    generator = torch.Generator().manual_seed(3)
    weighted = WeightedRandomSampler(range(1, 31), 25, generator=generator)
    options = {"collate_fn": list, "num_workers": workers}
    assert_resumes(DataLoader(range(30), 4, sampler=weighted, **options), group, [3, 9], 20)
    buckets = [[5, 1, 2], [7], [0, 29, 3, 4, 6]]
    assert_resumes(DataLoader(range(30), batch_sampler=buckets, **options), group, [2], 8)


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(400), 400))


class OneShot(IterableDataset):
    def __init__(self):
        self.numbers = (each for each in range(9))

    def __iter__(self):
        return self.numbers


def test_what_cannot_be_read_again_is_refused(group):
    for stream, words in [
        (Unseeded(), "another first batch each time"),
        (OneShot(), "cannot be copied"),
        (Numbers(0), "gives no batch"),
    ]:
        with pytest.raises(ValueError, match=words):
            opened(DataLoader(stream, 8), group)


def test_other_data_is_refused(group):
    stream = Numbers(500)
    sequence = opened(DataLoader(stream, 8, collate_fn=list), group)
    read(sequence, [20], group)
    bookmark = sequence.bookmark(21)
    with pytest.raises(ValueError, match="batch size was 8, and is now 4"):
        require_same_data(opened(DataLoader(stream, 4), group), bookmark, "")
    with pytest.raises(ValueError, match="source was a stream"):
        require_same_data(None, bookmark, "")
    with pytest.raises(ValueError, match="no longer gives the samples"):
        opened(DataLoader(Numbers(100), 8), group, bookmark).rows(21, group)
    stream.count = 600
    with pytest.raises(ValueError, match="has been changed"):
        sequence.rows(21, group)
