"""A mixture of experts trains on 64 procs, with every dimension at once."""

from experts import MIXTURES
from models import PRELOAD, assert_same_steps, assert_same_weights

from monarch.actor import this_host
from monarch.parallel import Strategy


def test_all_six_dimensions_work_together():
    case = MIXTURES["qwen3_moe"]
    alone = case.alone()
    preload = [*PRELOAD, "experts", "transformers.models.qwen3_moe.modeling_qwen3_moe"]
    procs = this_host().spawn_procs({"ranks": 64}, preload=preload)
    options = {"expert": 2, "context": 2, "interleave": 2, "sequence": True, "micro_batches": 2}
    with case.start(procs, Strategy(2, 2, 2, 2, **options)) as trainer:
        assert_same_steps(trainer, alone, case.batches(3)[::2])
        assert_same_weights(trainer, alone, 1e-4)
    procs.stop().get()
