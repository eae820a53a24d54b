"""With `replicas`, a trainer survives its procs."""

import pytest
import torch
from models import CASES, assert_same_steps, assert_same_weights, even
from stateful import Warming, case_of, spoilt

from monarch import testing
from monarch.actor import ActorError, this_host
from monarch.parallel import Strategy, parallelize

pytestmark = pytest.mark.slow


def start(case, strategy, **changes):
    options = {"sample": case.batches(1)[0], "cluster": even(2), "per_host": {"ranks": 2}}
    return parallelize(
        case.build, this_host(), strategy=strategy, replicas=2, **options | case.options | changes
    )


@pytest.mark.parametrize(
    ("name", "strategy"), [("gpt", Strategy(pipeline=2)), ("dlrm", Strategy(shard=2))], ids=str
)
def test_each_replica_can_be_killed_in_turn_and_no_result_changes(name, strategy, wait_until):
    case = CASES[name]
    alone, batches = case.alone(), case.batches(6)
    with start(case, strategy) as trainer:
        assert_same_steps(trainer, alone, batches[:2])
        testing.kill(trainer.procs(replica=0)[0].slice(ranks=1))
        assert_same_steps(trainer, alone, batches[2:4])
        wait_until(
            lambda: trainer.evaluate(*batches[0]).get() and trainer.stats().get().replicas == [0, 1]
        )
        testing.kill(trainer.procs(replica=1)[0].slice(ranks=0))
        assert_same_steps(trainer, alone, batches[4:])
        assert_same_weights(trainer, alone)


def test_attributes_and_a_wrapping_optimizer_survive_a_bad_batch_and_healing(tmp_path, wait_until):
    case = case_of(Warming)
    alone, batches = case.alone(seed=3), case.batches(5)
    options = {"cluster": even(1), "per_host": {"ranks": 1}}
    with start(case, Strategy(), seed=3, **options) as trainer:
        trainer.save(tmp_path / "saved").get()
    with start(case, Strategy(), **options) as trainer:
        trainer.load(tmp_path / "saved").get()
        assert_same_steps(trainer, alone, batches[:1])
        with pytest.raises(ActorError, match="a bad target"):
            trainer.step(*spoilt(batches[0])).get()
        testing.kill(trainer.procs(replica=0)[0])
        assert_same_steps(trainer, alone, batches[1:3])
        wait_until(
            lambda: trainer.evaluate(*batches[0]).get() and trainer.stats().get().replicas == [0, 1]
        )
        testing.kill(trainer.procs(replica=1)[0])
        assert_same_steps(trainer, alone, batches[3:])
        assert_same_weights(trainer, alone)


def test_a_bad_batch_costs_no_replica_and_a_checkpoint_reaches_all(tmp_path):
    case = CASES["irregular"]
    alone, batches = case.alone(), case.batches(3)
    with start(case, Strategy(tensor=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        trainer.save(tmp_path / "saved")
        trainer.step(*batches[1])
        assert trainer.load(tmp_path / "saved").get() == 1
        x, y = batches[0]
        with pytest.raises(ActorError, match="channels"):
            trainer.step(x | {"signal": x["signal"][:, :2]}, y).get()
        with pytest.raises(ValueError, match="not finite"):
            trainer.step(x, y.index_fill(0, torch.tensor(0), torch.nan)).get()
        assert trainer.switch(Strategy(shard=2)).get().strategy.shard == 2
        assert_same_steps(trainer, alone, batches[1:])
        assert_same_weights(trainer, alone)
        assert trainer.stats().get().replicas == [0, 1]


def test_a_replica_that_freezes_between_calls_is_replaced_while_the_trainer_is_idle(wait_until):
    case = CASES["gpt"]
    alone, batches = case.alone(), case.batches(3)
    with start(case, Strategy(shard=2), progress_timeout=3) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        testing.freeze(trainer.procs(replica=1)[0])
        assert_same_steps(trainer, alone, batches[1:2])
        wait_until(lambda: trainer.stats().get().replicas == [0, 1])
        testing.kill(trainer.procs(replica=0)[0])
        assert_same_steps(trainer, alone, batches[2:])


def test_a_script_that_never_closes_its_replicas_ends_quietly(start_job):
    job = start_job("""
        import torch
        from monarch.actor import this_host
        from monarch.parallel import parallelize

        x = torch.ones(4, 2)
        trainer = parallelize(
            lambda: torch.nn.Linear(2, 2), this_host(), replicas=2, sample=(x, x),
            optimizer=torch.optim.SGD, loss=torch.nn.functional.mse_loss,
        )
        trainer.step(x, x).get()
    """)
    assert (job.wait(), job.stderr) == (0, "")


def test_a_refusal_at_the_start_is_raised():
    with pytest.raises(ValueError, match="no plan fits"):
        case = CASES["gpt"]
        sample = case.batches(1)[0]
        parallelize(
            case.build, this_host(), sample=sample, replicas=2, memory_per_proc=2000, **case.options
        )
