"""These helpers and fixtures run Hugging Face's and Lightning's trainers, on a mesh and alone."""

import functools
import sys

import cloudpickle
import lightning
import models
import peft
import pytest
import tokenizers
import torch
import transformers
from hosts import PATIENCE_S
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from monarch.actor import Actor, endpoint, this_host
from monarch.parallel import Strategy, split
from monarch.parallel.transformers import Trainer
from monarch.spmd import setup_torch_elastic_env

cloudpickle.register_pickle_by_value(sys.modules[__name__])

BOTH = Strategy(shard=2, tensor=2)


llama = functools.partial(models.llama, num_hidden_layers=2)


@pytest.fixture(scope="module")
def procs():
    preload = [*models.PRELOAD, "monarch.distributed", "lightning", "peft"]
    mesh = this_host().spawn_procs({"procs": 4}, preload=preload)
    yield mesh
    mesh.stop().get(timeout=PATIENCE_S)


def assert_same(weights, expected):
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=2e-5)


WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, models.VOCABULARY))]


def save_with_tokenizer(folder):
    """Saves a small Llama, and a tokenizer for `WORDS` whose chats end each turn with <eos>."""
    torch.manual_seed(0)
    llama(eos_token_id=1).save_pretrained(folder)
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for each in messages %}{{ each.content }} <eos> {% endfor %}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>", chat_template=template
    ).save_pretrained(folder)


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 10, (count,), generator=generator).tolist()
    return [
        {"input_ids": torch.randint(1, models.VOCABULARY, (length,), generator=generator)}
        for length in lengths
    ]


def pad(items):
    ids = nn.utils.rnn.pad_sequence([each["input_ids"] for each in items], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def lora():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    batches = {"per_device_train_batch_size": 5, "per_device_eval_batch_size": 4, "max_steps": 3}
    optimizer = {"learning_rate": 1e-2, "adam_epsilon": 1e-3, "weight_decay": 0.1}
    quiet = {"use_cpu": True, "disable_tqdm": True, "logging_steps": 1, "save_strategy": "no"}
    return kind(str(folder), **batches | optimizer | quiet | changes)


def stock_trainer(args, kind=transformers.Trainer, **changes):
    data = {"train_dataset": texts(23, 0), "eval_dataset": texts(7, 1), "data_collator": pad}
    return kind(**{"model_init": llama, "args": args} | data | changes)


@pytest.fixture
def our_trainer(procs):
    made = []

    def make(args, strategy=BOTH, kind=Trainer, **changes):
        own = {"procs": procs, "strategy": strategy, "options": {"cluster": models.even(4)}}
        made.append(stock_trainer(args, kind, **own | changes))
        return made[-1]

    yield make
    for each in made:
        each.close()


def history(trainer):
    """All that was logged, but for times."""
    return [
        {key: value for key, value in line.items() if not key.endswith(("time", "per_second"))}
        for line in trainer.state.log_history
    ]


def assert_same_history(ours, stock, tolerance=1e-4):
    torch.testing.assert_close(history(ours), history(stock), rtol=tolerance, atol=0)


class At(transformers.TrainerCallback):
    """Calls `action(step, model, optimizer)` at one event, and keeps what it gives."""

    def __init__(self, event, action):
        self.results = []

        def call(args, state, control, model, optimizer, **others):
            self.results.append(action(state.global_step, model, optimizer))

        setattr(self, event, call)


def pretrained(model, folder):
    model.save_pretrained(folder)
    kind = type(model)
    return lambda: kind.from_pretrained(folder)


class Scaled(torch.optim.Optimizer):
    """It keeps an argument as an attribute, and changes one of its own settings."""

    def __init__(self, params, lr, scale=1):
        super().__init__(params, {"lr": lr, "weight_decay": 0, "steps": 0})
        self.scale = scale

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["steps"] += 1
            for each in (each for each in group["params"] if each.grad is not None):
                change = self.scale * each.grad + group["weight_decay"] * each
                each.sub_(change, alpha=group["lr"] / group["steps"])


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


@pytest.fixture(scope="module")
def on_ranks(procs):
    setup_torch_elastic_env(procs)
    runners = procs.spawn("runners", Runner)
    return lambda *call: [*runners.run.call(*call).get(timeout=PATIENCE_S).values()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Language(lightning.LightningModule):
    def __init__(self, build):
        super().__init__()
        torch.manual_seed(0)
        self.model, self.losses, self.norms = build(), [], []

    def configure_model(self):
        if self.device_mesh is not None:
            split(self.model, self.device_mesh, sample=torch.ones(2, 8, dtype=torch.long))

    def training_step(self, ids):
        output = self.model(ids[:, :-1])
        loss = F.cross_entropy(getattr(output, "logits", output).mT, ids[:, 1:])
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def validation_step(self, ids):
        self.model(ids)

    def on_before_optimizer_step(self, optimizer):
        norm = nn.utils.get_total_norm([p.grad for p in self.parameters() if p.requires_grad])
        self.norms.append(whole(norm).item())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2, eps=1e-3)


def fit(build, strategy, folder, epochs=2, resume=None):
    """`strategy` makes one, and is None in one process."""
    ids = torch.randint(1, models.VOCABULARY, (16, 9), generator=torch.Generator().manual_seed(1))
    module = Language(build)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=4 if strategy else 1,
        strategy=strategy(process_group_backend="monarch") if strategy else "auto",
        max_epochs=epochs,
        gradient_clip_val=0.25,
        use_distributed_sampler=False,
        limit_val_batches=1,
        barebones=True,
    )

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            shares = trainer.distributed_sampler_kwargs or {"num_replicas": 1, "rank": 0}
            sampler = torch.utils.data.DistributedSampler(ids, shuffle=False, **shares)
            return torch.utils.data.DataLoader(ids, 8 // shares["num_replicas"], sampler=sampler)

        val_dataloader = train_dataloader

    trainer.fit(module, Data(), ckpt_path=resume)
    trainer.save_checkpoint(folder / "last")
    weights = {name: whole(each) for name, each in module.model.state_dict().items()}
    if trainer.is_global_zero and hasattr(module.model, "save_pretrained"):
        module.model.save_pretrained(folder / "saved", state_dict=dict(weights))
    shares = {
        name: each.to_local().numel() / each.numel()
        for name, each in module.model.named_parameters()
        if isinstance(each, DTensor) and each.dim() == 2 and "layers" in name
    }
    return {"losses": module.losses, "norms": module.norms, "weights": weights, "shares": shares}


def assert_same_fit(ranks, alone, first=0):
    assert min(alone["norms"]) > 0.25
    for each in ranks:
        assert each["losses"] == pytest.approx(alone["losses"][first:], rel=2e-5)
        assert each["norms"] == pytest.approx(alone["norms"][first:], rel=1e-4)
        assert_same(each["weights"], alone["weights"])


def model_parallel(shard, tensor, **options):
    return functools.partial(ModelParallelStrategy, shard, tensor, **options)
