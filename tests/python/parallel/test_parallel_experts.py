"""Mixtures of experts train as in one process, with their experts spread or split."""

import functools

import pytest
import torch
from experts import MIXTURES, listed, transformer
from hosts import Probe, run_on
from models import CASES, Case, adamw, assert_same_steps, assert_same_weights, weights_held

from monarch.parallel import Cluster, Strategy, plan

pytestmark = pytest.mark.slow

WITH_OTHERS = [
    Strategy(expert=2, data=2),
    Strategy(expert=2, shard=2, micro_batches=2, reshard=True, recompute=True),
    Strategy(expert=2, tensor=2, sequence=True),
    Strategy(expert=2, pipeline=2, micro_batches=3, recompute="selective"),
    Strategy(expert=2, context=2),
    Strategy(shard=2, tensor=2),
]
TOLERANCE = 1e-4


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_alone_and_with_each_other_dimension_equal_one_process(four_procs, name):
    case = MIXTURES[name]
    alone, batches = case.alone(), case.batches(len(WITH_OTHERS) + 3)
    with case.start(four_procs, Strategy(expert=4)) as trainer:
        assert_same_weights(trainer, alone, tolerance=0)
        x, _ = batches[0]
        torch.testing.assert_close(trainer.forward(x).get(), alone.infer(x), rtol=1e-4, atol=1e-4)
        assert_same_steps(trainer, alone, batches[:3])
        for strategy, batch in zip(WITH_OTHERS, batches[3:], strict=True):
            trainer.switch(strategy).get()
            assert_same_steps(trainer, alone, [batch])
        assert_same_weights(trainer, alone, TOLERANCE)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        ("qwen3_moe", Strategy(expert=4)),
        ("listed", Strategy(expert=4)),
        ("gpt_oss", Strategy(tensor=4)),
    ],
    ids=str,
)
def test_a_rank_holds_its_share_of_the_experts(four_procs, name, strategy):
    case = MIXTURES[name]
    sizes = {n: p.nbytes for n, p in case.build().named_parameters() if ".experts." in n}
    with case.start(four_procs, strategy):
        for held in run_on(four_procs.spawn("probes", Probe), weights_held):
            share = sum(held.get(each, 0) for each in sizes) / sum(sizes.values())
            assert share == pytest.approx(1 / 4, rel=0.04)


def test_a_rank_whose_experts_get_no_token_takes_part_all_the_same(four_procs):
    def build():
        model = transformer("deepseek_v3")
        for layer in model.model.layers[1:]:
            layer.mlp.gate.e_score_correction_bias[:2] = 10
        return model

    case = Case(build, MIXTURES["deepseek_v3"].batch, {"optimizer": adamw})
    alone = case.alone()
    with case.start(four_procs, Strategy(expert=4, recompute=True)) as trainer:
        assert_same_steps(trainer, alone, case.batches(3))
        assert_same_weights(trainer, alone, TOLERANCE)


def test_the_routers_loss_and_a_balancing_bias_are_those_of_the_whole_batch(four_procs):
    with_loss = functools.partial(transformer, "qwen3_moe", output_router_logits=True)
    for build, like in (with_loss, "qwen3_moe"), (functools.partial(listed, True), "listed"):
        case = Case(build, MIXTURES[like].batch, MIXTURES[like].options)
        alone = case.alone()
        with case.start(four_procs, Strategy(expert=4)) as trainer:
            assert_same_steps(trainer, alone, case.batches(3))
            trainer.switch(Strategy(expert=2, context=2)).get()
            assert_same_steps(trainer, alone, case.batches(1))
            assert_same_weights(trainer, alone, TOLERANCE)


@pytest.mark.parametrize("name", ["qwen3_moe", "listed"])
def test_a_checkpoint_of_spread_experts_loads_under_another_plan(four_procs, tmp_path, name):
    case = MIXTURES[name]
    alone, batches = case.alone(), case.batches(3)
    with case.start(four_procs, Strategy(expert=2, shard=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:2])
        trainer.save(tmp_path / "saved").get()
    with case.start(four_procs, Strategy(expert=4)) as trainer:
        trainer.load(tmp_path / "saved").get()
        assert_same_steps(trainer, alone, batches[2:])
        assert_same_weights(trainer, alone, TOLERANCE)


def real_widths(**changes):
    import transformers

    config = transformers.Qwen3MoeConfig(num_hidden_layers=2, head_dim=128, **changes)
    tokens = torch.zeros(8, 256, dtype=torch.int64)
    return {
        "build_model": lambda: transformers.Qwen3MoeForCausalLM(config),
        "sample": {"input_ids": tokens, "labels": tokens},
        "optimizer": adamw,
    }


@pytest.mark.parametrize("has_hooks", [False, True])
def test_tensor_ranks_split_all_of_a_real_layer(has_hooks):
    job = real_widths(output_router_logits=has_hooks)
    splits = plan(on=Cluster.of("4xH100"), strategy=Strategy(tensor=4), **job).splits
    whole = {name: how for name, how in splits.items() if "not split" in how}
    assert not [name for name in whole if not name.endswith("mlp.gate.weight")]


def test_auto_spreads_experts_where_that_pays():
    strategy = Strategy.auto(tensor=1, precision="bfloat16")
    assert plan(on=Cluster.of("8xH100"), strategy=strategy, **real_widths()).strategy.expert > 1


@pytest.mark.parametrize(
    ("case", "expert", "message"),
    [(CASES["gpt"], 2, "has no Transformers experts"), (MIXTURES["gpt_oss"], 8, "divide the 4")],
)
def test_a_size_that_cannot_work_says_why(case, expert, message):
    options = {key: case.options[key] for key in case.options.keys() & {"optimizer", "loss"}}
    cluster, strategy = Cluster.of(f"{expert}xH100"), Strategy(expert=expert)
    with pytest.raises(ValueError, match=message):
        plan(case.build, cluster, sample=case.batches(1)[0], strategy=strategy, **options)
