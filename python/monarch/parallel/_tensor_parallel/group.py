"""This module has the collectives by which split tensors enter and leave a parallel region."""

from typing import Any

import torch
from torch import Tensor

from monarch._torch.c10d import all_gather_flat, reduce_scatter_flat
from monarch._torch.tensors import version_of
from monarch.parallel._model.busy_timer import BusyTimer


class NeedsGather(Exception):
    """A rule raises this if it cannot work on the shards in the case at hand."""


class SplitGroup:
    """This is a group whose ranks all run the same code on the same samples.

    As in Megatron-LM, the "region" is the code in which each rank computes only its own shard. A
    split axis consists of `repeats` equal runs. Each run has `parts` equal parts, of which this
    rank has `share`, from `first_part` on.
    """

    #: Whether it can make a seed for each rank, which needs real values.
    has_values = True

    def __init__(self, group: Any, rank: int, size: int, timer: BusyTimer) -> None:
        self.rank = self.first_part = rank
        self.size = self.parts = size
        self.share = 1
        #: Whether tensors stay split along their sequence, also from one block to the next.
        self.splits_sequence = False
        #: Whether a product's result must stay as it is, since recomputation will use it again.
        self.keeps_products = False
        self._group = group
        self._timer = timer
        #: For each tensor that has entered the region in this block: itself, its version, and what
        #: it has become.
        self._entered: list[tuple[Tensor, object, Tensor]] = []

    def local_size(self, size: int) -> int:
        return size // self.parts * self.share

    def shard_of(self, full: Tensor, axis: int, repeats: int) -> Tensor:
        """Returns this rank's shard of a full tensor."""
        axis %= full.dim()
        if full.shape[axis] % (repeats * self.parts):
            raise NeedsGather
        run = full.shape[axis] // repeats
        first, size = run // self.parts * self.first_part, self.local_size(run)
        if repeats == 1:
            return full.narrow(axis, first, size)
        runs = full.unflatten(axis, (repeats, run))  # type: ignore[no-untyped-call]
        return runs.narrow(axis + 1, first, size).flatten(axis, axis + 1)  # type: ignore[no-any-return]

    def copy_to_region(self, replicated: Tensor) -> Tensor:
        """Passes on a tensor that all ranks have, and sums their gradients for it."""
        if not (replicated.requires_grad and torch.is_grad_enabled()):
            return replicated
        return self._once(replicated, replicated, _CopyToRegion.apply, self)

    def gather_to_region(self, local: Tensor, axis: int, repeats: int) -> Tensor:
        """Gathers the shards for code in the region, and gives each its sum of the gradients."""
        return self._once(local, local, _GatherToRegion.apply, self, axis, repeats)

    def reduce_from_region(self, partial: Tensor) -> Tensor:
        """Sums the ranks' partial results in place.

        Autograd needs no record of that, since each term's gradient is that of the sum.
        """
        partial = partial.clone() if self.keeps_products else partial
        partial = partial.contiguous()
        self._all_reduce(partial.detach())
        return partial

    def scatter_from_region(self, partial: Tensor, axis: int, repeats: int) -> Tensor:
        """Returns this rank's shard of the sum of the partial results."""
        return _ReduceScatter.apply(partial, self, axis, repeats)  # type: ignore[no-untyped-call, no-any-return]

    def gather_from_region(self, local: Tensor, axis: int, repeats: int) -> Tensor:
        """Gathers the shards for code that all ranks run alike."""
        return _AllGather.apply(local, self, axis, repeats)  # type: ignore[no-untyped-call, no-any-return]

    def clear_cache(self) -> None:
        """Call it after each block, also after one that recomputation has cut short."""
        self._entered.clear()

    def _once(self, tensor: Tensor, memory: Tensor, function: Any, *args: Any) -> Tensor:
        """The query, key and value have one input, which then needs only one collective."""
        version = function, version_of(memory)
        needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
        for source, its_version, result in self._entered:
            if source is tensor and (its_version, result.requires_grad) == (
                version,
                needs_gradient,
            ):
                return result
        made: Tensor = function(tensor, *args)
        self._entered.append((tensor, version, made))
        return made

    def _gathered(self, local: Tensor, axis: int, repeats: int) -> Tensor:
        gathered = local.new_empty(self.size, *local.shape)
        self._all_gather(gathered.view(-1), local.contiguous().view(-1))
        shape = list(local.shape)
        shape[axis] *= self.size
        full = local.new_empty(shape)
        pieces = gathered.unflatten(axis + 1, (repeats, local.shape[axis] // repeats))  # type: ignore[no-untyped-call]
        pieces = pieces.movedim(0, axis + 1)
        full.view(pieces.shape).copy_(pieces)
        return full

    def _scattered(self, full: Tensor, axis: int, repeats: int) -> Tensor:
        shape = list(full.shape)
        shape[axis] //= self.size
        local = full.new_empty(shape)
        pieces = full.unflatten(axis, (repeats, self.size, shape[axis] // repeats))  # type: ignore[no-untyped-call]
        self._reduce_scatter(local.view(-1), pieces.movedim(axis + 1, 0).contiguous().view(-1))
        return local

    def _all_reduce(self, tensor: Tensor) -> None:
        with self._timer.paused():
            torch.distributed.all_reduce(tensor, group=self._group)

    def _all_gather(self, gathered: Tensor, own: Tensor) -> None:
        with self._timer.paused():
            all_gather_flat(self._group, gathered, own).wait()

    def _reduce_scatter(self, own: Tensor, partial: Tensor) -> None:
        with self._timer.paused():
            reduce_scatter_flat(self._group, own, partial).wait()


class _CopyToRegion(torch.autograd.Function):
    """This is the identity in the forward pass, and an all-reduce in the backward pass."""

    @staticmethod
    def forward(context: Any, full: Tensor, group: SplitGroup) -> Tensor:
        context.group = group
        return full.view_as(full)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.reduce_from_region(
            gradient.clone(memory_format=torch.contiguous_format)
        ), None


class _AllGather(torch.autograd.Function):
    """This gathers the shards in the forward pass, and takes this rank's in the backward pass."""

    @staticmethod
    def forward(context: Any, local: Tensor, group: SplitGroup, *layout: int) -> Tensor:
        context.group, context.layout = group, layout
        return group._gathered(local, *layout)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return context.group.shard_of(gradient, *context.layout).contiguous(), None, None, None


class _GatherToRegion(_AllGather):
    """This is an all-gather whose backward pass is a reduce-scatter."""

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return context.group._scattered(gradient, *context.layout), None, None, None


class _ReduceScatter(torch.autograd.Function):
    """This is a reduce-scatter whose backward pass is an all-gather."""

    @staticmethod
    def forward(context: Any, partial: Tensor, group: SplitGroup, *layout: int) -> Tensor:
        context.group, context.layout = group, layout
        return group._scattered(partial, *layout)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return context.group._gathered(gradient, *context.layout), None, None, None
