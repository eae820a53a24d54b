"""A trainer with one sharded copy survives the death of any proc or host, with no disk."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import cloudpickle
import pytest
import torch
from experts import MIXTURES
from fitting import TOKENS, alone_after, loader, loss_of, start
from hosts import TESTS_PATH, descendants
from models import CASES, GPT, PRELOAD, assert_same_steps, assert_same_weights, even
from stateful import Warming, case_of
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from monarch import ft, testing
from monarch.actor import this_host
from monarch.parallel import Strategy, parallelize

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])

TWO = {"per_host": {"ranks": 2}}


def kill_rank(trainer, rank=1):
    testing.kill(trainer.procs()[0].slice(ranks=rank))


def store_pids():
    """Finds the procs below this one that own memory for snapshots, and so have no torch."""

    def is_store(pid):
        maps = Path(f"/proc/{pid}/maps").read_text()
        return "memfd:" in maps and "_native" in maps and "libtorch" not in maps

    return [*filter(is_store, descendants(os.getpid()))]


class Shuffled(IterableDataset):
    def __iter__(self):
        for row in TOKENS[torch.randperm(len(TOKENS))]:
            yield row[:-1], row[1:]


@pytest.mark.parametrize(
    "strategy", [Strategy(shard=2), Strategy(data=2), Strategy(pipeline=2)], ids=str
)
def test_a_fit_through_kills_ends_bit_for_bit_as_one_without(strategy, tmp_path, capsys):
    class Dying(torch.optim.AdamW):
        """It dies between two weights of one update, if there is a file that says so."""

        def step(self):
            self.param_groups[0]["params"][0].data.mul_(0.99)
            if order := next(tmp_path.glob("die"), None):
                order.unlink(missing_ok=True)
                os._exit(1)
            super().step()

    def fit(callback):
        options = {"data": DataLoader(Shuffled(), 6), "optimizer": Dying, "strategy": strategy}
        with start(this_host(), 2, build=lambda: GPT(dropout=0.1), **TWO, **options) as trainer:
            records = trainer.fit(20, callbacks=[lambda record: callback(trainer, record.step)])
            return [each.loss for each in records.get()], trainer.state_dict().get()

    def strike(trainer, step):
        if step == 5:
            kill_rank(trainer)
        if step == 12:
            (tmp_path / "die").touch()

    assert_close(fit(strike), fit(lambda trainer, step: None), rtol=0, atol=0)
    assert capsys.readouterr().err.count("going on from the snapshot") == 2


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("qwen3_moe", Strategy(expert=2)),
        ("listed", Strategy(expert=2)),
        ("qwen3_moe", Strategy(context=2)),
    ],
    ids=str,
)
def test_experts_and_whole_updates_come_back_bit_for_bit(name, strategy, capsys):
    case = MIXTURES[name]
    batches = case.batches(4)
    options = case.options | {"optimizer": lambda params: torch.optim.Adafactor(params), **TWO}

    def train(killed_after):
        with parallelize(
            case.build,
            this_host(),
            sample=batches[0],
            cluster=even(2),
            strategy=strategy,
            **options,
        ) as trainer:
            for number, batch in enumerate(batches):
                trainer.step(*batch).get()
                if number == killed_after:
                    trainer.switch(strategy).get()  # after which there is a new snapshot
                    kill_rank(trainer)
            return trainer.state_dict().get()

    assert_close(train(1), train(None), rtol=0, atol=0)
    assert "going on from the snapshot of step 2" in capsys.readouterr().err


def test_a_fit_that_is_stopped_in_a_recovery_ends_at_its_last_record(tmp_path, wait_until):
    def dying(logits, y):
        if torch.equal(y, [*loader()][6][1]) and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            time.sleep(60)
        return loss_of(logits, y)

    with start(this_host(), 1, loss=dying) as trainer:
        fit = trainer.fit(100)
        wait_until((tmp_path / "died").exists)
        trainer.stop()
        testing.kill(trainer.procs()[0])
        assert len(fit.get()) == trainer.stats().get().steps >= 6


def test_the_scripts_own_batches_and_edits_are_repeated_with_all_kinds_of_state():
    case = case_of(Warming)
    alone, batches = case.alone(), case.batches(5)
    options = {"sample": batches[0], "cluster": even(2), **TWO, **case.options}
    with parallelize(case.build, this_host(), strategy=Strategy(shard=2), **options) as trainer:
        kill_rank(trainer, 0)
        assert_same_steps(trainer, alone, batches[:3])
        for x, _ in batches[:3]:
            x.zero_()
        trainer.set_lr(0.01).get()
        alone._optimizers[0].param_groups[0]["lr"] = 0.01
        kill_rank(trainer)
        assert_same_steps(trainer, alone, batches[3:4])
        trainer.switch(Strategy(pipeline=2)).get()
        kill_rank(trainer)
        assert_same_steps(trainer, alone, batches[4:])
        assert_same_weights(trainer, alone)
        assert trainer.plan.strategy.pipeline == 2
        assert "Snapshots take" in str(trainer.plan)


def test_a_load_survives_although_its_checkpoint_has_been_replaced(tmp_path):
    with start(this_host(), 1) as trainer:
        trainer.fit(2).get()
        trainer.save(tmp_path / "early").get()
        trainer.fit(4).get()
        trainer.load(tmp_path / "early").get()
        trainer.step().get()
        trainer.save(tmp_path / "early").get()
        testing.kill(trainer.procs()[0])
        trainer.fit(5).get()
        assert_same_weights(trainer, alone_after(5)[0])


def test_a_frozen_rank_or_store_is_replaced_and_a_dead_store_is_filled_again(wait_until, capfd):
    others = store_pids()

    def signal_store(number):
        (pid,) = {*store_pids()} - {*others}
        os.kill(pid, number)
        return pid

    with start(this_host(), 2, strategy=Strategy(shard=2), progress_timeout=3, **TWO) as trainer:
        trainer.fit(2).get()
        testing.freeze(trainer.procs()[0].slice(ranks=0))
        trainer.fit(4).get()
        for number in signal.SIGKILL, signal.SIGSTOP:
            pid = signal_store(number)
            wait_until(
                lambda: trainer.step().get() and "snapshots on host 0" in capfd.readouterr().err
            )
            kill_rank(trainer)
            trainer.step().get()
            assert pid not in store_pids()
        assert_same_weights(trainer, alone_after(trainer.stats().get().steps)[0], 1e-3)
    assert store_pids() == others


def test_a_state_that_cannot_be_copied_is_said_and_its_loss_is_an_error(capsys):
    class Locking(nn.Linear):
        def forward(self, x):
            self.lock = threading.Lock()
            return super().forward(x)

    batch = torch.ones(2, 4), torch.ones(2, 4)
    options = {"loss": nn.functional.mse_loss, "optimizer": torch.optim.SGD, "cluster": even(1)}
    with parallelize(lambda: Locking(4, 4), this_host(), sample=batch, **options) as trainer:
        with pytest.raises(Exception, match="size"):  # after which a snapshot is needed at once
            trainer.step(torch.ones(2, 4), torch.ones(2, 3)).get()
        trainer.step(*batch).get()
        with pytest.raises(Exception, match="size"):
            trainer.step(torch.ones(2, 4), torch.ones(2, 3)).get()
        testing.kill(trainer.procs()[0])
        with pytest.raises(ft.TrainingError, match=r"(?s)no checkpoint_dir.*lock to something"):
            trainer.step(*batch).get()
    assert "no snapshot is taken" in capsys.readouterr().err


def test_without_room_for_snapshots_the_plan_says_so_and_the_checkpoint_serves(tmp_path):
    def build():
        model = GPT()
        model.ballast = nn.Parameter(torch.zeros(1 << 20), requires_grad=False)
        return model

    options = {"cluster": even(1, 8e6), "checkpoint_dir": tmp_path, "checkpoint_every": 2}
    with start(this_host(), 1, build=build, **options) as trainer:
        assert "There are no snapshots" in str(trainer.plan)
        trainer.fit(3).get()
        trainer.step().get()
        testing.kill(trainer.procs()[0])
        trainer.fit(6).get()
        assert_same_weights(trainer, alone_after(6, build=build)[0])
        trainer.step(*next(iter(loader()))).get()
        testing.kill(trainer.procs()[0])
        with pytest.raises(ft.TrainingError, match=r"lost at step 7, .* gone back to step 6"):
            trainer.step().get()
        trainer.step().get()
        assert_same_weights(trainer, alone_after(7, build=build)[0])


def test_it_shrinks_when_a_host_is_lost_and_grows_back_when_that_is_replaced(cluster, wait_until):
    environment = {"env": {"PYTHONPATH": TESTS_PATH}}
    workers, may_return = cluster.workers(3, **environment), threading.Event()

    def replace(index):
        may_return.wait()
        return cluster.worker(**environment).address

    hosts = cluster.attach(workers, liveness_s=3, replace=replace)
    case = CASES["llama"]
    alone, batches = case.alone(), case.batches(4)
    options = {"sample": batches[0], "cluster": even(3), "preload": PRELOAD, **case.options}
    try:
        with parallelize(case.build, hosts, strategy=Strategy(shard=3), **options) as trainer:
            assert_same_steps(trainer, alone, batches[:2])
            workers[0].kill()
            assert_same_steps(trainer, alone, batches[2:3])
            assert len(trainer.procs()) == 2
            trainer.switch(Strategy(tensor=2)).get()
            may_return.set()
            wait_until(lambda: trainer.evaluate(*batches[0]).get() and len(trainer.procs()) == 3)
            assert_same_steps(trainer, alone, batches[3:])
            assert_same_weights(trainer, alone)
            for worker in workers[1:]:
                worker.kill()
            with pytest.raises(ft.TrainingError, match="lost with all its copies"):
                trainer.step(*batches[0]).get()
    finally:
        may_return.set()


def test_a_crash_that_comes_again_at_its_step_ends_the_fit():
    def crashing(logits, y):
        if torch.equal(y, [*loader()][2][1]):
            os._exit(1)
        return loss_of(logits, y)

    trainer = start(this_host(), 1, loss=crashing, max_restarts=1)
    with trainer, pytest.raises(ft.TrainingError, match="lost 2 times"):
        trainer.fit(5).get()
