"""A run has one seed: the one that `steps` is given, or its checkpoint's, or else torch's."""

import json
import shutil
import sys
import time
from pathlib import Path

import cloudpickle
import pytest
import replicas
import torch
from replicas import BATCH, once, run
from torch.utils.data import DataLoader, Dataset

from monarch import ft
from monarch._native import shuffled

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SIZE = 24


def drawing(total, seed_of=None, generator_of=None, at=None, how="", **options):
    """It records each sample with a random number."""

    def train(replica):
        state = replicas.with_optimizer(torch.nn.Sequential(torch.nn.Linear(6, 6)))
        if how:
            state = replicas.with_optimizer(replicas.split(state["model"], replica, how))
        if seed_of:
            torch.manual_seed(seed_of(replica))
        generator = generator_of and torch.Generator().manual_seed(generator_of(replica))
        loader = DataLoader(range(SIZE), 4, True, generator=generator)
        for step in replica.steps(total, 4, 1, data=loader, **state, **options):
            for part in step.parts:
                step.record(drawn=(part.data.item(), torch.rand(()).item()))
            if at:
                at("before commit", replica, step)
            step.commit()

    return train


def drawn(train, count=1, **options):
    return [record["drawn"] for record in run(train, count, **options).records]


def order(pairs):
    return [sample for sample, _ in pairs]


def test_torch_s_seed_counts_unless_steps_is_given_one():
    one, two = (drawn(drawing(6, lambda _, seed=seed: seed)) for seed in (1, 2))
    assert order(one) != order(two) and not {*one} & {*two}
    assert drawn(drawing(6, lambda _: 2, lambda _: 3, seed=1)) == one


def test_a_seed_in_the_script_counts_as_it_would_in_one_process():
    torch.manual_seed(1)
    first, second = drawn(drawing(3)), drawn(drawing(3))
    torch.manual_seed(1)
    assert drawn(drawing(3)) == first != second


def test_replica_0_s_seed_counts_although_it_is_the_last_to_start(tmp_path):
    def seed_of(replica):
        if replica.index == 1:
            (tmp_path / "started").touch()
            return 6
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        time.sleep(0.2)  # for the other to be ready. Too short a time cannot fail the test
        return 5

    assert order(drawn(drawing(3, seed_of), 2)) == shuffled(0, 12, SIZE, 5)


def test_an_unseeded_split_is_the_same_in_all_replicas_and_after_a_checkpoint(tmp_path):
    def train(replica):
        split, _ = torch.utils.data.random_split(range(100), [50, 50])
        drawing(2)(replica)
        return split.indices

    values = [value for _ in range(2) for value in run(train, 2, checkpoint_dir=tmp_path).values]
    assert values == [values[0]] * 4


@pytest.mark.slow
def test_replicas_ranks_and_replacements_that_seed_themselves_share_one_order(tmp_path):
    def own(replica):
        return 10 * replica.index + replica.rank

    at = once(tmp_path, "before commit", 0, 2)
    options = {"per_host": {"gpus": 2}, "checkpoint_dir": tmp_path / "run"}
    pairs = drawn(drawing(57, lambda _: torch.seed(), own, at, "fsdp"), 2, **options)
    pairs += drawn(drawing(60, lambda _: torch.seed(), own, at, "fsdp"), 2, **options)
    epochs = [sorted(order(pairs[first : first + SIZE])) for first in range(0, len(pairs), SIZE)]
    assert epochs == [list(range(SIZE))] * 10


@pytest.fixture(scope="module")
def half_an_epoch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeded")
    return folder, drawn(drawing(3, lambda _: 1, lambda _: 7), checkpoint_dir=folder)


@pytest.mark.slow
def test_a_script_without_a_seed_resumes_with_its_checkpoint_s(half_an_epoch, tmp_path):
    folder = shutil.copytree(half_an_epoch[0], tmp_path / "copy")
    rest = drawn(drawing(9, lambda _: 2), 2, checkpoint_dir=folder)
    assert half_an_epoch[1] + rest == drawn(drawing(9, lambda _: 1, lambda _: 7))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"generator_of": lambda _: 8}, "seed 7 in its DataLoader's generator, not 8"),
        ({"shuffle": False}, "shuffle=True, not False"),
    ],
    ids=["generator", "shuffle"],
)
def test_another_order_is_refused(half_an_epoch, options, words):
    with pytest.raises(ft.TrainingError, match=words) as caught:
        run(drawing(9, **options), 2, checkpoint_dir=half_an_epoch[0])
    assert caught.value.result.records == []


def test_a_checkpoint_of_format_1_keeps_its_order_through_later_ones(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "checkpoint-format-1"
    folder = shutil.copytree(stored, tmp_path / "copy")
    manifest = json.loads((file := folder / "step-00000007/monarch.json").read_text())
    manifest["sampling"] |= {"dataset_size": 100, "shuffle": True}
    file.write_text(json.dumps(manifest))

    def taken(total):
        generator = torch.Generator().manual_seed(5)
        loader = DataLoader(range(100), BATCH, True, generator=generator, drop_last=True)
        records = run(replicas.trainer(total, data=loader), 1, checkpoint_dir=folder).records
        return [sample for record in records for sample in record.values.get("samples", ())]

    assert taken(9) + taken(11) == shuffled(7 * BATCH, 4 * BATCH, 100, 0)


class ByEpoch(Dataset):
    epoch = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.epoch


def test_a_data_set_s_changes_reach_workers_that_are_not_persistent():
    def train(replica):
        state, seen = replicas.with_optimizer(replicas.build()), []
        loader = DataLoader(ByEpoch(), 4, num_workers=1, multiprocessing_context="fork")
        for step in replica.steps(9, 4, 2, data=loader, **state):
            loader.dataset.epoch = step.index // len(loader)
            seen += [part.data.unique().item() for part in step.parts]
            step.commit()
        return seen

    assert run(train, 1).values == [[0] * 6 + [1] * 6 + [2] * 6]
