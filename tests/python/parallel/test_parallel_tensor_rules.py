"""A function of a split tensor gives what it gives for the full one, on shards or by a gather."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._tensor_parallel.tensor import TPGroup, TPTensor

CPU = torch.device("cpu")


class ThreadGroup(TPGroup):
    """This group's two ranks are threads, which exchange tensors through a shared list."""

    def __init__(self, rank, table, barrier):
        super().__init__(None, rank, 2, BusyTimer(CPU))
        self._table = table
        self._barrier = barrier
        self.gathers = 0

    def on_gather(self, tensors):
        self.gathers += 1

    def _exchange(self, own):
        self._table[self.rank] = own.clone()
        self._barrier.wait()
        stacked = torch.stack(self._table)
        self._barrier.wait()
        return stacked

    def _all_reduce(self, tensor):
        tensor.copy_(self._exchange(tensor).sum(0))

    def _all_gather(self, gathered, own):
        gathered.copy_(self._exchange(own).flatten())


def heads(x, count=2):
    return x.view(2, 3, count, -1).transpose(1, 2)


def add_in_place(x, replicated):
    x = x.clone()
    x += replicated
    return x.relu_()


def assign(x, replicated):
    x = x.clone()
    x[..., :5] = replicated[..., :5]
    return x


# `x` is (2, 3, 24), split along its last dimension as three matrices. `w` is replicated.
ON_SHARDS = {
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
    "into replicated": lambda x, w: w.clone().add_(x),
    "other axes": lambda x, w: (
        heads(x[..., :8], 4)[:, :, :1].expand(2, 4, 4, 2) * x[:, :2, :8].view(2, 2, 4, 2)[:, :1]
    ),
    "unknown": lambda x, w: x.flip(-1).roll(1, -1),
}


@pytest.mark.parametrize(
    ("function", "gathers"),
    [pytest.param(f, False, id=name) for name, f in ON_SHARDS.items()]
    + [pytest.param(f, True, id=f"gathered {name}") for name, f in GATHERED.items()],
)
def test_a_split_tensor_gives_the_values_and_gradients_of_the_full_one(function, gathers):
    start = torch.randn(
        2, 2, 3, 24, dtype=torch.float64, generator=torch.Generator().manual_seed(0)
    )
    table, barrier = [None, None], threading.Barrier(2, timeout=10)

    def run(tp_group):
        x, w = (each.clone().requires_grad_() for each in start)
        given = x
        if tp_group:
            local = tp_group.shard_of(tp_group.copy_to_region(x), 2, 3)
            given = TPTensor.from_local(local, tp_group, 2, 3)
        result = function(given, w)
        result = tp_group.gather_outputs(result) if tp_group else result
        (result * torch.arange(result.numel()).view(result.shape).sin()).sum().backward()
        return result, x.grad, w.grad

    groups = [ThreadGroup(rank, table, barrier) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(run, groups):
            torch.testing.assert_close(found, run(None))
    assert bool(groups[0].gathers) == gathers
