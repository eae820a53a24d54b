"""Replicas move to another plan together or not at all, whatever fails meanwhile."""

import sys

import cloudpickle
import pytest
import replicas
from models import CASES, assert_same_steps, assert_same_weights, even
from replicas import FAULTS, first_time

from monarch import testing
from monarch.actor import ActorError, this_host
from monarch.parallel import Strategy, parallelize

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def test_replicas_switch_through_a_refusal_a_death_and_replacements(tmp_path, wait_until):
    case = CASES["llama"]
    alone, batches = case.alone(), case.batches(6)

    def build():
        from monarch.parallel._rank.worker import TrainerWorker

        replicas.lend_everything()
        switch = vars(TrainerWorker).get("real_switch", TrainerWorker.switch)

        def troubled_switch(worker, layout):
            for fault in "raise", "kill":
                if (tmp_path / fault).exists() and first_time(tmp_path / f"did {fault}"):
                    FAULTS[fault]()
            switch(worker, layout)

        TrainerWorker.real_switch, TrainerWorker.switch = switch, troubled_switch
        return case.build()

    def wait_for_both():
        wait_until(
            lambda: trainer.evaluate(*batches[0]).get() and trainer.stats().get().replicas == [0, 1]
        )

    options = {"sample": batches[0], "cluster": even(2), "per_host": {"ranks": 2}} | case.options
    with parallelize(
        build, this_host(), strategy=Strategy(shard=2), replicas=2, **options
    ) as trainer:
        assert_same_steps(trainer, alone, batches[:1])
        (tmp_path / "raise").touch()
        with pytest.raises(ActorError, match="a bug"):  # in one replica, so the other goes back
            trainer.switch(Strategy(pipeline=2)).get()
        assert_same_steps(trainer, alone, batches[1:2])
        assert trainer.plan.strategy.shard == 2 and trainer.stats().get().replicas == [0, 1]

        (tmp_path / "kill").touch()  # its replacement is built by the old plan
        assert trainer.switch(Strategy(pipeline=2)).get().strategy.pipeline == 2
        assert_same_steps(trainer, alone, batches[2:3])
        for replica in 0, 1:
            wait_for_both()
            testing.kill(trainer.procs(replica)[0])
            assert_same_steps(trainer, alone, batches[3 + replica : 4 + replica])
        assert_same_weights(trainer, alone)
