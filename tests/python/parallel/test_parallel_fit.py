"""`fit` trains as one process does, without the controller, and saves by itself."""

import json
import os
import signal
import sys
import threading
import time

import cloudpickle
import pytest
import torch
from fitting import BATCH, TOKENS, alone_after, loader, loss_and_accuracy, loss_of, start, steps_in
from models import PRELOAD, assert_same_weights
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from monarch import ft
from monarch._runtime.telemetry import status
from monarch.actor import Actor, ActorError, endpoint
from monarch.parallel import Strategy

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def two_procs(spawn_for_module):
    return spawn_for_module({"ranks": 2}, preload=PRELOAD)


def assert_same_losses(records, losses, first_step=1):
    assert [each.step for each in records] == [*range(first_step, len(losses) + 1)]
    assert_close([each.loss for each in records], losses[first_step - 1 :], rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("strategy", [Strategy(shard=2), Strategy(pipeline=2)], ids=str)
def test_fit_gives_the_losses_metrics_and_evaluations_of_one_process(two_procs, strategy, capsys):
    held_out = TOKENS[:11].flip(1)
    expected = {}

    @torch.no_grad()
    def evaluate(alone, step):
        expected[step] = loss_and_accuracy(alone.model(held_out[:, :-1]), held_out[:, 1:])

    alone, losses = alone_after(10, evaluate)
    with start(two_procs, 2, strategy=strategy, loss=loss_and_accuracy) as trainer:
        trainer.step()
        future = trainer.fit(10, evaluate=loader(held_out, 4), evaluate_every=4)
        assert_same_weights(trainer, alone)  # which waits for the fit
        records = future.get()
        assert trainer.fit(7).get() == []
        assert_close(trainer.evaluate(loader(held_out, 5)).get(), expected[10][0].item())
        [shown] = [each for each in status.reporters["training"]() if not each["done"]]
    assert_same_losses(records, losses, first_step=2)
    assert {(each.samples, each.tokens) for each in records} == {(BATCH, BATCH * 7)}
    x, y = [*loader()][1]
    assert_close(records[0].gradient_norm, alone_after(2)[0].norm, rtol=1e-4, atol=0)
    accuracy = loss_and_accuracy(alone_after(1)[0].model(x), y)[1]["accuracy"].item()
    assert_close(records[0].metrics, {"accuracy": accuracy}, rtol=1e-6, atol=0)
    evaluated = {each.step: each for each in records if each.eval_loss is not None}
    assert [*evaluated] == [4, 8, 10]
    for step, record in evaluated.items():
        loss, metrics = expected[step]
        assert_close(record.eval_loss, loss.item(), rtol=2e-5, atol=0)
        assert_close(record.eval_metrics["accuracy"], metrics["accuracy"].item(), rtol=1e-6, atol=0)
    assert (shown["step"], len(shown["losses"])) == (10, 10)
    output = capsys.readouterr().err
    assert f"step 10/10, loss {losses[-1]:.4g}" in output and "tokens/s, 0:00:00 left" in output


def test_a_callback_sees_its_step_may_call_the_trainer_and_can_stop_the_fit(two_procs):
    def halve_rate(alone, step):
        if step == 3:
            for group in alone._optimizers[0].param_groups:
                group["lr"] = 0.005

    alone, losses = alone_after(6, halve_rate)
    seen = []
    with start(two_procs, 2) as trainer:

        def callback(record):
            seen.append((record.step, trainer.stats().get().steps))
            if record.step == 3:
                trainer.set_lr(0.005)
                with pytest.raises(ValueError, match="a callback cannot call close"):
                    trainer.close()
            else:
                trainer.stop()

        assert_same_losses(trainer.fit(99, callbacks=[callback], callback_every=3).get(), losses)
        assert_same_weights(trainer, alone)
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            trainer.fit(99, callbacks=[lambda record: 1 / 0]).get()
        assert trainer.stats().get().steps == 7
    assert seen == [(3, 3), (6, 6)]


def test_another_thread_can_stop_a_fit_also_before_it_has_begun(two_procs, wait_until):
    with start(two_procs, 2) as trainer:
        running, waiting = trainer.fit(10**9, progress=False), trainer.fit(10**9)
        wait_until(lambda: any(not each["done"] for each in status.reporters["training"]()))
        trainer.stop()
        assert (len(running.get()), waiting.get()) == (trainer.stats().get().steps, [])


def test_an_actor_can_fit_a_trainer_that_it_was_sent(two_procs, spawn_procs):
    class Coach(Actor):
        @endpoint
        def coach(self, trainer):
            return trainer.fit(9, callbacks=[lambda record: trainer.stop()], callback_every=2).get()

    with start(two_procs, 2) as trainer:
        records = spawn_procs(preload=PRELOAD).spawn("coach", Coach).coach.call_one(trainer).get()
    assert_same_losses(records, alone_after(2)[1])


def test_the_same_script_goes_on_exactly_on_other_procs(two_procs, four_procs, tmp_path):
    alone, losses = alone_after(11)
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 2, "keep": 2}
    with start(two_procs, 2, strategy=Strategy(shard=2), **options) as trainer:
        trainer.fit(7).get()
        assert steps_in(tmp_path) == [6, 7]
        with pytest.raises(ValueError, match=r"a run of monarch\.parallel may need"):
            trainer.save(tmp_path / "step-00000007").get()
    (tmp_path / "step-00000007/__0_0.distcp").write_bytes(b"torn")
    with start(four_procs, 4, strategy=Strategy(tensor=2, pipeline=2), **options) as trainer:
        for undo in trainer.load(tmp_path / "step-00000006"), trainer.load_state_dict({}):
            with pytest.raises(ValueError, match=r"would undo the run in .* at step 6"):
                undo.get()
        assert_same_losses(trainer.fit(10).get(), losses[:10], first_step=7)
        trainer.step()
        assert_same_weights(trainer, alone)
    assert steps_in(tmp_path) == [10, 11]


class Failing(TensorDataset):
    def __getitem__(self, index):
        if index == 3 * BATCH and os.path.exists(self.marker):
            raise OSError("the share is gone")
        return super().__getitem__(index)


def test_an_error_saves_the_steps_before_it_and_loses_no_batch(two_procs, tmp_path):
    rows = Failing(TOKENS[:, :-1], TOKENS[:, 1:])
    rows.marker = tmp_path / "marker"
    rows.marker.touch()
    with start(two_procs, 2, data=DataLoader(rows, BATCH), checkpoint_dir=tmp_path) as trainer:
        with pytest.raises(ActorError, match="the share is gone"):
            trainer.fit(5).get()
        assert steps_in(tmp_path) == [3]
        rows.marker.unlink()
        assert_same_losses(trainer.fit(5).get(), alone_after(5)[1], first_step=4)


def test_a_run_that_diverges_stops_and_saves_no_nan(two_procs, tmp_path):
    options = {"checkpoint_dir": tmp_path, "checkpoint_every": 1, "keep": 1}
    trainer = start(two_procs, 2, **options)
    trainer.fit(2).get()
    weights = trainer.state_dict().get()
    trainer._apply(lambda engine: engine.optimizers.set_learning_rates([float("nan")]))
    with pytest.raises(ValueError, match="the loss is nan after step 3"):
        trainer.fit(9).get()
    with pytest.raises(ft.TrainingError, match=r"the last step, 3, could not be saved: .* NaN"):
        trainer.close()
    with start(two_procs, 2, **options) as trainer:
        assert_close(trainer.state_dict().get(), weights)


def test_a_checkpoint_has_its_own_step_although_training_goes_on(two_procs, tmp_path):
    with start(two_procs, 2, checkpoint_dir=tmp_path, checkpoint_every=3) as trainer:
        trainer.fit(8).get()
    assert json.loads((tmp_path / "step-00000003/monarch.json").read_text())["samples"] == 3 * BATCH
    with start(two_procs, 2) as trainer:
        trainer.load(tmp_path / "step-00000003")
        assert_same_weights(trainer, alone_after(3)[0])


@pytest.mark.slow
def test_tensorboard_reads_the_records(two_procs, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with start(two_procs, 2) as trainer:
        records = trainer.fit(3, evaluate=next(iter(loader())), tensorboard=tmp_path).get()
    events = EventAccumulator(str(tmp_path)).Reload()
    losses = [each.value for each in events.Scalars("train/loss")]
    assert losses == pytest.approx([each.loss for each in records])
    [evaluation] = events.Scalars("eval/loss")
    assert (evaluation.step, evaluation.value) == (3, pytest.approx(records[-1].eval_loss))


@pytest.mark.parametrize(
    ("cause", "start_options", "fit_options"),
    [
        ("fit needs the data=", {"data": None, "sample": next(iter(loader()))}, {}),
        ("evaluate_every needs evaluate=", {}, {"evaluate_every": 2}),
        ("callbacks must be a list", {}, {"callbacks": print}),
        ("plain DataLoader with a batch_size", {}, {"evaluate": loader(batch_size=None)}),
        ("checkpoint_every needs a checkpoint_dir", {"checkpoint_every": 2}, {}),
        (
            "metric 'rows' must be one number",
            {"loss": lambda logits, y: (loss_of(logits, y), {"rows": y})},
            {},
        ),
    ],
)
def test_a_mistake_is_named(two_procs, cause, start_options, fit_options):
    with pytest.raises(ValueError, match=cause), start(two_procs, 2, **start_options) as trainer:
        trainer.fit(1, **fit_options)


def test_a_metric_is_the_mean_over_its_own_terms(two_procs):
    def loss(logits, y):
        weights = torch.linspace(0.1, 9, logits.shape[-1])
        mean = torch.nn.functional.cross_entropy(logits.mT, y, weights)
        best, is_rare = logits.amax(-1), y < 3
        return mean, {
            "own": mean.detach(),
            "tokens": 100 * best.mean(),
            "rows": best.amax(1).mean().item(),
            "rare": best[is_rare].mean(),
            "divided": (best * is_rare).sum().float() / is_rare.sum(),
        }

    x, y = next(iter(loader()))
    expected = {k: float(v) for k, v in loss(alone_after(0)[0].model(x).detach(), y)[1].items()}
    strategy = Strategy(data=2, micro_batches=BATCH // 2)
    with start(two_procs, 2, strategy=strategy, loss=loss) as trainer:
        assert_close(trainer.fit(1).get()[0].metrics, expected, rtol=1e-5, atol=0)


def test_one_checkpoint_is_not_taken_for_an_empty_checkpoint_dir(two_procs, tmp_path):
    with start(two_procs, 2, checkpoint_dir=tmp_path) as trainer:
        trainer.fit(1).get()
    with pytest.raises(ValueError, match="step-00000001 is one checkpoint"):
        start(two_procs, 2, checkpoint_dir=tmp_path / "step-00000001")


@pytest.mark.slow
@pytest.mark.parametrize("is_in_fit", [True, False])
def test_after_ctrl_c_in_a_with_block_another_trainer_goes_on(two_procs, tmp_path, is_in_fit):
    def interrupt(record):
        if record.step == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt), start(two_procs, 2, checkpoint_dir=tmp_path) as first:
        first.fit(10**9 if is_in_fit else 3, callbacks=[interrupt] * is_in_fit).get()
        raise KeyboardInterrupt
    with start(two_procs, 2, checkpoint_dir=tmp_path) as second:
        assert second.stats().get().steps >= 3


SCRIPT = """
    import os, sys, time
    sys.path.insert(0, {support!r})
    from fitting import loss_of, start
    from monarch.actor import this_host

    def loss(logits, y):
        with open({folder!r} + "/passes", "a") as file:
            file.write(".")
        return loss_of(logits, y)

    on = this_host() if {on_hosts} else this_host().spawn_procs(preload=["monarch.parallel"])
    trainer = start(on, 1, loss=loss, checkpoint_dir={folder!r})
    trainer.fit(10**9).get()
    print("finished")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("on_hosts", "number", "statuses"),
    [(False, signal.SIGINT, {-2, 130}), (True, signal.SIGTERM, {143})],
    ids=["ctrl-c", "pre-emption"],
)
def test_the_ranks_need_no_controller_and_a_signal_saves(
    start_job, wait_until, two_procs, tmp_path, on_hosts, number, statuses
):
    support = os.path.dirname(sys.modules["fitting"].__file__)
    job = start_job(SCRIPT.format(support=support, folder=str(tmp_path), on_hosts=on_hosts))
    wait_until(lambda: "step 1/" in job.stderr)

    def go_on_while_suspended():
        """Ranks that were just pausing for a snapshot do wait, so it may take another try."""
        job.process.send_signal(signal.SIGSTOP)
        passes = (tmp_path / "passes").stat().st_size
        time.sleep(2)
        has_gone_on = (tmp_path / "passes").stat().st_size > passes + 10
        job.process.send_signal(signal.SIGCONT)
        time.sleep(0.1)
        return has_gone_on

    wait_until(go_on_while_suspended)
    job.process.send_signal(number)
    assert job.wait() in statuses and "finished" not in job.stdout, job.stderr
    with start(two_procs, 2, checkpoint_dir=tmp_path) as trainer:
        steps = trainer.stats().get().steps
        assert steps >= 10
        assert_same_weights(trainer, alone_after(steps)[0], tolerance=1e-3)
