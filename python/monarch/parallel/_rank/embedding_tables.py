"""This module shards embedding tables. Rows stay with their ranks, and are fetched when needed."""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor

from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._model.wrapper_tensor import WrapperTensor, as_parameter


class ShardedTable(WrapperTensor):
    """This takes the place of an embedding's weight. All shard ranks look it up together."""

    weight_name: str
    #: This rank's rows.
    rows: Tensor
    #: Where each rank's rows begin, and where the last one's end.
    bounds: list[int]
    all_to_all: AllToAll

    @staticmethod
    def from_local(name: str, rows: Tensor, bounds: list[int], all_to_all: AllToAll) -> Any:
        description = f"{name}, a sharded table that can only be looked up"
        table = ShardedTable.of(description, (bounds[-1], *rows.shape[1:]), rows.dtype, rows.device)
        table.weight_name = name
        table.rows = rows
        table.bounds = bounds
        table.all_to_all = all_to_all
        return as_parameter(table)

    @classmethod
    def handle(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Fetches the rows that the ids name, and runs torch's own lookup on that small table."""
        if name not in ("embedding", "embedding_bag"):
            return super().handle(name, function, args, kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        table = given["weight"]
        ids, positions = given["input"].unique(return_inverse=True)
        if (padding := given.get("padding_idx")) is not None:
            matches = (ids == padding % len(table)).nonzero().flatten().tolist()
            padding = matches[0] if matches else None
        small = {"input": positions.to(ids.dtype), "weight": table._fetch(ids.long())}
        return function(**given | small | {"padding_idx": padding, "sparse": False})

    def _fetch(self, ids: Tensor) -> Tensor:
        """Returns the rows with these ids, which are sorted and distinct."""
        edges = torch.searchsorted(ids, ids.new_tensor(self.bounds)).tolist()
        if (edges[0], edges[-1]) != (0, len(ids)):
            out_of_range = int(ids[0] if edges[0] else ids[-1])
            raise IndexError(f"{self.weight_name} has no row {out_of_range}, of {len(self)}")
        # This rank asks each other for `asking` rows, and is asked by each for `asked`.
        asking = [end - first for first, end in itertools.pairwise(edges)]
        asked, exchange = self.all_to_all.counts(asking), self.all_to_all.exchange
        own = exchange(ids, asking, asked) - self.bounds[self.all_to_all.rank]
        return _Fetch.apply(self.rows, own, asked, asking, exchange)  # type: ignore[no-untyped-call, no-any-return]


class _Fetch(torch.autograd.Function):
    """This sends rows to the ranks that have asked for them, and takes their gradients back."""

    @staticmethod
    def forward(context: Any, rows: Tensor, own: Tensor, *route: Any) -> Tensor:
        asked, asking, all_to_all = route
        context.kept = own, rows.shape, route
        return all_to_all(rows[own], asked, asking)  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        own, shape, (asked, asking, all_to_all) = context.kept
        values = all_to_all(gradient, asking, asked)
        sparse = torch.sparse_coo_tensor(own[None], values, shape, check_invariants=False)
        return sparse, None, None, None, None
