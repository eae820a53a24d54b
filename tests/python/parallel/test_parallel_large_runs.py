"""Interleaving, chunked losses, gathers in bfloat16 and Muon change no result."""

import functools

import pytest
import torch
from experts import MIXTURES
from models import (
    CASES,
    Case,
    adamw,
    assert_same_steps,
    assert_same_weights,
    even,
    gpt_batch,
    llama,
    llama_batch,
)
from torch import nn
from torch.nn import functional as F

from monarch.actor import ActorError
from monarch.parallel import Strategy, plan

pytestmark = pytest.mark.slow

WORDS = 20_000


@pytest.mark.parametrize("name", ["gpt", "llama"])
def test_an_interleaved_pipeline_equals_one_process(four_procs, name):
    case = CASES[name]
    alone, batches = case.alone(), case.batches(2)
    strategies = [
        Strategy(pipeline=2, interleave=3, shard=2, micro_batches=3),
        Strategy(pipeline=2, interleave=2, shard=2, micro_batches=4, reshard=True),
        Strategy(pipeline=2, interleave=2, data=2, micro_batches=5, recompute="selective"),
        Strategy(pipeline=2, interleave=2, tensor=2, micro_batches=1),
    ]
    with case.start(four_procs, strategies[0]) as trainer:
        x, _ = batches[0]
        torch.testing.assert_close(trainer.forward(x).get(), alone.infer(x), rtol=1e-5, atol=1e-5)
        for strategy in strategies:
            trainer.switch(strategy).get()
            assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone, 1e-4)


def test_a_model_that_changes_its_own_state_is_not_interleaved():
    case, strategy = CASES["irregular"], Strategy(pipeline=2, interleave=2)
    with pytest.raises(ValueError, match="interleave=2 cannot work: forward changes the list"):
        plan(case.build, even(2), sample=case.batches(1)[0], strategy=strategy, **case.options)


def softcapped():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    config = transformers.Gemma2Config(vocab_size=WORDS, final_logit_softcapping=1.0, **sizes)
    return transformers.Gemma2ForCausalLM(config)


def with_own_head():
    layer = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, batch_first=True)
    return nn.Sequential(nn.Embedding(40, 16), layer, nn.Linear(16, WORDS))


def words_second(logits, targets):
    spread = torch.where(targets < 0, targets, targets * 499)
    return F.cross_entropy(logits[:, 1:].transpose(1, 2), spread[:, 1:])


def smoothed(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), label_smoothing=0.1)


LARGE_VOCABULARIES = {
    "llama": Case(functools.partial(llama, vocab_size=WORDS), llama_batch, {"optimizer": adamw}),
    "tied and capped": Case(softcapped, llama_batch, {"optimizer": adamw}),
    "own loss": Case(with_own_head, gpt_batch, {"optimizer": adamw, "loss": words_second}),
    "whole logits": Case(with_own_head, gpt_batch, {"optimizer": adamw, "loss": smoothed}),
}


@pytest.mark.parametrize("name", LARGE_VOCABULARIES)
def test_a_loss_over_a_large_vocabulary_equals_that_of_one_process(four_procs, name):
    case = LARGE_VOCABULARIES[name]
    alone, batches = case.alone(), case.batches(3, rows=30)[::2]
    strategies = [
        Strategy(tensor=2, context=2, sequence=True),
        Strategy(tensor=2, pipeline=2, recompute=True),
        Strategy(shard=4, micro_batches=2, reshard=True),
    ]
    with case.start(four_procs, Strategy(tensor=2, data=2), rows=30) as trainer:
        x, y = batches[0]
        torch.testing.assert_close(trainer.forward(x).get(), alone.infer(x), rtol=1e-5, atol=1e-5)
        assert trainer.evaluate(x, y).get() == pytest.approx(alone.loss(x, y).item(), rel=1e-5)
        assert_same_steps(trainer, alone, batches)
        for strategy in strategies:
            trainer.switch(strategy).get()
            assert_same_steps(trainer, alone, batches)
        assert_same_weights(trainer, alone, 1e-4)


def test_logits_are_never_whole_unless_the_loss_needs_them():
    tokens = torch.zeros(4, 512, dtype=torch.int64)
    options = {"sample": (tokens, tokens), "optimizer": adamw}
    options["strategy"] = Strategy(micro_batches=1, recompute=False)
    lazy, whole = (
        plan(with_own_head, even(1, 1e12), loss=loss, **options).stages[0].memory["activations"]
        for loss in (words_second, smoothed)
    )
    assert lazy < tokens.numel() * WORDS * 4 / 2 and whole > 4 * lazy


def test_a_target_beyond_the_vocabulary_is_an_error(four_procs):
    case = LARGE_VOCABULARIES["own loss"]
    x, y = case.batches(1)[0]
    with (
        case.start(four_procs, Strategy(tensor=4)) as trainer,
        pytest.raises(ActorError, match="out of bounds"),
    ):
        trainer.step(x, torch.full_like(y, 41)).get()


@pytest.mark.parametrize("case", [CASES["gpt"], LARGE_VOCABULARIES["llama"], MIXTURES["gpt_oss"]])
def test_narrow_gathers_keep_float32_weights_and_the_updates_of_autocast(four_procs, case):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=1e-3)

    alone, batch = case.alone(optimizer=sgd), case.batches(1)[0]
    start = {name: each.clone() for name, each in alone.model.state_dict().items()}
    with torch.autocast("cpu", torch.bfloat16):
        expected = alone.step(*batch)
    expert = 2 if case is MIXTURES["gpt_oss"] else 1
    strategy = Strategy(shard=4 // expert, expert=expert, micro_batches=2, precision="bfloat16")
    with case.start(four_procs, strategy, optimizer=sgd) as trainer:
        assert trainer.step(*batch).get() == pytest.approx(expected, rel=0.02)
        found = trainer.state_dict().get()
    wanted = alone.model.state_dict()
    updates = [torch.cat([(own[n] - start[n]).flatten() for n in start]) for own in (found, wanted)]
    assert torch.dist(*updates) < 0.25 * updates[1].norm()
    assert {each.dtype for each in found.values()} == {torch.float32}


def muon_and_adamw(params):
    matrices = {n: p for n, p in params.items() if p.dim() == 2 and "layers" in n}
    others = [p for n, p in params.items() if n not in matrices]
    return [torch.optim.Muon([*matrices.values()], lr=1e-3), torch.optim.AdamW(others, eps=1e-3)]


def adafactor(params):
    return torch.optim.Adafactor([p for p in params if p.dim() == 2], lr=1e-3)


@pytest.mark.parametrize(("optimizer", "tolerance"), [(muon_and_adamw, 2e-4), (adafactor, 1e-5)])
def test_an_optimizer_of_whole_matrices_works_on_split_ones(
    four_procs, tmp_path, optimizer, tolerance
):
    case = Case(llama, llama_batch, {"optimizer": optimizer})
    alone, batches = case.alone(), case.batches(2)

    def step(trainer):  # Muon rounds to bfloat16, so a last bit can become a larger difference
        for batch in batches:
            assert trainer.step(*batch).get() == pytest.approx(alone.step(*batch), rel=tolerance)

    with case.start(four_procs, Strategy(shard=2, tensor=2)) as trainer:
        step(trainer)
        trainer.switch(Strategy(data=2, tensor=2)).get()
        step(trainer)
        trainer.save(tmp_path / "saved").get()
    with case.start(four_procs, Strategy(shard=2, pipeline=2)) as trainer:
        trainer.load(tmp_path / "saved").get()
        step(trainer)
        assert_same_weights(trainer, alone, tolerance)


def test_hooks_see_the_full_shapes_of_weights_that_are_split(four_procs):
    def before(block, args):
        return args[0] * block[0].weight.shape[0] / 32

    def after(block, args, result):
        return result + block[2].weight.sum(1)

    def build():
        blocks = [nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8)) for _ in range(3)]
        blocks[1].register_forward_pre_hook(before)
        blocks[1].register_forward_hook(after)
        return nn.Sequential(*blocks)

    def batch(rows, length, generator):
        return (*torch.randn(2, rows, 8, generator=generator),)

    case = Case(build, batch, {"optimizer": adamw, "loss": F.mse_loss})
    alone = case.alone()
    with case.start(four_procs, Strategy(shard=2, tensor=2, reshard=True)) as trainer:
        assert trainer.plan.splits["1.2.weight"] == "dimension 1"
        assert_same_steps(trainer, alone, case.batches(3))
        assert_same_weights(trainer, alone)
