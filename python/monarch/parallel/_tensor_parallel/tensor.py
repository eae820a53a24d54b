"""This module defines `TPTensor`, a tensor of which each rank of a group has one shard.

A `TPTensor` shows the full shape, so the model's own arithmetic with heads and sizes stays right.
The module `rules` says which functions can work on the shards. Any other function is given the full
tensor, by an all-gather.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._torch import pytree
from monarch._torch.autograd import in_custom_function
from monarch._torch.tensors import version_of
from monarch.parallel._model.wrapper_tensor import WrapperTensor, tensors_in
from monarch.parallel._tensor_parallel.group import NeedsGather, SplitGroup

Rule = Callable[[Any, Any, dict[str, Any]], Any]
RULES: dict[str, Rule] = {}
#: A tensor of samples, positions and features has its sequence here.
SEQUENCE_AXIS = 1
#: These concern the tensor object itself, so they would have no effect on a gathered copy.
_NOT_FOR_COPIES = {"register_hook", "retain_grad", "__set__", "detach_"}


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


class TPGroup(SplitGroup):
    """This is a tensor-parallel group: a `SplitGroup` that knows split tensors."""

    def wrap(
        self, local: Tensor, axis: int, repeats: int, shard_spec: ShardSpec | None = None
    ) -> "TPTensor":
        """Returns the tensor of which `local` is this rank's shard."""
        return TPTensor.from_local(local, self, axis, repeats, shard_spec)

    def without_sequence(self) -> "TPGroup":
        other = copy.copy(self)
        other.splits_sequence = False
        return other

    def has_split(self, value: Any) -> bool:
        """Returns whether it is a tensor that is split over these ranks."""
        return type(value) is TPTensor

    def cast_for_product(self, tensor: Tensor) -> Tensor:
        """Does once what autocast would do for each product, and before the tensor is sent."""
        device = tensor.device.type
        if tensor.dtype is not torch.float32 or not torch.is_autocast_enabled(device):
            return tensor
        return self._once(
            tensor, take_apart(tensor)[0], Tensor.to, torch.get_autocast_dtype(device)
        )

    def to_region(self, tensor: Tensor) -> Tensor:
        """Returns all of a tensor, split or not, for code in the region."""
        if not (isinstance(tensor, TPTensor) and self.has_split(tensor)):
            return self.copy_to_region(tensor)
        if self.splits_sequence:
            return tensor.tp_group.gather_to_region(tensor.local, tensor.axis, tensor.repeats)
        self.on_gather([tensor])
        return self.copy_to_region(tensor.full_tensor())

    def gather_outputs(self, result: Any) -> Any:
        """Replaces each split tensor in a block's result with the full one.

        One that is split along its sequence stays so.
        """
        if isinstance(result, Tensor):
            return self._gather_output(result)
        has_splits = any(isinstance(each, TPTensor) for each in pytree.tree_leaves(result))
        return pytree.tree_map(self._gather_output, result) if has_splits else result

    # A dry run overrides these four, to see which splits pay.

    def on_use(self, tensors: list["TPTensor"]) -> None:
        """Is called with the split operands of every function."""
        if self.splits_sequence and is_in_custom_function(tensors):
            raise UsageError("an autograd.Function is given a tensor whose sequence is split")

    def on_gather(self, tensors: list["TPTensor"]) -> None:
        """Is called with operands that are gathered because no rule could use their shards."""

    def on_column_product(self, shard_spec: ShardSpec | None) -> None:
        """Is called for a column-parallel product whose result stays split."""

    def on_row_product(self, shard_spec: ShardSpec | None) -> None:
        """Is called for a row-parallel product, whose result has been summed."""

    def _gather_output(self, value: Any) -> Any:
        if not isinstance(value, TPTensor):
            return value
        if not self.has_split(value):
            return value.with_local(self._gather_output(value.local), value.axis)
        stays = self.splits_sequence and (value.dim(), value.axis) == (3, SEQUENCE_AXIS)
        return value if stays and not value.shard_spec else value.full_tensor()


def is_in_custom_function(tensors: list["TPTensor"]) -> bool:
    """In the `forward` of an `autograd.Function`, a split tensor would lose its gradient."""
    return in_custom_function() and any(each.requires_grad for each in tensors)


class TPTensor(WrapperTensor):
    """This tensor is split along `axis`, as in a `ShardSpec`. `local` is this rank's shard."""

    rules: ClassVar[dict[str, Rule]] = RULES

    local: Tensor
    axis: int
    repeats: int
    tp_group: TPGroup
    #: This is set for a weight, and for what is computed from that alone, such as its views.
    shard_spec: ShardSpec | None

    @classmethod
    def from_local(
        cls,
        local: Tensor,
        tp_group: TPGroup,
        axis: int,
        repeats: int,
        shard_spec: ShardSpec | None = None,
    ) -> "TPTensor":
        shape = list(local.shape)
        shape[axis] = shape[axis] // tp_group.share * tp_group.parts
        tensor = cls.of("a tensor that is split over ranks", shape, local.dtype, local.device)
        tensor.local = local
        tensor.axis = axis % len(shape)
        tensor.repeats = repeats
        tensor.tp_group = tp_group
        tensor.shard_spec = shard_spec
        return tensor

    @staticmethod
    def from_weight(shard_spec: ShardSpec, tp_group: TPGroup, local: Tensor) -> "TPTensor":
        return tp_group.wrap(local, shard_spec.axis, shard_spec.repeats, shard_spec)

    def with_local(self, local: Tensor, axis: int, repeats: int | None = None) -> "TPTensor":
        """Wraps the result of an operation on this tensor's shard."""
        if local is self.local and axis % local.dim() == self.axis:
            return self
        return self.tp_group.wrap(local, axis, repeats or self.repeats, self.shard_spec)

    def full_tensor(self) -> Tensor:
        """Gathers the shards. All ranks of the group must call it."""
        return self.tp_group.gather_from_region(self.local, self.axis, self.repeats)

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.local.requires_grad

    @classmethod
    def handle(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Uses the function's rule, or else calls the function with the full tensors."""
        operands = [each for each in tensors_in(args, kwargs) if type(each) is cls]
        tp_group = operands[0].tp_group
        tp_group.on_use(operands)
        if name in cls.rules and "out" not in kwargs:
            try:
                return cls.rules[name](function, args, kwargs)
            except NeedsGather:
                pass
        if tp_group.splits_sequence and name in _NOT_FOR_COPIES:
            raise UsageError(f"{name} is called on a tensor whose sequence is split")
        tp_group.on_gather(operands)
        distinct = {id(each): each for each in operands}
        fulls = {key: whole(each) for key, each in distinct.items()}
        args, kwargs = pytree.tree_map(lambda each: fulls.get(id(each), each), (args, kwargs))
        versions = {key: version_of(full) for key, full in fulls.items()}
        result = function(*args, **kwargs)
        # If the function has changed a full tensor in place, the shard must change too.
        for key, operand in distinct.items():
            if version_of(fulls[key]) != versions[key]:
                changed = tp_group.copy_to_region(fulls[key])
                shard = operand.tp_group.shard_of(changed, operand.axis, operand.repeats)
                operand.local.copy_(shard)
                if result is fulls[key]:
                    result = operand
        return result


def whole(tensor: Tensor) -> Tensor:
    """Gathers a tensor over each group that has split it."""
    while isinstance(tensor, TPTensor):
        tensor = tensor.full_tensor()
    return tensor


#: This is how a tensor is split: a group, an axis and its repeats for each split, innermost first.
Splits = list[tuple[TPGroup, int, int]]


def take_apart(tensor: Any) -> tuple[Any, Splits]:
    """Returns the plain tensor that this rank has of a tensor, and how that is split."""
    splits: Splits = []
    while isinstance(tensor, TPTensor):
        splits.insert(0, (tensor.tp_group, tensor.axis, tensor.repeats))
        tensor = tensor.local
    return tensor, splits


def put_together(local: Any, splits: Splits) -> Any:
    for group, axis, repeats in splits:
        local = group.wrap(local, axis, repeats)
    return local


def as_shards(value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """Returns a value with plain shards in the place of its split tensors, for torch's own code.

    It also returns the function that puts those back, in any value of the same structure.
    """
    leaves, structure = pytree.tree_flatten(value)
    if not any(isinstance(each, TPTensor) for each in leaves):
        return value, lambda same: same
    shards, splits = zip(*map(take_apart, leaves), strict=True)

    def put_back(other: Any) -> Any:
        leaves = map(put_together, pytree.tree_leaves(other), splits)
        return pytree.tree_unflatten([*leaves], structure)

    return pytree.tree_unflatten([*shards], structure), put_back
