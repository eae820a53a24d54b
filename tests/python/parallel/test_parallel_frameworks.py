"""Hugging Face's and Lightning's trainers give on a mesh what they give in one process."""

import random
import sys

import cloudpickle
import frameworks
import models
import numpy
import peft
import pytest
import torch
import transformers
from frameworks import (
    At,
    Scaled,
    arguments,
    assert_same,
    assert_same_fit,
    assert_same_history,
    fit,
    history,
    llama,
    lora,
    model_parallel,
    pad,
    pretrained,
    stock_trainer,
    texts,
    whole,
)
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from monarch.parallel import Strategy, split
from monarch.parallel.transformers import Trainer

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])

procs, on_ranks, our_trainer = frameworks.procs, frameworks.on_ranks, frameworks.our_trainer


# Hugging Face


def confidence(prediction):
    return {"confidence": prediction.predictions.max(-1)[prediction.label_ids != -100].mean()}


def checkpointing():
    """Half of its MLP's rows do not divide evenly between two shards."""
    model = llama(intermediate_size=42, tie_word_embeddings=True)
    model.activation_checkpointing_enable()
    return model


def test_a_trainer_logs_saves_and_resumes_as_the_stock_one(our_trainer, tmp_path):
    settings = {"max_steps": 5, "gradient_accumulation_steps": 2, "max_grad_norm": 0.5}
    settings |= {"lr_scheduler_type": "cosine", "warmup_steps": 1, "eval_strategy": "epoch"}
    settings |= {"save_strategy": "steps", "save_steps": 4}
    stock = stock_trainer(arguments(tmp_path / "stock", **settings), compute_metrics=confidence)
    ours = our_trainer(arguments(tmp_path / "ours", **settings), compute_metrics=confidence)
    stock.train()
    ours.train()
    assert_same_history(ours, stock)
    assert min(line.get("grad_norm", 1) for line in history(ours)) > 0.5
    assert all(each.is_meta for each in ours.model.parameters())
    predictions = [each.predict(texts(6, 2))[:2] for each in (ours, stock)]
    torch.testing.assert_close(*predictions, rtol=0, atol=1e-4)
    ours.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_same(loaded.state_dict(), stock.model.state_dict())

    resumed = our_trainer(ours.args, Strategy(data=2, pipeline=2), compute_metrics=confidence)
    resumed.train(resume_from_checkpoint=str(tmp_path / "ours" / "checkpoint-4"))
    torch.testing.assert_close(history(resumed)[:-1], history(stock)[:-1], rtol=1e-4, atol=0)
    assert_same(resumed.parallel.state_dict().get(), stock.model.state_dict())
    with pytest.raises(ValueError, match="resume_from_checkpoint needs a whole checkpoint"):
        resumed.train(resume_from_checkpoint=str(tmp_path / "stock" / "checkpoint-4"))


def test_a_callback_stops_lora_early_and_the_best_adapter_is_kept(our_trainer, tmp_path):
    settings = {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1}
    settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    settings |= {"max_steps": 9, "max_grad_norm": 0, "gradient_checkpointing": True}
    trainers = []
    for name, make in (("stock", stock_trainer), ("ours", our_trainer)):
        scores = iter([1, 2, 0])
        trainer = make(
            arguments(tmp_path / name, **settings),
            model_init=lora,
            compute_metrics=lambda _, scores=scores: {"score": next(scores)},
            callbacks=[transformers.EarlyStoppingCallback()],
        )
        assert trainer.train().global_step == 3
        assert trainer.state.best_global_step == 2
        trainers.append(trainer)
    stock, ours = trainers
    assert_same_history(ours, stock)
    assert ours.parallel.plan.strategy.recompute
    ours.save_model(tmp_path / "saved")
    transformers.set_seed(ours.args.seed)
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path / "saved")
    assert_same(loaded.state_dict(), stock.model.state_dict())


def test_a_trainer_evaluates_untrained_and_trains_in_bf16_by_its_own_plan(our_trainer, tmp_path):
    stock = stock_trainer(arguments(tmp_path, bf16=True))
    ours = our_trainer(arguments(tmp_path, bf16=True), "auto")
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-2)
    stock.train()
    ours.train()
    assert ours.parallel.plan.strategy.precision == "bfloat16"
    assert_same_history(ours, stock, 2e-2)
    assert ours.predict(texts(3, 2)).predictions.dtype == "float32"


@pytest.mark.parametrize(
    "change",
    [
        {"fp16": True},
        {"neftune_noise_alpha": 5},
        {"auto_find_batch_size": True},
        {"deepspeed": "config.json"},
        {"fsdp": True},
        {"optim": "lomo"},
        {"activation_checkpointing_kwargs": {"every_n_layers": 2}},
        {"save_only_model": True, "load_best_model_at_end": True},
    ],
    ids=min,
)
def test_an_argument_that_cannot_work_is_refused_by_name(our_trainer, tmp_path, change):
    args = arguments(tmp_path)
    vars(args).update(change)  # some would need a GPU or another package to be accepted
    with pytest.raises(ValueError, match=min(change)):
        our_trainer(args)


def test_code_that_the_procs_would_not_run_is_refused_by_name(our_trainer, tmp_path):
    args = arguments(tmp_path)
    for name in ("_clip_grad_norm", "training_step"):
        with pytest.raises(ValueError, match=f"Custom.{name} would never"):
            our_trainer(args, kind=type("Custom", (Trainer,), {name: print}))
    with pytest.raises(ValueError, match="model_init in the place of model"):
        our_trainer(args, model=llama(), model_init=None)
    with pytest.raises(ValueError, match="activation_checkpointing in args"):
        our_trainer(args, model_init=checkpointing)
    with pytest.raises(ValueError, match="not a GPT"):
        our_trainer(args, model_init=lambda: models.GPT())


def losses(trainer):
    return [line["loss"] for line in history(trainer) if "loss" in line]


def test_a_pretrained_model_trains_with_dropout_and_evaluates_without(our_trainer, tmp_path):
    given = {"model_init": pretrained(llama(attention_dropout=0.5), tmp_path / "start")}
    given |= {"train_dataset": texts(1, 0) * 15}
    args = arguments(tmp_path, learning_rate=0, eval_strategy="steps")
    stock, ours = stock_trainer(args, **given), our_trainer(args, Strategy(data=4), **given)
    ours.train()
    assert len({*losses(ours)}) == 3
    evaluations = [line["eval_loss"] for line in history(ours) if "eval_loss" in line]
    assert evaluations == pytest.approx([stock.evaluate()["eval_loss"]] * 3, rel=1e-5)


def test_what_callbacks_read_and_change_is_as_in_the_stock_trainer(our_trainer, tmp_path):
    def edit(step, model, optimizer):
        layer = model.model.layers[1]
        layer.mlp.requires_grad_(step != 0)
        layer.self_attn.scaling *= 1.5
        layer.mlp.up_proj.weight.data[3] = 0.25
        model.model.rotary_emb.inv_freq.mul_(0.5)
        optimizer.param_groups[0]["weight_decay"] = step
        model.config.note = step

    def before_update(step, model, optimizer):
        optimizer.param_groups[1]["lr"] *= 2
        return model.lm_head.weight.norm().item(), optimizer.param_groups[0]["steps"]

    outcomes = []
    for name, make in (("stock", stock_trainer), ("ours", our_trainer)):
        reader = At("on_pre_optimizer_step", before_update)
        trainer = make(
            arguments(tmp_path / name, gradient_accumulation_steps=2),
            callbacks=[At("on_step_begin", edit), reader],
            optimizer_cls_and_kwargs=(Scaled, {"lr": 0.1, "scale": 3}),
        )
        trainer.train()
        trainer.model.config.pad_token_id = 7
        trainer.model.generation_config = transformers.GenerationConfig(eos_token_id=[2, 9])
        nn.init.constant_(trainer.model.model.norm.weight, 2)
        trainer.save_model()
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert (saved.config.note, saved.config.pad_token_id) == (2, 7)
        assert saved.generation_config.eos_token_id == [2, 9]
        outcomes.append((history(trainer), reader.results, dict(saved.state_dict())))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=2e-5)


def test_an_own_create_optimizer_trains_a_model_that_sums_its_batches(our_trainer, tmp_path):
    class OnlyMatrices:
        def create_optimizer(self):
            matrices = [each for each in self.model.parameters() if each.dim() == 2]
            self.optimizer = Scaled(matrices, self.args.learning_rate)
            self.optimizer.scale = self.scale

    def classifier():
        config = llama(num_labels=3, pad_token_id=0).config
        return transformers.LlamaForSequenceClassification(config)

    def collate(items):
        return pad(items) | {"labels": torch.tensor([len(e["input_ids"]) % 3 for e in items])}

    trainers = []
    for make, base in ((stock_trainer, transformers.Trainer), (our_trainer, Trainer)):
        trainer = make(
            arguments(tmp_path, gradient_accumulation_steps=2),
            kind=type("Custom", (OnlyMatrices, base), {}),
            model_init=classifier,
            data_collator=collate,
        )
        trainer.scale = 20
        trainer.train()
        trainers.append(trainer)
    assert_same_history(*trainers)
    assert_same(*(each.model.state_dict() for each in trainers))


@pytest.mark.parametrize(
    ("cause", "edit"),
    [
        ("lm_head._forward_hooks", lambda model: model.lm_head.register_forward_hook(print)),
        ("hook on lm_head.weight", lambda model: model.lm_head.weight.register_hook(print)),
        ("model.lm_head has changed", lambda model: setattr(model, "lm_head", nn.Linear(2, 2))),
        ("lm_head.forward has changed", lambda model: setattr(model.lm_head, "forward", print)),
        ("proj has changed", lambda model: model.add_adapter(peft.LoraConfig(r=2))),
    ],
)
def test_an_edit_that_the_procs_cannot_follow_is_refused(our_trainer, tmp_path, cause, edit):
    callback = At("on_train_begin", lambda step, model, optimizer: edit(model))
    with pytest.raises(ValueError, match=cause):
        our_trainer(arguments(tmp_path), callbacks=[callback]).train()


def test_an_edit_that_train_would_drop_is_refused(our_trainer, tmp_path):
    trainer = our_trainer(arguments(tmp_path))
    trainer.model.generation_config.eos_token_id = [2, 9]
    with pytest.raises(ValueError, match=r"generation_config\.eos_token_id has been changed"):
        trainer.train()


# Lightning, and loops that run on every rank


@pytest.mark.parametrize(
    ("strategy", "shares"),
    [
        pytest.param(model_parallel(2, 2), [1 / 4] * 14, id="both"),
        pytest.param(DDPStrategy, [], id="data"),
    ],
)
def test_lightning_trains_a_llama_as_in_one_process(on_ranks, tmp_path, strategy, shares):
    alone = fit(llama, None, tmp_path / "alone")
    ranks = on_ranks(fit, llama, strategy, tmp_path)
    assert_same_fit(ranks, alone)
    assert [[*each["shares"].values()] for each in ranks] == [shares] * 4
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_same(loaded.state_dict(), alone["weights"])


def grid():
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("monarch")
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))


def irregular_loop(is_split):
    mesh = grid() if is_split else None
    torch.manual_seed(mesh.get_rank() if mesh else 0)
    model, generator = models.Irregular(), torch.Generator().manual_seed(1)
    model.noise.fill_(0.5)  # it is no buffer, so each rank keeps its own
    batches = [models.irregular_batch(4, 5, generator) for _ in range(3)]
    rows = slice(mesh.get_local_rank("shard"), None, 2) if mesh else slice(None)
    for _ in range(2 * is_split):
        assert split(model, mesh, sample=batches[0][0]) is model
        assert all(each.device_mesh == mesh for each in model.parameters())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
    for x, y in batches:
        F.mse_loss(model(x["signal"][rows], x["gain"][rows]), y[rows]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return {name: whole(each) for name, each in model.state_dict().items()}


def test_a_plain_loop_trains_an_irregular_model_from_the_first_ranks_weights(on_ranks):
    expected = irregular_loop(False)
    for weights in on_ranks(irregular_loop, True):
        assert_same(weights, expected)


def test_a_model_that_checkpoints_its_layers_still_recomputes_them(on_ranks):
    def run(is_split):
        torch.manual_seed(0)
        model, ids, calls = checkpointing(), torch.arange(16).view(2, 8), []
        if is_split:
            split(model, grid(), sample=ids)
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(None))
        model(ids, labels=ids).loss.backward()
        return len(calls), {name: whole(each.grad) for name, each in model.named_parameters()}

    _, expected = run(False)
    for calls, gradients in on_ranks(run, True):
        assert calls == 2
        assert_same(gradients, expected)


def test_tensor_ranks_drop_out_the_same(on_ranks):
    def run():
        mesh, ids = grid(), torch.ones(2, 8, dtype=torch.long)
        torch.manual_seed(mesh.get_rank())
        model = nn.Sequential(nn.Embedding(4, 16), nn.Dropout(), models.Layer(16, 0.5))
        return split(model, mesh, sample=ids)(ids).detach()

    first, second, third, fourth = on_ranks(run)
    assert torch.equal(first, second) and torch.equal(third, fourth)
    assert not torch.equal(first, third)


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        def branch(x):
            return self.down(self.up(self.norm(x)).relu())

        return x + checkpoint(branch, x, use_reentrant=False)


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Checkpointed(), Checkpointed(), Checkpointed())


def test_a_loop_may_call_blocks_that_checkpoint_inside_themselves(on_ranks):
    def run(is_split):
        model, x = stack(), torch.arange(16.0).view(2, 8).sin()
        if is_split:
            split(model, grid(), sample=x)
        model(model[0](x)).square().mean().backward()
        return {name: whole(each.grad) for name, each in model.named_parameters()}

    for gradients in on_ranks(run, True):
        assert_same(gradients, run(False))


def test_shards_share_batch_statistics_buffers_and_layerdrop(on_ranks):
    class Remembering(nn.Linear):
        def __init__(self):
            super().__init__(8, 8)
            self.register_buffer("first", torch.zeros(8))

        def forward(self, x):
            self.first.copy_(x[0].detach())
            return super().forward(x)

    class Dropping(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x if torch.rand([]) < 0.5 else layer(x)
            return x

    def train(is_split):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), Remembering())
        x = torch.randn(6, 8)
        if is_split:
            split(model, mesh := grid(), sample=x)
            x = x.chunk(2)[mesh.get_local_rank("shard")]
        model(x).sin().mean().backward()
        gradients = {name: whole(each.grad) for name, each in model.named_parameters()}
        return gradients | dict(model.named_buffers())

    def drop():
        model, x = Dropping(*stack()), torch.ones(2, 8)
        torch.manual_seed(grid().get_rank())
        split(model, grid(), sample=x)
        return torch.stack([model(x).detach() for _ in range(6)])

    for each in on_ranks(train, True):
        assert_same(each, train(False))
    first, *others = on_ranks(drop)
    assert len(first.unique(dim=0)) > 1
    assert all(torch.equal(each, first) for each in others)


def test_tensor_ranks_draw_the_same_after_their_generators_have_parted(on_ranks):
    class Noisy(nn.Linear):
        def forward(self, x):
            return F.dropout(super().forward(x)) + random.random() + numpy.random.rand()

    def run():
        mesh, x = grid(), torch.ones(2, 8)
        model = split(Noisy(8, 8), mesh, sample=x)
        transformers.set_seed(mesh.get_rank())
        return model(x).detach()

    first, second, third, fourth = on_ranks(run)
    assert torch.equal(first, second) and torch.equal(third, fourth)
    assert not torch.equal(first, third)


def test_a_loop_that_would_train_wrongly_is_refused_on_all_ranks(on_ranks):
    class Skipping(nn.Sequential):
        skipped = None

        def forward(self, x):
            for number, layer in enumerate(self):
                x = x if number == self.skipped else layer(x)
            return x

    def run():
        mesh, x, reasons = grid(), torch.ones(2, 8), []
        model, is_odd = Skipping(*stack()), mesh.get_rank() == 3
        early = torch.optim.SGD(model.parameters())
        split(model, mesh, sample=x)

        def skip():
            model.skipped = 1 + mesh.get_local_rank("shard")
            model(x)

        def train_beside():
            head = nn.Linear(8, 8)
            head(model(x + mesh.get_local_rank("shard"))).sum().backward()
            torch.optim.SGD([*model.parameters(), *head.parameters()]).step()

        mistakes = [train_beside, early.step, lambda: model(x + is_odd), lambda: model[1].up(x)]
        mistakes += [lambda: F.mse_loss(model(x), x + is_odd).backward(), skip]
        for mistake in mistakes:
            with pytest.raises(ValueError) as refusal:
                mistake()
            reasons.append(str(refusal.value))
        return reasons

    causes = [
        "outside the split module",
        "from before split",
        "different inputs",
        "outside of its block",
    ]
    causes += ["different losses", "different blocks"]
    for reasons in on_ranks(run):
        for cause, reason in zip(causes, reasons, strict=True):
            assert cause in reason


def test_split_refuses_what_it_cannot_split(on_ranks):
    def run():
        mesh, ids = grid(), torch.ones(2, 8, dtype=torch.long)
        hooked = models.GPT()
        hooked.tokens.weight.register_hook(torch.neg)
        cases = [
            (hooked, mesh),
            (models.GPT(), mesh["shard"]),
            (models.GPT().to("meta"), mesh),
            (nn.Sequential(nn.Embedding(4, 4, sparse=True), nn.Linear(4, 4)), mesh),
            (nn.Linear(3, 3), mesh),
        ]
        reasons = []
        for model, on in cases:
            try:
                split(model, on, sample=ids)
            except ValueError as error:
                reasons.append(str(error))
        return reasons

    causes = ["tokens.weight has a hook", "two named dimensions", "tokens.weight is on the meta"]
    causes += ["0.weight has sparse", "sample"]
    for cause, reason in zip(causes, on_ranks(run)[0], strict=True):
        assert cause in reason
