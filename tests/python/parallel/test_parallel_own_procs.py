"""Given hosts, a trainer owns its procs, and goes back to its checkpoint when all are lost."""

import os
import sys

import cloudpickle
import pytest
import torch
from fitting import alone_after, loader, loss_of, start, steps_in
from models import assert_same_weights
from torch.testing import assert_close

from monarch import ft, testing
from monarch._runtime.telemetry import status
from monarch.actor import this_host
from monarch.parallel import Strategy

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def kill_all(trainer, replicas=1):
    for procs in [trainer.procs(replica)[0] for replica in range(replicas)]:
        testing.kill(procs)


def test_a_fit_goes_on_exactly_through_the_loss_of_its_only_copy(tmp_path, capsys):
    def lower_rate(alone, step):
        if step == 6:
            for group in alone._optimizers[0].param_groups:
                group["lr"] = 0.005

    alone, losses = alone_after(12, lower_rate)
    options = {"per_host": {"ranks": 2}, "checkpoint_dir": tmp_path, "checkpoint_every": 5}
    with start(this_host(), 2, replicas=1, strategy=Strategy(shard=2), **options) as trainer:

        def callback(record):
            if record.step == 6:
                trainer.set_lr(0.005).get()
            if record.step in (2, 8):  # before the first checkpoint, and after it
                testing.kill(trainer.procs(0)[0].slice(ranks=1))

        records = trainer.fit(12, callbacks=[callback], callback_every=2).get()
        assert_close([each.loss for each in records], losses, rtol=2e-5, atol=1e-6)
        kill_all(trainer)
        assert_same_weights(trainer, alone)
    assert steps_in(tmp_path) == [5, 10, 12]
    assert "replica 0 failed at step 8" in capsys.readouterr().err


def test_steps_that_cannot_be_repeated_are_an_error_and_a_fit_saves_them_at_once(tmp_path):
    batches = [*loader()]
    with start(
        this_host(), 1, replicas=1, checkpoint_dir=tmp_path, checkpoint_every=100
    ) as trainer:
        trainer.step(*batches[0]).get()
        kill_all(trainer)
        with pytest.raises(ft.TrainingError, match=r"lost at step 1, .* gone back to step 0"):
            trainer.step(*batches[1]).get()
        assert_same_weights(trainer, alone_after(0)[0])
        trainer.load_state_dict(alone_after(0)[0].model.state_dict())
        trainer.fit(3).get()
    assert steps_in(tmp_path) == [1, 3]


def test_without_a_checkpoint_dir_the_loss_is_an_error_that_counts_optimizer_steps():
    batch = next(iter(loader()))
    with start(this_host(), 1, replicas=2) as trainer:
        for _ in range(2):
            trainer.step().get(), trainer.evaluate(*batch).get(), trainer.set_lr(0.1).get()
        kill_all(trainer, replicas=2)
        with pytest.raises(ft.TrainingError, match="lost at step 2, and there is no checkpoint_d"):
            trainer.step().get()


def test_replicas_fit_through_a_kill_and_heal_meanwhile(tmp_path, wait_until):
    def shown():
        return [each for each in status.reporters["training"]() if not each["done"]]

    with start(this_host(), 1, replicas=2, checkpoint_dir=tmp_path, checkpoint_every=20) as trainer:
        future = trainer.fit(10**6, evaluate=loader(), evaluate_every=7, progress=False)
        wait_until(lambda: shown() and shown()[0]["step"] > 3)
        testing.kill(trainer.procs(0)[0])
        wait_until(lambda: shown()[0]["failures"] and shown()[0]["replicas"] == 1)
        wait_until(lambda: shown()[0]["replicas"] == 2)
        testing.kill(trainer.procs(1)[0])
        trainer.stop()
        records = future.get()
        alone, losses = alone_after(len(records))
        assert_close([each.loss for each in records], losses, rtol=1e-3, atol=0)
        assert_same_weights(trainer, alone, tolerance=1e-3)
    assert steps_in(tmp_path)[-1] == len(records)


def test_a_crash_that_comes_again_at_its_step_ends_the_fit(tmp_path):
    def crashing(logits, y):
        if torch.equal(y, [*loader()][2][1]):
            os._exit(1)
        return loss_of(logits, y)

    trainer = start(
        this_host(), 1, replicas=1, loss=crashing, checkpoint_dir=tmp_path, max_restarts=1
    )
    with trainer, pytest.raises(ft.TrainingError, match="lost 2 times"):
        trainer.fit(5).get()


def test_a_loss_that_needs_the_whole_batch_gets_a_plan_that_splits_none():
    def contrastive(logits, y):
        return logits.mean(1).matmul(logits.mean(1).T).logsumexp(1).mean()

    options = {"per_host": {"ranks": 2}, "loss": contrastive}
    with start(this_host(), 2, **options) as trainer:
        strategy = trainer.plan.strategy
        assert (strategy.data, strategy.shard, strategy.micro_batches) == (1, 1, 1)
