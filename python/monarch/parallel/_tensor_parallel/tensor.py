"""This module defines `TPTensor`, a tensor of which each rank of a group has one shard.

A `TPTensor` shows the full shape, so the model's own arithmetic with heads and sizes stays right.
The module `rules` says which functions can work on the shards. Any other function is given the full
tensor, by an all-gather.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monarch._torch import pytree
from monarch._torch.c10d import all_gather_flat
from monarch._torch.tensors import version_of
from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._model.wrapper_tensor import WrapperTensor, tensors_in

Rule = Callable[[Any, Any, dict[str, Any]], Any]
RULES: dict[str, Rule] = {}


class NeedsGather(Exception):
    """A rule raises this if it cannot work on the shards in the case at hand."""


@dataclass(frozen=True)
class ShardSpec:
    """This says how the weight called `name` is split.

    Its `axis` consists of `repeats` equal matrices, as in a fused query, key and value, and each of
    those is divided among the ranks.
    """

    name: str
    axis: int
    repeats: int = 1
    #: Whether a product with it gathers its result at once.
    gathers: bool = False


class TPGroup:
    """This is a tensor-parallel group, whose ranks all run the same code on the same samples.

    As in Megatron-LM, the "region" is the code in which each rank computes only its own shard.
    """

    def __init__(self, group: Any, rank: int, size: int, timer: BusyTimer) -> None:
        self.rank = rank
        self.size = size
        self._group = group
        self._timer = timer
        #: For each input of `copy_to_region` in this block: the tensor, its version, the result.
        self._copies: list[tuple[Tensor, int, Tensor]] = []

    def reduce_from_region(self, partial: Tensor) -> Tensor:
        """Sums the ranks' partial results in place.

        Autograd needs no record of that, since each term's gradient is that of the sum.
        """
        partial = partial.contiguous()
        self._all_reduce(partial.detach())
        return partial

    def copy_to_region(self, replicated: Tensor) -> Tensor:
        """Passes on a tensor that all ranks have, and sums their gradients for it."""
        if not (replicated.requires_grad and torch.is_grad_enabled()):
            return replicated
        # The query, key and value have one input, whose gradient then needs only one sum.
        for source, version, copy in self._copies:
            if source is replicated and version == version_of(replicated):
                return copy
        version = version_of(replicated)
        result: Tensor = _CopyToRegion.apply(replicated, self)  # type: ignore[no-untyped-call]
        self._copies.append((replicated, version, result))
        return result

    def gather_outputs(self, result: Any) -> Any:
        """Replaces each split tensor in a block's result with the full one."""
        if isinstance(result, Tensor):
            return self._gather_output(result)
        has_splits = any(isinstance(each, TPTensor) for each in pytree.tree_leaves(result))
        return pytree.tree_map(self._gather_output, result) if has_splits else result

    def clear_cache(self) -> None:
        """Call it after each block, also after one that recomputation has cut short."""
        self._copies.clear()

    # A dry run overrides these four, to see which splits pay.

    def on_use(self, tensors: list["TPTensor"]) -> None:
        """Is called with the split operands of every function."""

    def on_gather(self, tensors: list["TPTensor"]) -> None:
        """Is called with operands that are gathered because no rule could use their shards."""

    def on_column_product(self, shard_spec: ShardSpec | None) -> None:
        """Is called for a column-parallel product whose result stays split."""

    def on_row_product(self, shard_spec: ShardSpec | None) -> None:
        """Is called for a row-parallel product, whose result has been summed."""

    def _gather_output(self, value: Any) -> Any:
        return value.full_tensor() if isinstance(value, TPTensor) else value

    def _all_reduce(self, tensor: Tensor) -> None:
        with self._timer.paused():
            torch.distributed.all_reduce(tensor, group=self._group)

    def _all_gather(self, gathered: Tensor, own: Tensor) -> None:
        with self._timer.paused():
            all_gather_flat(self._group, gathered, own).wait()


class TPTensor(WrapperTensor):
    """This tensor is split along `axis`, as in a `ShardSpec`. `local` is this rank's shard."""

    local: Tensor
    axis: int
    repeats: int
    tp_group: TPGroup
    #: This is set for a weight, and for what is computed from that alone, such as its views.
    shard_spec: ShardSpec | None

    @staticmethod
    def from_local(
        local: Tensor,
        tp_group: TPGroup,
        axis: int,
        repeats: int,
        shard_spec: ShardSpec | None = None,
    ) -> "TPTensor":
        shape = list(local.shape)
        shape[axis] *= tp_group.size
        description = "a tensor that is split over tensor ranks"
        tensor = TPTensor.of(description, shape, local.dtype, local.device)
        tensor.local = local
        tensor.axis = axis % len(shape)
        tensor.repeats = repeats
        tensor.tp_group = tp_group
        tensor.shard_spec = shard_spec
        return tensor

    @staticmethod
    def from_weight(shard_spec: ShardSpec, tp_group: TPGroup, local: Tensor) -> "TPTensor":
        return TPTensor.from_local(local, tp_group, shard_spec.axis, shard_spec.repeats, shard_spec)

    def with_local(self, local: Tensor, axis: int, repeats: int | None = None) -> "TPTensor":
        """Wraps the result of an operation on this tensor's shard."""
        if local is self.local and axis % local.dim() == self.axis:
            return self
        repeats = repeats or self.repeats
        return TPTensor.from_local(local, self.tp_group, axis, repeats, self.shard_spec)

    def full_tensor(self) -> Tensor:
        """Gathers the shards. All ranks of the group must call it."""
        return _AllGather.apply(self.local, self.tp_group, self.axis, self.repeats)  # type: ignore[no-untyped-call, no-any-return]

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.local.requires_grad

    @classmethod
    def handle(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Uses the function's rule, or else calls the function with the full tensors."""
        operands = [each for each in tensors_in(args, kwargs) if isinstance(each, TPTensor)]
        tp_group = operands[0].tp_group
        tp_group.on_use(operands)
        if name in RULES and "out" not in kwargs:
            try:
                return RULES[name](function, args, kwargs)
            except NeedsGather:
                pass
        tp_group.on_gather(operands)
        fulls = {id(each): each.full_tensor() for each in operands}
        args, kwargs = pytree.tree_map_only(TPTensor, lambda each: fulls[id(each)], (args, kwargs))
        versions = {key: version_of(full) for key, full in fulls.items()}
        result = function(*args, **kwargs)
        # If the function has changed a full tensor in place, the shard must change too.
        for key, operand in {id(each): each for each in operands}.items():
            if version_of(fulls[key]) != versions[key]:
                changed = tp_group.copy_to_region(fulls[key])
                operand.local.copy_(shard_of(changed, tp_group, operand.axis, operand.repeats))
                if result is fulls[key]:
                    result = operand
        return result


def shard_of(full: Tensor, tp_group: TPGroup, axis: int, repeats: int) -> Tensor:
    """Returns this rank's shard of a full tensor."""
    axis %= full.dim()
    size, remainder = divmod(full.shape[axis], repeats * tp_group.size)
    if remainder:
        raise NeedsGather
    pieces = full.unflatten(axis, (repeats, tp_group.size, size))  # type: ignore[no-untyped-call]
    return pieces.select(axis + 1, tp_group.rank).flatten(axis, axis + 1)  # type: ignore[no-any-return]


class _CopyToRegion(torch.autograd.Function):
    """This is the identity in the forward pass, and an all-reduce in the backward pass."""

    @staticmethod
    def forward(context: Any, full: Tensor, tp_group: TPGroup) -> Tensor:
        context.tp_group = tp_group
        return full.view_as(full)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.tp_group.reduce_from_region(
            gradient.clone(memory_format=torch.contiguous_format)
        ), None


class _AllGather(torch.autograd.Function):
    """This gathers the shards in the forward pass, and takes this rank's in the backward pass."""

    @staticmethod
    def forward(context: Any, local: Tensor, tp_group: TPGroup, axis: int, repeats: int) -> Tensor:
        context.layout = tp_group, axis, repeats
        gathered = local.new_empty(tp_group.size, *local.shape)
        tp_group._all_gather(gathered.view(-1), local.contiguous().view(-1))
        shape = list(local.shape)
        shape[axis] *= tp_group.size
        full = local.new_empty(shape)
        pieces = gathered.unflatten(axis + 1, (repeats, local.shape[axis] // repeats))  # type: ignore[no-untyped-call]
        pieces = pieces.movedim(0, axis + 1)
        full.view(pieces.shape).copy_(pieces)
        return full

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return shard_of(gradient, *context.layout).contiguous(), None, None, None
