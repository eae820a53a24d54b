"""This module has small models as users write them, and trains them in one process to compare."""

import gc
import math
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

from monarch.parallel import Cluster, Device, Link, Strategy, parallelize

PRELOAD = ["torch", "monarch.parallel", "transformers.models.llama.modeling_llama"]
VOCABULARY = 40


def even(procs, memory=1e9):
    """Declares a cluster of equal devices, which saves a test the measuring and its noise."""
    device = Device("CPU", memory, 5e10, 1e10, is_gpu=False, overhead=5e-6)
    return Cluster([device] * procs, Link(4e9), Link(1e9))


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.width = heads, width
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("mask", torch.ones(64, 64).tril().view(1, 1, 64, 64), persistent=False)

    def forward(self, x):
        rows, length, width = x.size()
        q, k, v = (
            each.view(rows, length, self.heads, width // self.heads).transpose(1, 2)
            for each in self.qkv(x).split(self.width, dim=2)
        )
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        scores = scores.masked_fill(self.mask[:, :, :length, :length] == 0, -math.inf)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).contiguous().view(x.shape))


class Layer(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = Attention(width, 4)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(dropout), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, width=16, layers=4, dropout=0.0):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(64, width)
        self.layers = nn.ModuleList(Layer(width, dropout) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.2)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def llama(**changes):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "initializer_range": 0.2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes | heads | tokens | changes)
    )


class DLRM(nn.Module):
    ROWS = 203, 5, 3, 64

    def __init__(self):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(6, 16), nn.ReLU(inplace=True), nn.Linear(16, 8))
        self.tables = nn.ModuleList(
            nn.EmbeddingBag(rows, 8, mode=mode, sparse=True, padding_idx=0)
            for rows, mode in zip(self.ROWS, ["sum", "mean", "sum", "sum"], strict=True)
        )
        self.top = nn.Sequential(nn.Linear(33, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, dense, ids):
        features = [self.bottom(dense)]
        features += [table(ids[:, number]) for number, table in enumerate(self.tables)]
        stacked = torch.stack(features, 1)
        products = (stacked @ stacked.transpose(1, 2)).flatten(1) / 8
        return self.top(torch.cat([features[0], products], 1)).squeeze(1)


class Gate(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x, *, gain):
        gate, value = self.up(x).chunk(2, -1)
        return {"out": self.down(F.silu(gate) * value) * gain, "energy": value.square().mean(-1)}


class Irregular(nn.Module):
    """This model has unequal blocks, code between them and a long skip connection.

    Its weights include ones that are tied, frozen, scalar, unused and used twice.
    """

    def __init__(self):
        super().__init__()
        self.stem, self.frozen = nn.Conv1d(3, 16, 3, padding=1), nn.Linear(16, 16)
        self.frozen.requires_grad_(False)
        self.offset, self.scale = nn.Parameter(torch.randn(16)), nn.Parameter(torch.tensor(0.5))
        self.encoder = nn.TransformerEncoderLayer(16, 4, 24, dropout=0, batch_first=True)
        self.gates = nn.ModuleList([Gate(16, 8), Gate(16, 60), Gate(16, 7)])
        self.twice, self.unused = nn.LayerNorm(16), nn.Linear(4, 4)
        self.mixer = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 16))
        self.memory, self.head = nn.GRU(16, 16, batch_first=True), nn.Linear(16, 16)
        self.head.weight = self.frozen.weight = nn.Parameter(torch.randn(16, 16) / 4, False)
        self.register_buffer("shift", torch.randn(16), persistent=False)
        self.noise = torch.randn(16)

    def forward(self, signal, gain=None, bonus=1.0):
        early = self.stem(signal).transpose(1, 2) + self.offset
        x = self.encoder(self.twice(self.frozen(early) + self.shift))
        energies = torch.zeros(len(x), len(self.gates), device=x.device)
        for number, gate in enumerate(self.gates):
            result = gate(x, gain=gain[:, None, None])
            x = x + self.scale * result["out"]
            x += self.noise.to(x.device)
            energies[:, number] = result["energy"].mean(1)
        x = self.memory(self.twice(x + self.mixer(x)) + early)[0]
        return (self.head(x[:, -1]) + self.offset).sum(-1) * bonus + energies.sum(1)


def token_loss(logits, targets):
    total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
    return total, (targets != -100).sum()


def tokens(rows, length, generator):
    """Returns rows that are padded on the right, of which the third has nothing to predict."""
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=generator)
    lengths = torch.randint(2, length + 1, (rows, 1), generator=generator)
    mask = torch.arange(length) < lengths
    labels = ids.masked_fill(~mask, -100)
    labels[2:3] = -100
    return ids * mask, mask.long(), labels


def gpt_batch(rows, length, generator):
    ids, _, labels = tokens(rows, length, generator)
    return ids[:, :-1], labels[:, 1:]


def llama_batch(rows, length, generator):
    ids, mask, labels = tokens(rows, length, generator)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}, None


def causal_batch(rows, length, generator):
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator)
    return {"input_ids": ids, "labels": ids}, None


def dlrm_batch(rows, length, generator):
    ids = [torch.randint(size, (rows, length), generator=generator) for size in DLRM.ROWS]
    dense = torch.randn(rows, 6, generator=generator)
    return (dense, torch.stack(ids, 1)), (dense[:, 0] > 0).float()


def irregular_batch(rows, length, generator):
    signal = torch.randn(rows, 3, length, generator=generator)
    x = {"signal": signal, "gain": torch.rand(rows, generator=generator), "bonus": 0.5}
    return x, signal.mean((1, 2))


def adamw(params):
    """Uses a large epsilon, or else rounding would decide the sign where a gradient is zero."""
    groups = [
        {"params": [p for name, p in params.items() if "bias" not in name], "weight_decay": 0.1},
        {"params": [p for name, p in params.items() if "bias" in name], "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)


def sparse_and_dense(params):
    return [
        torch.optim.Adagrad([p for n, p in params.items() if "tables" in n], lr=0.1, eps=1e-3),
        torch.optim.SGD([p for n, p in params.items() if "tables" not in n], 0.1, momentum=0.9),
    ]


def decay(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)


@dataclass
class Case:
    build: object
    batch: object
    options: dict = field(default_factory=dict)

    def batches(self, count, rows=11):
        """Returns batches of which the first is the largest. Some have fewer rows than procs."""
        generator = torch.Generator().manual_seed(1)
        shapes = [(rows, 9), (rows - 4, 6), (3, 8)]
        return [self.batch(*shapes[step % 3], generator) for step in range(count)]

    def start(self, procs, strategy, rows=11, **changes):
        options = {"cluster": even(len(procs)), "sample": self.batches(1, rows)[0]}
        return parallelize(self.build, procs, strategy=strategy, **options | self.options | changes)

    def alone(self, **changes):
        return Alone(self.build, **self.options | changes)


CASES = {
    "gpt": Case(
        GPT, gpt_batch, {"optimizer": adamw, "loss": token_loss, "scheduler": decay, "clip": 0.5}
    ),
    "llama": Case(llama, llama_batch, {"optimizer": adamw}),
    "dlrm": Case(
        DLRM,
        dlrm_batch,
        {"optimizer": sparse_and_dense, "loss": F.binary_cross_entropy_with_logits},
    ),
    "irregular": Case(Irregular, irregular_batch, {"optimizer": adamw, "loss": F.mse_loss}),
}


TOKENS = torch.zeros(16, 64, dtype=torch.int64)


def planning_job():
    """Returns arguments for `plan`, with a model that is large enough for the cluster to matter."""
    return {
        "build_model": lambda: GPT(width=256, layers=4),
        "sample": (TOKENS, TOKENS),
        "optimizer": adamw,
        "loss": token_loss,
        "strategy": Strategy.auto(tensor=1),
    }


class Named(list):
    def __init__(self, model):
        super().__init__(model.parameters())
        self.items = model.named_parameters


class Alone:
    """This is the ordinary training loop in this process, with which a trainer must agree."""

    def __init__(self, build, optimizer=None, loss=None, scheduler=None, clip=None, seed=0):
        torch.manual_seed(seed)
        self.model, self._loss, self._clip = build(), loss, clip
        made = optimizer(Named(self.model)) if optimizer else []
        self._optimizers = made if isinstance(made, list) else [made]
        self._schedulers = [scheduler(each) for each in self._optimizers] if scheduler else []

    def call(self, x):
        if isinstance(x, dict):
            return self.model(**x)
        return self.model(*x) if isinstance(x, tuple) else self.model(x)

    @torch.no_grad()
    def infer(self, x):
        result = self.call(x)
        if hasattr(result, "logits"):  # without the cache
            return type(result)(
                loss=result.loss, logits=result.logits, hidden_states=result.hidden_states
            )
        return result

    def loss(self, x, y=None):
        value = self._loss(self.call(x), y) if self._loss else self.call(x).loss
        return value[0] / value[1] if isinstance(value, tuple) else value

    def step(self, x, y=None):
        self.model.zero_grad()
        (loss := self.loss(x, y)).backward()
        if self._clip:
            self.norm = nn.utils.clip_grad_norm_(self.model.parameters(), self._clip).item()
        with torch.sparse.check_sparse_tensor_invariants(False):
            for each in (*self._optimizers, *self._schedulers):
                each.step()
        return loss.item()


def weights_held():
    """Runs in a proc, and returns the bytes that its trainers have of each weight."""
    from monarch.parallel._rank.partition import ModelPartition

    partitions = [each for each in gc.get_objects() if type(each) is ModelPartition]
    return {
        n: t.untyped_storage().nbytes()
        for partition in partitions
        for n, t in vars(partition).get("shards", {}).items()
    }


def assert_same_weights(trainer, alone, tolerance=2e-5):
    weights, expected = trainer.state_dict().get(), alone.model.state_dict()
    assert list(weights) == list(expected)
    torch.testing.assert_close(weights, dict(expected), rtol=0, atol=tolerance)


def assert_same_steps(trainer, alone, batches):
    losses = [trainer.step(*batch) for batch in batches]
    expected = [alone.step(*batch) for batch in batches]
    torch.testing.assert_close([each.get() for each in losses], expected, rtol=2e-5, atol=1e-6)
