"""The dimensions for large models work with what users combine them with."""

import functools

import pytest
import torch
from experts import MIXTURES, transformer
from models import (
    CASES,
    Case,
    adamw,
    assert_same_steps,
    assert_same_weights,
    causal_batch,
    llama,
    llama_batch,
)

from monarch.parallel import Strategy

pytestmark = pytest.mark.slow


def checkpointing():
    model = transformer("qwen3_moe", vocab_size=9000)
    model.gradient_checkpointing_enable()
    return model


def with_lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    return peft.get_peft_model(transformer("qwen3_moe", vocab_size=9000), config)


def eager_experts():
    return transformer("gpt_oss", experts_implementation="eager")


def trained(parameters):
    return torch.optim.AdamW([each for each in parameters if each.requires_grad], 1e-2, eps=1e-3)


@pytest.mark.parametrize("build", [checkpointing, with_lora, eager_experts])
def test_transformers_options_change_no_result(four_procs, build):
    case = Case(build, llama_batch, {"optimizer": trained})
    alone, batches = case.alone(), case.batches(3)
    with case.start(four_procs, Strategy(expert=2, context=2)) as trainer:
        assert_same_steps(trainer, alone, batches[:2])
        trainer.switch(Strategy(expert=2, tensor=2, sequence=True)).get()
        assert_same_steps(trainer, alone, batches[2:])
        assert_same_weights(trainer, alone, 1e-4)


def test_a_compiled_mixture_equals_one_process(four_procs):
    case = MIXTURES["qwen3_moe"]
    compiled = Case(lambda: torch.compile(case.build(), backend="eager"), case.batch, case.options)
    with compiled.start(four_procs, Strategy(expert=2, shard=2)) as trainer:
        assert_same_steps(trainer, case.alone(), case.batches(1))


@pytest.mark.parametrize("name", ["irregular", "listed"])
def test_weights_that_some_micro_batches_do_not_use_train_in_bfloat16(four_procs, name):
    case = (CASES | MIXTURES)[name]
    batch, alone = case.batches(1)[0], case.alone()
    strategy = Strategy(shard=4, micro_batches=3, reshard=False, precision="bfloat16")
    with case.start(four_procs, strategy) as trainer:
        for _ in range(2):
            assert trainer.step(*batch).get() == pytest.approx(alone.step(*batch), rel=0.1)


def test_dropout_under_a_split_sequence_is_the_same_when_it_is_recomputed(four_procs):
    case = Case(functools.partial(llama, attention_dropout=0.3), llama_batch, {"optimizer": adamw})

    def weights(recompute):
        strategy = Strategy(context=2, tensor=2, sequence=True, recompute=recompute)
        with case.start(four_procs, strategy) as trainer:
            for batch in case.batches(2):
                trainer.step(*batch)
            return trainer.state_dict().get()

    expected = weights(False)
    for recompute in True, "selective":
        torch.testing.assert_close(weights(recompute), expected)


def vision_language():
    import transformers

    text = {"vocab_size": 40, "hidden_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
    text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    text["rope_parameters"] = {
        "rope_type": "default",
        "rope_theta": 1e4,
        "mrope_section": [2, 1, 1],
    }
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "num_position_embeddings": 16}
    vision |= {"temporal_patch_size": 1, "deepstack_visual_indexes": [0]}
    tokens = {"image_token_id": 39, "video_token_id": 38, "vision_start_token_id": 37}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision, **tokens)
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def with_an_image(generator):
    ids = torch.randint(1, 36, (1, 8), generator=generator)
    ids[0, 1:3] = torch.tensor([37, 39])
    image = {"pixel_values": torch.randn(4, 12, generator=generator)}
    image |= {"image_grid_thw": torch.tensor([[1, 2, 2]]), "mm_token_type_ids": (ids == 39).int()}
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 39, -100)} | image


def test_a_vision_language_mixture_equals_one_process(four_procs):
    generator = torch.Generator().manual_seed(0)
    samples = [with_an_image(generator) for _ in range(4)]
    joined = {key: torch.cat([each[key] for each in samples]) for key in samples[0]}
    case = Case(vision_language, lambda *_: (samples[0], None), {"optimizer": adamw})
    alone = case.alone()
    others = ({name: 2} for name in ("data", "shard", "tensor", "pipeline", "context"))
    with case.start(four_procs, Strategy(expert=4), sample=joined) as trainer:
        for other in [None, *others]:
            if other:
                trainer.switch(Strategy(expert=2, **other)).get()
            assert trainer.step_many(samples).get() == pytest.approx(alone.step(joined), rel=1e-4)
        assert_same_weights(trainer, alone, 1e-4)


def test_weights_that_the_loss_reads_itself_stay_whole(four_procs):
    def penalized(model, batch):
        weights = model.lm_head.weight, model.model.layers[1].mlp.experts.down_proj
        return model(**batch).loss + sum(each.square().sum() for each in weights) / 100

    def build():
        return transformer("qwen3_moe", vocab_size=9000)

    case, strategy = Case(build, causal_batch, {"optimizer": adamw}), Strategy(expert=2, tensor=2)
    x, _ = case.batches(1)[0]
    with case.start(four_procs, strategy, compute_loss=penalized) as trainer:
        assert "outside of its block" in trainer.plan.splits["lm_head.weight"]
        assert (
            "outside of its own calls"
            in trainer.plan.splits["model.layers.1.mlp.experts.down_proj"]
        )
        expected = penalized(case.alone().model, x).item()
        assert trainer.step(x).get() == pytest.approx(expected, rel=1e-5)
