"""TRL's trainers give their stock logs and weights on a mesh."""

import datasets
import models
import peft
import pytest
import torch
import transformers
import trl
from frameworks import (
    WORDS,
    At,
    assert_same,
    assert_same_history,
    save_with_tokenizer,
    texts,
)

import monarch.parallel.trl as ours
from monarch import testing
from monarch.actor import this_host
from monarch.parallel import Strategy

pytestmark = pytest.mark.slow
PRELOAD = [*models.PRELOAD, "monarch.parallel.trl"]


@pytest.fixture(scope="module")
def procs(spawn_for_module):
    return spawn_for_module({"procs": 4}, preload=PRELOAD)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_with_tokenizer(folder)
    return str(folder)


def data(columns, count):
    def sentences(seed):
        return ["".join(f"{WORDS[n]} " for n in each["input_ids"]) for each in texts(count, seed)]

    return datasets.Dataset.from_dict({c: sentences(count + n) for n, c in enumerate(columns)})


def make(module, kind, saved, folder, settings=(), lora=False, **others):
    columns = ["prompt", "completion"] if kind == "SFT" else ["prompt", "chosen", "rejected"]
    defaults = {"per_device_train_batch_size": 5, "per_device_eval_batch_size": 4, "max_steps": 4}
    defaults |= {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 2}
    defaults |= {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "bf16": False, "use_cpu": True}
    defaults |= {"disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    torch.manual_seed(0)
    return getattr(module, f"{kind}Trainer")(
        saved,
        args=getattr(trl, f"{kind}Config")(str(folder), **defaults | dict(settings)),
        train_dataset=data(columns, 23),
        eval_dataset=data(columns, 7),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None,
        **others,
    )


def assert_as_stock(trainer, stock):
    for line in (*trainer.state.log_history, *stock.state.log_history):
        line |= {key: value + 1 for key, value in line.items() if "rewards/" in key}  # near 0
        if line["step"] == 1:  # the model equals its reference, so rounding picks the winners
            line.pop("rewards/accuracies", None)
    assert_same_history(trainer, stock, 5e-4)
    assert_same(trainer.parallel.state_dict().get(), stock.model.state_dict())


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("SFT", {}),
        ("SFT", {"lora": True, "settings": {"packing": True, "max_length": 24}}),
        ("SFT", {"settings": {"padding_free": True, "max_length": None, "loss_type": "dft"}}),
        ("DPO", {}),
        ("DPO", {"lora": True}),
        ("DPO", {"settings": {"loss_type": ["sigmoid", "sft"]}}),
    ],
    ids=str,
)
def test_it_gives_the_stock_logs_and_weights(procs, saved, tmp_path, kind, changes):
    stock = make(trl, kind, saved, tmp_path / "stock", **changes)
    stock.train()
    mesh = {"strategy": Strategy(shard=2, tensor=2), "options": {"cluster": models.even(4)}}
    trainer = make(ours, kind, saved, tmp_path / "ours", procs=procs, **mesh, **changes)
    trainer.train()
    assert_as_stock(trainer, stock)
    trainer.save_model()
    trainer.close()
    if not changes.get("lora"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
        assert_same(loaded.state_dict(), stock.model.state_dict())


def test_it_evaluates_first_resumes_and_trains_again(procs, saved, tmp_path):
    def run(module, folder, **others):
        saving = {"save_strategy": "steps", "save_steps": 2}
        first = make(module, "SFT", saved, folder, saving, **others)
        loss = first.evaluate()["eval_loss"]
        first.train()
        getattr(first, "close", int)()
        second = make(module, "SFT", saved, folder, **others)
        second.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
        second.train()
        return loss, second

    expected, stock = run(trl, tmp_path / "stock")
    mesh = {"strategy": Strategy(data=2, pipeline=2), "options": {"cluster": models.even(4)}}
    loss, trainer = run(ours, tmp_path / "ours", procs=procs, **mesh)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert_as_stock(trainer, stock)
    trainer.close()


@pytest.mark.parametrize(("kind", "replicas"), [("SFT", 2), ("SFT", None), ("DPO", None)])
def test_it_gives_them_through_a_kill(saved, tmp_path, kind, replicas):
    stock = make(trl, kind, saved, tmp_path / "stock")
    stock.train()
    options = {"replicas": replicas, "per_host": {"procs": 2}, "cluster": models.even(2)}
    mesh = {"procs": this_host(), "strategy": Strategy(shard=2)}
    trainer = make(ours, kind, saved, tmp_path, options=options | {"preload": PRELOAD}, **mesh)

    def kill(step, *_):
        if step == 1:
            testing.kill(trainer.parallel.procs(0)[0])

    trainer.add_callback(At("on_step_end", kill))
    trainer.train()
    assert_as_stock(trainer, stock)
    trainer.close()
