"""Embedding tables whose rows stay with their shard ranks, and are fetched as they are needed."""

import inspect
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from monarch.parallel._model.busy_timer import Stopwatch
from monarch.parallel._model.wrapper_tensor import WrapperTensor, as_parameter


class Table(WrapperTensor):
    rows: Tensor  # this rank's
    bounds: list[int]
    group: Any
    stopwatch: Stopwatch

    @staticmethod
    def over(name: str, rows: Tensor, bounds: list[int], group: Any, stopwatch: Stopwatch) -> Any:
        what = f"{name}, a sharded table that can only be looked up"
        table = Table.of(what, (bounds[-1], *rows.shape[1:]), rows.dtype, rows.device)
        table.rows, table.bounds, table.group, table.stopwatch = rows, bounds, group, stopwatch
        return as_parameter(table)

    @classmethod
    def handle(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Torch's own function then runs on a small table, of the rows that the ids name."""
        if name not in ("embedding", "embedding_bag"):
            return super().handle(name, function, args, kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        table = given["weight"]
        ids, positions = given["input"].unique(return_inverse=True)
        if (padding := given.get("padding_idx")) is not None:
            padding = next(iter((ids == padding % len(table)).nonzero().flatten().tolist()), None)
        small = {"input": positions.to(ids.dtype), "weight": table._fetch(ids.long())}
        return function(**given | small | {"padding_idx": padding, "sparse": False})

    def _fetch(self, ids: Tensor) -> Tensor:
        edges = torch.searchsorted(ids, ids.new_tensor(self.bounds)).tolist()
        if (edges[0], edges[-1]) != (0, len(ids)):
            stray = int(ids[0] if edges[0] else ids[-1])
            raise IndexError(f"{self.what.partition(',')[0]} has no row {stray}, of {len(self)}")
        asking = [end - first for first, end in itertools.pairwise(edges)]
        ones = [1] * len(asking)
        asked = self.exchange(torch.tensor(asking, device="cpu"), ones, ones).tolist()
        own = self.exchange(ids, asking, asked) - self.bounds[self.group.rank()]
        return _Fetch.apply(self.rows, own, asked, asking, self.exchange)  # type: ignore[no-untyped-call, no-any-return]

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with self.stopwatch.paused():
            dist.all_to_all_single(result, rows.contiguous(), received, sent, group=self.group)
        return result


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, own: Tensor, *route: Any) -> Tensor:
        asked, asking, exchange = route
        context.kept = own, rows.shape, route
        return exchange(rows[own], asked, asking)  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        own, shape, (asked, asking, exchange) = context.kept
        values = exchange(gradient, asking, asked)
        sparse = torch.sparse_coo_tensor(own[None], values, shape, check_invariants=False)
        return sparse, None, None, None, None
