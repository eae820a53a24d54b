"""`fit` and `monarch.ft` train on a stream or a sampler as one process does, through failures."""

import collections

import pytest
import replicas
import torch
from models import Alone, adamw, assert_same_weights, even
from streams import Buffered, Numbers, first_batches, regression
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, IterableDataset

from monarch import ft, testing
from monarch.actor import this_host
from monarch.parallel import Strategy, parallelize

pytestmark = pytest.mark.slow
OPTIONS = {"optimizer": adamw, "loss": mse_loss}
LOADERS = {
    "stream": lambda: DataLoader(Buffered(93), 10, collate_fn=regression),
    "workers": lambda: DataLoader(Buffered(93), 10, collate_fn=regression, num_workers=2),
    "sampler": lambda: DataLoader(
        range(50), batch_sampler=[[5, 1, 2], [7, 9], [*range(20, 31)]], collate_fn=regression
    ),
}


def start(on, ranks, loader, **options):
    return parallelize(replicas.build, on, data=loader, cluster=even(ranks), **OPTIONS | options)


def assert_as_alone(trainer, loader, steps):
    alone = Alone(replicas.build, **OPTIONS)
    for batch in first_batches(loader, steps):
        alone.step(*batch)
    assert_same_weights(trainer, alone, 1e-9)


@pytest.mark.parametrize("name", LOADERS)
def test_a_fit_goes_on_exactly_on_other_procs(four_procs, tmp_path, name):
    make, two = LOADERS[name], four_procs.slice(ranks=slice(0, 2))
    options = {"checkpoint_dir": tmp_path, "strategy": Strategy(shard=2, pipeline=2)}
    with start(four_procs, 4, make(), **options) as trainer:
        trainer.fit(13, progress=False).get()
    with start(two, 2, make(), checkpoint_dir=tmp_path, strategy=Strategy(data=2)) as trainer:
        trainer.fit(17, progress=False).get()
        trainer.switch(Strategy(data=4), four_procs).get()
        records = trainer.fit(25, progress=False).get()
        assert_as_alone(trainer, make(), 25)
    assert [each.samples for each in records] == [len(x) for x, _ in first_batches(make(), 25)[17:]]
    with pytest.raises(ValueError, match="cannot go on where the checkpoint left it"):
        start(two, 2, DataLoader(range(93), 10, collate_fn=regression), checkpoint_dir=tmp_path)


def test_each_sample_is_read_once_and_the_workers_are_on_different_ranks(four_procs, tmp_path):
    loader = DataLoader(Numbers(999, tmp_path / "log"), 8, collate_fn=regression, num_workers=2)
    with start(four_procs, 4, loader, strategy=Strategy(data=4)) as trainer:
        trainer.fit(20, progress=False).get()
        reads = [[*map(int, line.split())] for line in (tmp_path / "log").read_text().splitlines()]
        later = [(number, pid) for number, pid in reads if 64 <= number < 160]
        parents = {open(f"/proc/{pid}/stat").read().split()[3] for _, pid in later}  # noqa: SIM115
    assert collections.Counter(number for number, _ in later) == dict.fromkeys(range(64, 160), 1)
    assert len(parents) == 2


@pytest.mark.parametrize("count", [None, 2])
def test_a_fit_on_a_stream_survives_a_kill(tmp_path, count):
    def kill(record):
        if record.step == 12:
            testing.kill(trainer.procs(0)[0])

    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 5, "per_host": {"ranks": 2}}
    with start(this_host(), 2, LOADERS["workers"](), replicas=count, **options) as trainer:
        trainer.fit(30, callbacks=[kill], progress=False).get()
        while count and len(trainer.stats().get().replicas) < count:
            trainer.step().get()
        steps = trainer.stats().get().steps + 3
        trainer.fit(steps, progress=False).get()
        assert_as_alone(trainer, LOADERS["workers"](), steps)


class ByRank(IterableDataset):
    def __iter__(self):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        return iter(range(rank, 99, 2))


def test_a_stream_that_splits_itself_by_rank_is_refused():
    with pytest.raises(ValueError, match="Do not split it by rank"):
        data = DataLoader(ByRank(), 4, collate_fn=regression)
        start(this_host(), 2, data, per_host={"n": 2}, replicas=1)


def loop(make, total, at):
    def train(replica):
        state = replicas.with_optimizer(replicas.build())
        for step in replica.steps(total, 10, 3, data=make(), **state):
            for part in step.parts:
                (mse_loss(state["model"](part.data[0]), part.data[1]) * part.weight).backward()
                at("part", replica, step)
            if step.commit():
                replicas.update(**state)
            state["optimizer"].zero_grad()
        return state["model"].state_dict()

    return train


@pytest.mark.parametrize("name", LOADERS)
def test_replicas_follow_the_loader_through_a_kill_and_a_restart(tmp_path, name):
    make, folder = LOADERS[name], tmp_path / "run"
    kill = replicas.once(tmp_path, "part", 0, step=7)
    first = replicas.run(loop(make, 14, kill), 3, checkpoint_dir=folder)
    assert [failure.kind for failure in first.failures] == ["died"]
    result = replicas.run(loop(make, 25, kill), 2, checkpoint_dir=folder)
    batches = iter(first_batches(make(), 25))

    def loss(model, samples):
        x, y = next(batches)
        return mse_loss(model(x), y)

    replicas.assert_all_equal(result.values, replicas.alone(25, loss=loss))


def test_replicas_with_different_streams_are_refused():
    def train(replica):
        stream = Buffered(99)
        stream.epoch = replica.index
        return [*replica.steps(3, 10, data=stream, **replicas.with_optimizer(replicas.build()))]

    with pytest.raises(ft.TrainingError, match="the replicas train differently"):
        replicas.run(train, 2)
