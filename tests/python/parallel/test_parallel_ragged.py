"""Vision-language models and packed batches train as in one process, under every strategy."""

import pytest
import torch
import transformers
from models import VOCABULARY, Alone, adamw, assert_same_weights, even, llama
from torch import nn
from torch.utils.data import DataLoader

from monarch.parallel import Cluster, Strategy, parallelize, plan

pytestmark = pytest.mark.slow
STRATEGIES = [Strategy(data=2, pipeline=2), Strategy(shard=2, tensor=2, micro_batches=2)]
IMAGE, VIDEO, START = range(VOCABULARY, VOCABULARY + 3)
TEXT = {
    "vocab_size": VOCABULARY + 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
#: For each sample, the sides of its images in patches. Some batches and many ranks have none.
IMAGES = [[], [], [2], [], [4, 2], [], *[[]] * 6, [2], [2], [4], [], [], [2, 2]]


def llava():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(num_hidden_layers=3, image_size=8, patch_size=4, **sizes)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=transformers.LlamaConfig(**TEXT), image_token_id=IMAGE
    )
    return transformers.LlavaForConditionalGeneration(config)


def qwen(family):
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "patch_size": 2, "temporal_patch_size": 1}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text = TEXT | {"rope_parameters": rope}
    if family == "Qwen3VL":
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        text |= {"head_dim": 8}
    else:
        vision |= {"window_size": 8, "fullatt_block_indexes": [1]}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    config = getattr(transformers, f"{family}Config")(
        text_config=text, vision_config=vision, **tokens
    )
    return getattr(transformers, f"{family}ForConditionalGeneration")(config)


def collator(has_grid):
    def collate(numbers):
        rows, pixels, grids = [], [], []
        for number in numbers:
            generator = torch.Generator().manual_seed(number)
            ids = torch.randint(3, VOCABULARY, (4 + number % 3,), generator=generator).tolist()
            for side in IMAGES[number]:
                ids[1:1] = [START, *[IMAGE] * (side * side // 4 if has_grid else 4), 3]
                shape = (side * side, 12) if has_grid else (1, 3, 8, 8)
                pixels.insert(
                    len(pixels) - IMAGES[number].index(side),
                    torch.randn(shape, generator=generator),
                )
                grids.insert(len(grids) - IMAGES[number].index(side), [1, side, side])
            rows.append(torch.tensor(ids))
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        labels = ids.masked_fill((ids == 0) | (ids >= IMAGE), -100)
        batch = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}
        if pixels:
            batch["pixel_values"] = torch.cat(pixels)
        if pixels and has_grid:
            batch |= {
                "image_grid_thw": torch.tensor(grids),
                "mm_token_type_ids": (ids == IMAGE).int(),
            }
        return batch

    return collate


def flattened(numbers):
    generators = (torch.Generator().manual_seed(each) for each in numbers)
    rows = [
        torch.randint(1, VOCABULARY, (3 + n % 5,), generator=g)
        for n, g in zip(numbers, generators, strict=True)
    ]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collate([{"input_ids": each.tolist()} for each in rows])


MODELS = {
    "llava": (llava, collator(has_grid=False)),
    "qwen2.5-vl": (lambda: qwen("Qwen2_5_VL"), collator(has_grid=True)),
    "qwen3-vl": (lambda: qwen("Qwen3VL"), collator(has_grid=True)),
    "flattened": (lambda: llama(use_cache=False), flattened),
}


def start(procs, build, strategy, **options):
    return parallelize(build, procs, optimizer=adamw, strategy=strategy, cluster=even(4), **options)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_a_loader_with_ragged_batches_trains(four_procs, name, strategy):
    build, collate = MODELS[name]
    loader, alone = DataLoader(range(len(IMAGES)), 6, collate_fn=collate), Alone(build, adamw)
    with start(four_procs, build, strategy, data=loader) as trainer:
        losses = [record.loss for record in trainer.fit(3, progress=False).get()]
        assert losses == pytest.approx([alone.step(batch) for batch in loader], rel=2e-5)
        assert_same_weights(trainer, alone, 1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_the_first_batch_may_have_no_images(four_procs, strategy):
    build, collate = MODELS["llava"]
    loader, alone = DataLoader(range(6, 18), 6, collate_fn=collate), Alone(build, adamw)
    with start(four_procs, build, strategy, data=loader) as trainer:
        losses = [record.loss for record in trainer.fit(2, progress=False).get()]
        assert losses == pytest.approx([alone.step(batch) for batch in loader], rel=2e-5)
        assert_same_weights(trainer, alone, 1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("name", ["qwen2.5-vl", "flattened"])
def test_step_many_takes_ready_made_micro_batches(four_procs, name, strategy):
    build, collate = MODELS[name]
    alone = Alone(build, adamw)
    with start(four_procs, build, strategy, sample=collate([2, 3, 4])) as trainer:
        for groups in [[0, 1], [2, 3, 4], [5]], [[12]], [[6, 7], [13, 14], [8], [17, 9]]:
            loss = trainer.step_many([*map(collate, groups)]).get()
            whole = collate([number for group in groups for number in group])
            assert loss == pytest.approx(alone.step(whole), rel=2e-5)
        assert_same_weights(trainer, alone, 1e-4)
        expected = alone.loss(whole).item()
        assert trainer.evaluate(whole).get() == pytest.approx(expected, rel=2e-5)


def test_a_tensor_that_is_made_of_a_list_of_tensors_is_traced():
    class Model(nn.Linear):
        def forward(self, x):
            highest = torch.tensor([row.max() for row in x])
            places = torch.tensor([row.argmax() for row in x])
            return super().forward(x) + (highest * places)[:, None]

    options = {"loss": nn.functional.mse_loss, "optimizer": adamw, "strategy": Strategy(shard=2)}
    made = plan(lambda: Model(4, 4), Cluster.of("2xH100"), sample=(torch.eye(4),) * 2, **options)
    assert made.strategy.shard == 2
