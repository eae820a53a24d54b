"""Building on the meta device, and the rules for split tensors, each against plain torch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._model.busy_timer import Stopwatch
from monarch.parallel._tensor_parallel import rules  # noqa: F401
from monarch.parallel._tensor_parallel.tensor import TPGroup, TPTensor, part_of

CPU = torch.device("cpu")


class Initialisers(nn.Module):
    def __init__(self):
        super().__init__()
        self.rejecting = nn.Linear(33, 701)
        nn.init.trunc_normal_(self.rejecting.weight, std=1)
        self.streamed = nn.Embedding(300_007, 7)
        self.halves = nn.Embedding(120_001, 9, dtype=torch.bfloat16)
        self.padded = nn.Embedding(10, 4, padding_idx=2)
        self.generator = torch.Generator().manual_seed(5)
        self.own = nn.Parameter(torch.randn(5, 3, generator=self.generator).t_())
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.reseeded = nn.Linear(3, 3)
        self.copied = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2
        )
        self.orthogonal = nn.Linear(8, 8)
        nn.init.orthogonal_(self.orthogonal.weight)
        self.orthogonal.bias.data = torch.tensor([1.0] * 8)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))
        self.converted = nn.Conv2d(3, 4, 3).to(torch.float16, memory_format=torch.channels_last)
        self.called = nn.BatchNorm1d(3)
        self.called(torch.randn(4, 3))
        self.rates = torch.rand(3).tolist()
        self.register_buffer("array", torch.from_numpy(numpy.random.rand(4)), persistent=False)
        self.last = nn.LSTM(4, int(torch.randint(3, 9, ())))


def test_any_tensor_of_a_deferred_model_has_its_bits_in_any_order():
    whole, deferred = (
        DeferredModel(Initialisers, 3, deferred=False).model,
        DeferredModel(Initialisers, 3),
    )
    expected = dict(whole.named_parameters()) | dict(whole.named_buffers())
    found = dict(deferred.model.named_parameters()) | dict(deferred.model.named_buffers())
    assert found.keys() == expected.keys() and deferred.model.rates == whole.rates
    assert torch.equal(deferred.model.generator.get_state(), whole.generator.get_state())
    for name in reversed(found):
        assert torch.equal(deferred.whole(found[name], CPU), expected[name]), name
    assert max(len(rows) for _, rows in deferred.rows(found["streamed.weight"])) < 150_000


class Threads(TPGroup):
    def __init__(self, rank, table, barrier):
        super().__init__(None, rank, 2, Stopwatch(CPU))
        self._table, self._barrier, self.gathers = table, barrier, 0

    def note(self, event, subject):
        self.gathers += event == "gather"

    def _everyones(self, own):
        self._table[self.rank] = own.clone()
        self._barrier.wait()
        everyones = torch.stack(self._table)
        self._barrier.wait()
        return everyones

    def _all_reduce(self, tensor):
        tensor.copy_(self._everyones(tensor).sum(0))

    def _all_gather(self, parts, own):
        parts.copy_(self._everyones(own).flatten())


def heads(x, count=2):
    return x.view(2, 3, count, -1).transpose(1, 2)


def add_in_place(x, whole):
    x = x.clone()
    x += whole
    return x.relu_()


def assign(x, whole):
    x = x.clone()
    x[..., :5] = whole[..., :5]
    return x


# `x` is (2, 3, 24), split along its last dimension as three matrices. `w` is whole, of that shape.
ON_PARTS = {
    "pointwise": lambda x, w: torch.where(w > 0, F.silu(x) * w, 2 - x / w[:1, :, :1].exp()),
    "in place": add_in_place,
    "split": lambda x, w: torch.mul(*x.split([8, 16], -1)[1].chunk(2, 2)),
    "slices": lambda x, w: x[..., 8:16][1, None, :, :] + x[:1, :, 16:],
    "unbind": lambda x, w: sum(x.view(2, 3, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind()),
    "flatten": lambda x, w: (
        heads(x[..., :8]).flatten(0, 1).mT.reshape(2, 8, 3).unsqueeze(0).squeeze()
    ),
    "attention": lambda x, w: F.scaled_dot_product_attention(
        heads(x[..., :8], 4),
        heads(x[..., 8:16], 2)[..., :2],
        heads(x[..., 16:], 2),
        w[0, :, :3],
        enable_gqa=True,
    ),
    "bias by head": lambda x, w: (heads(x[..., :8]) @ heads(x[..., 8:16]).mT + w[:, :, :3]).softmax(
        -1
    ),
    "einsum": lambda x, w: torch.einsum("bhtd,bsd->htsb", heads(x[..., :8]), w[..., :4]),
    "repeat": lambda x, w: (
        heads(x[..., :8]).repeat_interleave(2, 1)[:, :, None].expand(2, 4, 2, 3, 4)
    ),
    "join": lambda x, w: torch.stack([torch.cat([x, w], 1), torch.cat([w, x], -2)], -1),
    "norm": lambda x, w: F.layer_norm(heads(x[..., :8]), [4], w[0, 0, :4]).amax(0),
    "mean": lambda x, w: x * x.square().mean(-1, keepdim=True).rsqrt() + x.sum((0, 1)),
    "row": lambda x, w: F.linear(x, w[0], w[1, :, 0]),
    "shared matrix": lambda x, w: heads(x[..., :8]) @ w[0, :, :4].T,
}
GATHERED = {
    "softmax": lambda x, w: x.softmax(-1),
    "norm": lambda x, w: F.layer_norm(x, [24]),
    "odd slice": lambda x, w: x[..., 3:11],
    "odd heads": lambda x, w: heads(x, 8),
    "cat": lambda x, w: torch.cat([x, w], -1),
    "assign": assign,
    "into whole": lambda x, w: w.clone().add_(x),
    "other axes": lambda x, w: (
        heads(x[..., :8], 4)[:, :, :1].expand(2, 4, 4, 2) * x[:, :2, :8].view(2, 2, 4, 2)[:, :1]
    ),
    "unknown": lambda x, w: x.flip(-1).roll(1, -1),
}


@pytest.mark.parametrize(
    ("function", "gathers"),
    [pytest.param(f, False, id=name) for name, f in ON_PARTS.items()]
    + [pytest.param(f, True, id=f"gathered {name}") for name, f in GATHERED.items()],
)
def test_a_split_tensor_gives_the_values_and_gradients_of_the_whole(function, gathers):
    start = torch.randn(
        2, 2, 3, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    table, barrier = [None, None], threading.Barrier(2, timeout=10)

    def run(tp_group):
        x, w = (each.clone().requires_grad_() for each in start)
        given = (
            TPTensor.around(part_of(tp_group.enter(x), tp_group, 2, 3), tp_group, 2, 3)
            if tp_group
            else x
        )
        result = function(given, w)
        result = tp_group.leave(result) if tp_group else result
        (result * torch.arange(result.numel()).view(result.shape).sin()).sum().backward()
        return result, x.grad, w.grad

    teams = [Threads(rank, table, barrier) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(run, teams):
            torch.testing.assert_close(found, run(None))
    assert bool(teams[0].gathers) == gathers
