"""This module implements context parallelism, which splits each sample's sequence over ranks.

A `ContextTensor` follows the rules of a `TPTensor`, and its shard may be one. For attention the
ranks exchange heads, so that each has the whole sequence of a few. Any mask then applies as it is,
and all ranks have equal work.

Unlike tensor ranks, each context rank has only a term of each gradient outside the region. The
terms of the weights' gradients are summed with those of the data ranks.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._tensor_parallel import rules
from monarch.parallel._tensor_parallel.rules import require
from monarch.parallel._tensor_parallel.tensor import (
    RULES,
    SEQUENCE_AXIS,
    Rule,
    ShardSpec,
    TPGroup,
    TPTensor,
    whole,
)

_HEADS, _POSITIONS = -3, -2
_ATTENTION_ARGUMENTS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal"


class ContextGroup(TPGroup):
    """This is a context-parallel group, with the parts of a sequence that each rank has."""

    def __init__(self, all_to_all: AllToAll) -> None:
        super().__init__(all_to_all.group, all_to_all.rank, all_to_all.size, all_to_all.timer)
        self.splits_sequence = True
        self.all_to_all = all_to_all
        self.shares = (1,) * self.size

    def with_shares(self, shares: Sequence[int]) -> "ContextGroup":
        """Returns the same ranks, with these proportions of a split axis."""
        other = copy.copy(self)
        unit = math.gcd(*shares)
        other.shares = tuple(each // unit for each in shares)
        other.parts, other.share = sum(other.shares), other.shares[self.rank]
        other.first_part = sum(other.shares[: self.rank])
        return other

    def split(self, tensor: Tensor) -> Tensor:
        """Splits a tensor of samples, positions and features, unless it has too few positions."""
        length = tensor.shape[SEQUENCE_AXIS]
        if self.has_split(tensor) or length < self.size:
            return tensor
        group = self.with_shares(_deal(length, self.size))
        # A view would keep all of the tensor alive.
        return group.wrap(group.shard_of(tensor, SEQUENCE_AXIS, 1).clone(), SEQUENCE_AXIS, 1)

    def wrap(
        self, local: Tensor, axis: int, repeats: int, shard_spec: ShardSpec | None = None
    ) -> TPTensor:
        return ContextTensor.from_local(local, self, axis, repeats)

    def has_split(self, value: Any) -> bool:
        return type(value) is ContextTensor

    def copy_to_region(self, replicated: Tensor) -> Tensor:
        return replicated

    def gather_to_region(self, local: Tensor, axis: int, repeats: int) -> Tensor:
        if isinstance(local, TPTensor) and local.axis != axis:
            return local.with_local(self.gather_to_region(local.local, axis, repeats), local.axis)
        local = whole(local)
        if self.parts > self.size:
            return self._gather_uneven(local, axis, repeats)
        return self._gather_even(local, axis, repeats)

    gather_from_region = gather_to_region

    def reduce_from_region(self, partial: Tensor) -> Tensor:
        return self._gather_even(whole(partial)[None], 0, 1).sum(0)

    def _gather_even(self, local: Tensor, axis: int, repeats: int) -> Tensor:
        full = super().gather_to_region(local, axis, repeats)
        self.clear_cache()
        return full

    def _gather_uneven(self, local: Tensor, axis: int, repeats: int) -> Tensor:
        """Pads each shard to the size of the largest, and leaves that padding out afterwards."""
        widest = max(self.shares)
        runs = local.unflatten(axis, (repeats, self.share, -1))  # type: ignore[no-untyped-call]
        padding = (0, 0) * (runs.dim() - axis - 2) + (0, widest - self.share)
        padded = self._gather_even(functional.pad(runs, padding), axis + 1, 1)
        pieces = (padded.narrow(axis + 1, n * widest, each) for n, each in enumerate(self.shares))
        return torch.cat([*pieces], axis + 1).flatten(axis, axis + 2)


def _deal(count: int, ranks: int) -> list[int]:
    return [count // ranks + (rank < count % ranks) for rank in range(ranks)]


def splitting_input(forward: Callable[..., Any], group: ContextGroup) -> Callable[..., Any]:
    """Wraps a block's `forward` so that its hidden states, which come first, are split."""
    first_name = next(iter(inspect.signature(forward).parameters), "")

    def split(value: Any) -> Any:
        return group.split(value) if is_sequence(value) else value

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if args:
            args = split(args[0]), *args[1:]
        elif first_name in kwargs:
            kwargs[first_name] = split(kwargs[first_name])
        return forward(*args, **kwargs)

    return run


def is_sequence(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 3 and value.is_floating_point()


class _HeadExchange:
    """This turns a part of the sequence of all heads into the whole sequence of some, and back.

    If tensor ranks have split the heads already, it deals out this tensor rank's.
    """

    def __init__(self, query: TPTensor) -> None:
        assert isinstance(query.tp_group, ContextGroup)
        self._group = group = query.tp_group
        self._inner = query.local if isinstance(query.local, TPTensor) else None
        if self._inner is not None:
            require((self._inner.axis, self._inner.repeats) == (query.dim() + _HEADS, 1))
        self._tensor_ranks = 1 if self._inner is None else self._inner.tp_group.size
        self._heads = query.shape[_HEADS] // self._tensor_ranks
        require(self._heads >= group.size)

    def to_heads(self, tensor: Tensor) -> Tensor:
        """Takes a query, a key or a value."""
        group = self._group
        is_split = isinstance(tensor, ContextTensor) and _is_split_by_position(tensor)
        local = self._of_tensor_rank(tensor.local if is_split else tensor)  # type: ignore[attr-defined]
        local = self._repeated(local)
        heads = _deal(local.shape[_HEADS], group.size)
        if not is_split:
            return self._wrapped(local.narrow(_HEADS, sum(heads[: group.rank]), heads[group.rank]))
        its_group: ContextGroup = tensor.tp_group  # type: ignore[attr-defined]
        lengths = [tensor.shape[_POSITIONS] // its_group.parts * n for n in its_group.shares]
        return self._wrapped(self._exchange(local, _HEADS, heads, _POSITIONS, lengths))

    def to_positions(self, result: Tensor) -> Tensor:
        group = self._group
        local = result.local if isinstance(result, TPTensor) else result
        lengths = [local.shape[_POSITIONS] // group.parts * share for share in group.shares]
        local = self._exchange(local, _POSITIONS, lengths, _HEADS, _deal(self._heads, group.size))
        return group.wrap(self._wrapped(local), _POSITIONS, 1)

    def mask(self, mask: Tensor) -> Tensor:
        has_heads = mask.dim() >= -_HEADS and mask.shape[_HEADS] > 1
        return self.to_heads(whole(mask)) if has_heads else whole(mask)

    def _of_tensor_rank(self, tensor: Tensor) -> Tensor:
        """Returns this tensor rank's heads, as a plain tensor."""
        if self._inner is None:
            return whole(tensor)
        inner = self._inner
        if type(tensor) is TPTensor and (tensor.axis, tensor.repeats) == (tensor.dim() + _HEADS, 1):
            return tensor.local
        full = inner.tp_group.copy_to_region(whole(tensor))
        if full.shape[_HEADS] % self._tensor_ranks:
            full = full.repeat_interleave(inner.shape[_HEADS] // full.shape[_HEADS], _HEADS)
        return inner.tp_group.shard_of(full, _HEADS, 1)

    def _repeated(self, local: Tensor) -> Tensor:
        """Repeats grouped keys or values until each rank can have those that its queries need."""
        count, ranks = local.shape[_HEADS], self._group.size
        needed = self._heads if self._heads % ranks else math.lcm(count, ranks)
        return local if needed == count else local.repeat_interleave(needed // count, _HEADS)

    def _wrapped(self, local: Tensor) -> Tensor:
        return local if self._inner is None else self._inner.with_local(local, _HEADS)

    def _exchange(
        self, local: Tensor, dealt: int, sent: list[int], joined: int, received: list[int]
    ) -> Tensor:
        """Deals out one axis in these sizes, and joins the ranks' pieces along another."""
        pieces = local.split(sent, dealt)  # type: ignore[no-untyped-call]
        shapes = [list(pieces[self._group.rank].shape) for _ in received]
        for shape, size in zip(shapes, received, strict=True):
            shape[joined] = size
        sizes = [*map(math.prod, shapes)]
        flat = torch.cat([each.reshape(-1) for each in pieces])
        arrived = self._group.all_to_all(flat, [each.numel() for each in pieces], sizes)
        return torch.cat([*map(Tensor.view, arrived.split(sizes), shapes)], joined)  # type: ignore[no-untyped-call]


def _is_split_by_position(tensor: TPTensor) -> bool:
    return (tensor.axis - tensor.dim(), tensor.repeats) == (_POSITIONS, 1)


def _attention(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | kwargs
    query = given["query"]
    if not (isinstance(query, ContextTensor) and _is_split_by_position(query)):
        return RULES["scaled_dot_product_attention"](function, args, kwargs)
    require(all(given[name].dim() == 4 for name in _ATTENTION_ARGUMENTS[:3]))
    exchange = _HeadExchange(query)
    for name in _ATTENTION_ARGUMENTS[:3]:
        given[name] = exchange.to_heads(given[name])
    if given.get("attn_mask") is not None:
        given["attn_mask"] = exchange.mask(given["attn_mask"])
    positional = [given.pop(name) for name in _ATTENTION_ARGUMENTS[:3]]
    with rules.own_random_numbers(query, given.get("dropout_p")):
        return exchange.to_positions(function(*positional, **given))


class ContextTensor(TPTensor):
    """This tensor is split over context ranks. It handles a function before a `TPTensor` does."""

    rules: ClassVar[dict[str, Rule]] = RULES | {"scaled_dot_product_attention": _attention}
