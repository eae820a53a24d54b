"""`publish` brings a trainer's weights to a `WeightStore`, from the shards."""

import copy
import functools
import sys

import cloudpickle
import pytest
from models import CASES, Case, assert_same_steps, llama
from torch.testing import assert_close

from monarch.parallel import Strategy
from monarch.rdma import WeightStore

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def store():
    store = WeightStore()
    yield store
    store.close().get()


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("gpt", Strategy(tensor=2, pipeline=2)),
        ("gpt", Strategy(data=2, shard=2)),
        ("dlrm", Strategy(shard=4)),
    ],
    ids=str,
)
def test_a_reader_gets_each_version(four_procs, store, name, strategy):
    case = CASES[name]
    alone, served = case.alone(), case.build()
    with case.start(four_procs, strategy) as trainer:
        for version, batch in enumerate(case.batches(2), 1):
            assert_same_steps(trainer, alone, [batch])
            assert trainer.publish(store).get() == store.pull(served).get() == version
            assert_close(served.state_dict(), alone.model.state_dict(), rtol=0, atol=2e-5)
        assert trainer.publish(store, version=9).get() == 9
        with pytest.raises(ValueError, match="merge_lora needs a model with LoRA"):
            trainer.publish(store, merge_lora=True).get()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 4}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()


def adapted(build, **options):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(build(), LoraConfig(r=4, init_lora_weights=False, **options))


@pytest.mark.parametrize(
    ("base", "options", "strategy"),
    [
        (
            llama,
            {"target_modules": "all-linear", "modules_to_save": ["model.norm"]},
            Strategy(shard=2, tensor=2),
        ),
        (gpt2, {"fan_in_fan_out": True}, Strategy(tensor=2, pipeline=2)),
        (llama, {"use_dora": True}, Strategy(data=2, pipeline=2)),
    ],
    ids=["linear", "fused and transposed", "dora"],
)
def test_merged_lora_is_what_peft_merges(four_procs, store, base, options, strategy):
    build = functools.partial(adapted, base, **options)
    case = Case(build, CASES["llama"].batch, CASES["llama"].options)
    alone, served = case.alone(), base()
    with case.start(four_procs, strategy) as trainer:
        assert_same_steps(trainer, alone, case.batches(1))
        store.pull(served, trainer.publish(store, merge_lora=True).get()).get()
        merged = copy.deepcopy(alone.model).merge_and_unload()
        assert_close(served.state_dict(), merged.state_dict(), rtol=0, atol=5e-5)
        assert_same_steps(trainer, alone, case.batches(1))
