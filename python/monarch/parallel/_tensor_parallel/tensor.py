"""Tensor parallelism: tensors of which each rank of a team has a part.

A `TPTensor` shows the whole shape, so the model's own arithmetic with heads and sizes stays right.
`_split_rules` says which functions can work on the parts. Any other gets the whole, gathered.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from monarch.parallel._model.busy_timer import Stopwatch
from monarch.parallel._model.wrapper_tensor import WrapperTensor, tensors_in

Rule = Callable[[Any, Any, dict[str, Any]], Any]
RULES: dict[str, Rule] = {}


class NeedsWhole(Exception):
    """From a rule that cannot work on the parts in this case."""


@dataclass(frozen=True)
class ShardSpec:
    """How a weight is split. Its `axis` is `repeats` equal pieces, and each of those is divided."""

    name: str
    axis: int
    repeats: int = 1
    #: Whether a product with it gathers its result at once.
    gathers: bool = False


class TPGroup:
    """The ranks of a tensor group, which all run the same code on the same samples."""

    def __init__(self, group: Any, rank: int, size: int, stopwatch: Stopwatch) -> None:
        self._group, self.rank, self.size, self._stopwatch = group, rank, size, stopwatch
        self._entered: list[tuple[Tensor, int, Tensor]] = []

    def add_up(self, partial: Tensor) -> Tensor:
        """In place. Autograd needs no record of it: each part's gradient is the sum's."""
        partial = partial.contiguous()
        self._all_reduce(partial.detach())
        return partial

    def enter(self, whole: Tensor) -> Tensor:
        """For a tensor that all ranks have, and of whose gradient each computes a part."""
        if not (whole.requires_grad and torch.is_grad_enabled()):
            return whole
        for source, version, entered in self._entered:  # as for the query, key and value
            if source is whole and version == whole._version:
                return entered
        self._entered.append((whole, whole._version, _Entry.apply(whole, self)))  # type: ignore[no-untyped-call]
        return self._entered[-1][2]

    def leave(self, result: Any) -> Any:
        """At the end of a block, whose results are whole."""
        if isinstance(result, Tensor):
            return self._leaving(result)
        has_splits = any(isinstance(each, TPTensor) for each in pytree.tree_leaves(result))
        return pytree.tree_map(self._leaving, result) if has_splits else result

    def forget(self) -> None:
        """After a block, also one that recomputation has cut short."""
        self._entered.clear()

    def _leaving(self, value: Any) -> Any:
        return value.whole() if isinstance(value, TPTensor) else value

    def note(self, event: str, subject: Any) -> None:
        """For a rehearsal: "column" and "row" for a product, "gather" when no rule applied."""

    def _all_reduce(self, tensor: Tensor) -> None:
        with self._stopwatch.paused():
            torch.distributed.all_reduce(tensor, group=self._group)

    def _all_gather(self, parts: Tensor, own: Tensor) -> None:
        with self._stopwatch.paused():
            self._group._allgather_base(parts, own).wait()


class TPTensor(WrapperTensor):
    part: Tensor
    axis: int
    repeats: int
    tp_group: TPGroup
    #: For a weight, and its views.
    shard_spec: ShardSpec | None

    @staticmethod
    def around(
        part: Tensor,
        tp_group: TPGroup,
        axis: int,
        repeats: int,
        shard_spec: ShardSpec | None = None,
    ) -> "TPTensor":
        shape = list(part.shape)
        shape[axis] *= tp_group.size
        made = TPTensor.of(
            "a tensor that is split over tensor ranks", shape, part.dtype, part.device
        )
        made.part, made.tp_group, made.repeats, made.shard_spec = (
            part,
            tp_group,
            repeats,
            shard_spec,
        )
        made.axis = axis % len(shape)
        return made

    def like(self, part: Tensor, axis: int, repeats: int | None = None) -> "TPTensor":
        if part is self.part and axis % part.dim() == self.axis:
            return self
        return TPTensor.around(part, self.tp_group, axis, repeats or self.repeats, self.shard_spec)

    def whole(self) -> Tensor:
        return _Gathering.apply(self.part, self.tp_group, self.axis, self.repeats)  # type: ignore[no-untyped-call, no-any-return]

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.part.requires_grad

    @classmethod
    def handle(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        splits = [each for each in tensors_in(args, kwargs) if isinstance(each, TPTensor)]
        tp_group = splits[0].tp_group
        tp_group.note("use", splits)
        if name in RULES and "out" not in kwargs:
            try:
                return RULES[name](function, args, kwargs)
            except NeedsWhole:
                pass
        tp_group.note("gather", splits)
        wholes = {id(each): each.whole() for each in splits}
        args, kwargs = pytree.tree_map_only(TPTensor, lambda each: wholes[id(each)], (args, kwargs))
        versions = [whole._version for whole in wholes.values()]
        result = function(*args, **kwargs)
        for split in {id(each): each for each in splits}.values():
            if (whole := wholes[id(split)])._version != versions.pop(0):
                split.part.copy_(
                    part_of(tp_group.enter(whole), tp_group, split.axis, split.repeats)
                )
                result = split if result is whole else result
        return result


def part_of(whole: Tensor, tp_group: TPGroup, axis: int, repeats: int) -> Tensor:
    axis %= whole.dim()
    if whole.shape[axis] % (repeats * tp_group.size):
        raise NeedsWhole
    pieces = whole.unflatten(
        axis, (repeats, tp_group.size, whole.shape[axis] // (repeats * tp_group.size))
    )  # type: ignore[no-untyped-call]
    return pieces.select(axis + 1, tp_group.rank).flatten(axis, axis + 1)  # type: ignore[no-any-return]


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, whole: Tensor, tp_group: TPGroup) -> Tensor:
        context.tp_group = tp_group
        return whole.view_as(whole)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.tp_group.add_up(gradient.clone(memory_format=torch.contiguous_format)), None


class _Gathering(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, tp_group: TPGroup, axis: int, repeats: int) -> Tensor:
        context.layout = tp_group, axis, repeats
        parts = part.new_empty(tp_group.size, *part.shape)
        tp_group._all_gather(parts.view(-1), part.contiguous().view(-1))
        shape = list(part.shape)
        shape[axis] *= tp_group.size
        whole = part.new_empty(shape)
        pieces = parts.unflatten(axis + 1, (repeats, part.shape[axis] // repeats))  # type: ignore[no-untyped-call]
        pieces = pieces.movedim(0, axis + 1)
        whole.view(pieces.shape).copy_(pieces)
        return whole

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return part_of(gradient, *context.layout).contiguous(), None, None, None
