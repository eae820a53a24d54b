"""This module has the model of the parallel benchmarks: a GPT, in a shape for each load."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY = 256
HEAD_WIDTH = 32


class Embedding(nn.Module):
    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)

    def forward(self, ids: Tensor) -> Tensor:
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        heads = (
            each(x).view(*x.shape[:2], -1, HEAD_WIDTH).transpose(1, 2)
            for each in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(width), Attention(width)
        self.norm2 = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


@dataclass(frozen=True)
class Job:
    """A job is the shape of a GPT and of its batch."""

    layers: int
    width: int
    rows: int
    length: int

    def build(self) -> nn.Sequential:
        blocks = OrderedDict(embedding=Embedding(self.length, self.width))
        blocks |= {f"layer{number}": Layer(self.width) for number in range(self.layers)}
        blocks |= {"norm": nn.LayerNorm(self.width), "head": nn.Linear(self.width, VOCABULARY)}
        return nn.Sequential(blocks)

    def batch(self) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(1)
        ids = torch.randint(VOCABULARY, (self.rows, self.length + 1), generator=generator)
        return ids[:, :-1].contiguous(), ids[:, 1:].contiguous()


JOBS = {
    "activations": Job(layers=4, width=128, rows=32, length=128),
    "state": Job(layers=6, width=512, rows=4, length=16),
}


def loss(output: Any, targets: Tensor) -> Tensor:
    logits = output if isinstance(output, Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def optimizer(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr=1e-5)
