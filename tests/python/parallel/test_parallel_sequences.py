"""Splitting a sequence, over context ranks or over tensor ranks, changes no result."""

import functools

import pytest
import torch
from models import (
    CASES,
    VOCABULARY,
    Case,
    adamw,
    assert_same_steps,
    assert_same_weights,
    causal_batch,
    even,
    llama,
    llama_batch,
)
from torch import nn

from monarch.parallel import Cluster, Strategy, plan

pytestmark = pytest.mark.slow

STRATEGIES = [
    Strategy(tensor=4, sequence=True),
    Strategy(context=2, tensor=2, sequence=True, recompute=True),
    Strategy(context=2, shard=2, micro_batches=2, reshard=True),
    Strategy(context=2, pipeline=2, micro_batches=2, recompute="selective"),
    Strategy(context=2, data=2),
    Strategy(tensor=2, pipeline=2, sequence=True, recompute="selective"),
    Strategy(tensor=2, shard=2, sequence=True),
]


def sliding():
    import transformers

    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": 3}
    config = transformers.MistralConfig(
        vocab_size=VOCABULARY, initializer_range=0.2, **sizes | heads
    )
    return transformers.MistralForCausalLM(config)


def packed_batch(rows, length, generator):
    x, _ = causal_batch(rows, length, generator)
    documents = torch.randint(2, 5, (rows, 1), generator=generator)
    return x | {"position_ids": torch.arange(length) % documents}, None


KINDS = {
    "padded": CASES["llama"],
    "causal": Case(llama, causal_batch, {"optimizer": adamw}),
    "packed": Case(functools.partial(llama, use_cache=False), packed_batch, {"optimizer": adamw}),
    "sliding": Case(sliding, llama_batch, {"optimizer": adamw}),
    "gpt": CASES["gpt"],
    "irregular": CASES["irregular"],
}


@pytest.mark.parametrize("name", KINDS)
def test_context_ranks_equal_one_process_at_lengths_that_do_not_divide(four_procs, name):
    case = KINDS[name]
    alone, batches = case.alone(), case.batches(3)
    with case.start(four_procs, Strategy(context=4)) as trainer:
        x, y = batches[0]
        torch.testing.assert_close(trainer.forward(x).get(), alone.infer(x), rtol=1e-5, atol=1e-5)
        assert trainer.evaluate(x, y).get() == pytest.approx(alone.loss(x, y).item(), rel=1e-5)
        assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone, 5e-5)


@pytest.mark.parametrize("name", ["padded", "gpt"])
def test_a_split_sequence_works_with_every_other_dimension(four_procs, name):
    case, generator = KINDS[name], torch.Generator().manual_seed(2)
    alone = case.alone()
    with case.start(four_procs, STRATEGIES[0]) as trainer:
        for strategy in STRATEGIES:
            trainer.switch(strategy).get()
            assert_same_steps(trainer, alone, [case.batch(5, n, generator) for n in (8, 9)])
        assert_same_weights(trainer, alone, 1e-4)


@pytest.mark.parametrize(
    "strategy",
    [Strategy(context=2, tensor=2, sequence=True), Strategy(context=2, pipeline=2, interleave=2)],
    ids=str,
)
def test_it_generates_the_same_tokens(four_procs, strategy):
    case = KINDS["causal"]
    prompts = case.batches(1)[0][0]["input_ids"][:2, :8]
    options = {"max_new_tokens": 4, "do_sample": False}
    with case.start(four_procs, strategy) as trainer:
        found = trainer.generate(prompts, **options).get()
    assert torch.equal(found, case.alone().model.generate(prompts, **options))


def long_job(length, rows=1):
    tokens = torch.zeros(rows, length, dtype=torch.int64)
    build = functools.partial(llama, hidden_size=256, intermediate_size=1024)
    return {
        "build_model": build,
        "sample": {"input_ids": tokens, "labels": tokens},
        "optimizer": adamw,
    }


def activations(strategy, procs):
    made = plan(on=even(procs, memory=1e12), strategy=strategy, **long_job(4096))
    return made.stages[0].memory["activations"]


def test_a_rank_keeps_its_share_of_the_activations():
    alone = activations(Strategy(), 1)
    assert activations(Strategy(context=4), 4) < 1.1 * alone / 4
    with_sequence = activations(Strategy(tensor=4), 4)
    assert with_sequence < 0.8 * activations(Strategy(tensor=4, sequence=False), 4)


def test_auto_splits_the_sequence_of_a_sample_that_would_leave_ranks_idle():
    strategy = Strategy.auto(tensor=1, precision="bfloat16")
    assert plan(on=Cluster.of("4xH100"), strategy=strategy, **long_job(65536)).strategy.context == 4


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


def keep(module, args, result):
    module.kept = result.detach()


def halve_gradient(module, args, result):
    result.register_hook(lambda gradient: gradient / 2)


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda module, args, result: Reversal.apply(result), "an autograd.Function is given"),
        (keep, "keeps an activation"),
        (halve_gradient, "register_hook is called"),
    ],
)
def test_what_would_lose_a_gradient_or_keep_a_shard_is_refused(hook, message):
    def build():
        model = llama()
        model.model.layers[1].mlp.register_forward_hook(hook)
        return model

    with pytest.raises(ValueError, match=message):
        plan(on=even(2), strategy=Strategy(context=2), **long_job(16) | {"build_model": build})


def test_a_model_without_attention_is_told_so():
    with pytest.raises(ValueError, match="no layer with attention"):
        plan(
            lambda: nn.Linear(4, 4),
            even(2),
            sample=torch.ones(2, 8, 4),
            strategy=Strategy(context=2),
        )
