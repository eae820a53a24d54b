"""This module sends rows of a tensor from each rank of a group to each other, with gradients."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from monarch.parallel._model.busy_timer import BusyTimer


class AllToAll:
    """An `AllToAll` exchanges rows within one group. All of its ranks make the same calls."""

    def __init__(self, group: Any, rank: int, size: int, timer: BusyTimer) -> None:
        self.group = group
        self.rank = rank
        self.size = size
        self.timer = timer

    def counts(self, sent: Sequence[int]) -> list[int]:
        """Tells each rank a number, and returns the one that each has told this rank."""
        ones = [1] * self.size
        return self.exchange(torch.tensor(sent, device="cpu"), ones, ones).tolist()

    def __call__(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Sends so many rows to each rank in turn, and returns those of all ranks, in order."""
        return _Exchange.apply(rows, self, sent, received)  # type: ignore[no-untyped-call, no-any-return]

    def exchange(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Does what a call does, but outside of autograd."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with self.timer.paused():
            dist.all_to_all_single(result, rows.contiguous(), [*received], [*sent], self.group)
        return result


class _Exchange(torch.autograd.Function):
    """The backward pass of an all-to-all sends the gradients back the way that the rows came."""

    @staticmethod
    def forward(context: Any, rows: Tensor, all_to_all: AllToAll, *counts: Any) -> Tensor:
        context.route = all_to_all, counts
        return all_to_all.exchange(rows, *counts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        all_to_all, (sent, received) = context.route
        return all_to_all.exchange(gradient, received, sent), None, None, None
