"""Hugging Face's `Trainer` runs a loss of the user's on the procs, and gives the stock results."""

import importlib.metadata

import frameworks
import models
import peft
import pytest
import torch
import transformers
from frameworks import At, arguments, assert_same, assert_same_history, llama, pad, stock_trainer
from stateful import Combined
from torch.nn import functional as F

from monarch.parallel import Strategy
from monarch.parallel._transformers.versions import require_supported
from monarch.parallel.transformers import Trainer

pytestmark = pytest.mark.slow
procs, our_trainer = frameworks.procs, frameworks.our_trainer


def assert_as_stock(our_trainer, folder, mixin=object, base=transformers.Trainer, **changes):
    """`changes` has those of the arguments under `args`, and may have a `strategy` and `set_up`."""
    settings = {"gradient_accumulation_steps": 3, "eval_strategy": "steps", "eval_steps": 2}
    settings |= changes.pop("args", {})
    make_args = changes.pop("make_args", arguments)
    strategy, set_up = changes.pop("strategy", frameworks.BOTH), changes.pop("set_up", id)
    mixins = () if mixin is object else (mixin,)
    stock = stock_trainer(make_args(folder, **settings), type("S", (*mixins, base), {}), **changes)
    kind = type("Ours", (*mixins, Trainer, base), {})
    ours = our_trainer(make_args(folder, **settings), strategy, kind, **changes)
    for trainer in stock, ours:
        set_up(trainer)
        trainer.train()
    assert_same_history(ours, stock)
    assert_same(ours.parallel.state_dict().get(), stock.model.state_dict())
    return ours, stock


class Distilling:
    """Its loss is no mean that could be cut, and uses what the trainer has and a callback sets."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        with torch.no_grad():
            soft = self.teacher(**inputs).logits
        self.weights = self.weights.to(self.args.device)
        hard = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], self.weights)
        distance = (outputs.logits - soft).norm() / 20
        if model.training:
            self.log({"distance": distance.item()})
        loss = hard + self.alpha * distance / (1 + self.state.global_step)
        return (loss, outputs) if return_outputs else loss


def give_teacher(trainer):
    torch.manual_seed(5)
    trainer.teacher, trainer.alpha = llama().eval(), 0.5
    trainer.weights = torch.linspace(0.2, 3, models.VOCABULARY)
    trainer.add_callback(At("on_step_end", lambda step, *_: setattr(trainer, "alpha", step)))


@pytest.mark.parametrize("strategy", [frameworks.BOTH, Strategy(data=2, pipeline=2)], ids=str)
def test_an_overridden_compute_loss_runs_on_the_procs(our_trainer, tmp_path, strategy, capsys):
    ours, stock = assert_as_stock(
        our_trainer, tmp_path, Distilling, strategy=strategy, set_up=give_teacher
    )
    assert "gradient_accumulation_steps a multiple of 2" in capsys.readouterr().err
    found, expected = (each.predict(each.eval_dataset) for each in (ours, stock))
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


def focal(outputs, labels, num_items_in_batch):
    losses = F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).sum() / num_items_in_batch


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(llama(), config)


def clip():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2}
    text = sizes | {"vocab_size": models.VOCABULARY, "bos_token_id": 1, "eos_token_id": 2}
    vision = sizes | {"image_size": 8, "patch_size": 4}
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))


def with_images(items):
    ids = pad(items)["input_ids"]
    images = (ids[:, :3, None, None] * torch.arange(64).view(8, 8)).sin()
    return {"input_ids": ids, "pixel_values": images, "return_loss": True}


def flattened(items):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collate([{"input_ids": each["input_ids"].tolist()} for each in items])


@pytest.mark.parametrize(
    "changes",
    [
        {"compute_loss_func": focal},
        {"args": {"label_smoothing_factor": 0.1, "gradient_accumulation_steps": 1}},
        {"model_init": prompt_tuned},
        {"model_init": clip, "data_collator": with_images},
        {"model_init": lambda: llama(use_cache=False), "data_collator": flattened},
    ],
    ids=["compute_loss_func", "smoothing", "prompt tuning", "no labels", "ragged"],
)
def test_it_gives_the_stock_results(our_trainer, tmp_path, changes):
    ours, stock = assert_as_stock(our_trainer, tmp_path, **changes)
    if "args" in changes:  # with logits, the loss is computed in this process
        found, expected = (each.predict(each.eval_dataset) for each in (ours, stock))
        assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-4)


class TwoOptimizers:
    def create_optimizer(self, model=None):
        parameters = [*self.model.parameters()]
        self.optimizer = Combined(
            torch.optim.AdamW([p for p in parameters if p.dim() == 2], lr=1e-2, eps=1e-3),
            torch.optim.SGD([p for p in parameters if p.dim() < 2], lr=0.1, momentum=0.9),
        )
        return self.optimizer


def test_several_optimizers_train_and_resume(our_trainer, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    ours, stock = assert_as_stock(our_trainer, tmp_path, TwoOptimizers, args=saving)
    ours.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_same(ours.parallel.state_dict().get(), stock.model.state_dict())


def test_predict_with_generate_generates_on_the_procs(our_trainer, tmp_path):
    def t5():
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
        tokens = {"vocab_size": models.VOCABULARY, "decoder_start_token_id": 0}
        config = transformers.T5Config(dropout_rate=0, **sizes | tokens)
        return transformers.T5ForConditionalGeneration(config)

    def make_args(folder, **settings):
        settings |= {"predict_with_generate": True, "generation_max_length": 6}
        return arguments(folder, transformers.Seq2SeqTrainingArguments, **settings)

    def metrics(result):
        return {"tokens": float((result.predictions * range(result.predictions.shape[1])).sum())}

    changes = {"model_init": t5, "make_args": make_args, "compute_metrics": metrics}
    ours, stock = assert_as_stock(
        our_trainer, tmp_path, base=transformers.Seq2SeqTrainer, **changes
    )
    found, expected = (each.predict(each.eval_dataset, num_beams=2) for each in (ours, stock))
    assert (found.predictions == expected.predictions).all()
    assert not ours._remote.tensors._values  # no weight has come to this process
    stages = Strategy(data=2, pipeline=2)
    staged = our_trainer(make_args(tmp_path), stages, type(ours), model_init=t5)
    with pytest.raises(ValueError, match="an encoder-decoder cannot have a pipeline"):
        staged.train()


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda self: self.seen.append(1), "compute_loss changes self.seen"),
        (lambda self: self.optimizer, "have no self.optimizer"),
    ],
)
def test_a_loss_that_needs_the_script_is_refused(our_trainer, tmp_path, use, words):
    class Noting(Trainer):
        def compute_loss(self, model, inputs, **options):
            use(self)
            return super().compute_loss(model, inputs, **options)

    trainer = our_trainer(arguments(tmp_path), kind=Noting)
    trainer.seen = []
    with pytest.raises(ValueError, match=words):
        trainer.train()


@pytest.mark.parametrize("version", ["4.57.1", "5.22.2", "5.99.0.dev0"])
def test_another_release_is_refused_by_name(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(ImportError, match=f"does not work with transformers {version}"):
        require_supported("transformers")
