"""This module merges the micro-batches' changes to a buffer into that of the whole batch."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from monarch.parallel._batch.split_report import Merge

_REDUCTIONS = {Merge.MAX: dist.ReduceOp.MAX, Merge.MIN: dist.ReduceOp.MIN}
#: The error that a rule may have, relative to the change.
_ROUNDING = 1e-3


class BufferMerger:
    """A merger accumulates the values that one batch's micro-batches leave in one buffer."""

    def __init__(self, rule: Merge, before: Tensor) -> None:
        self._rule = rule
        self._before = before.clone()
        self._rows = 0
        wide = torch.float64 if before.is_floating_point() else torch.int64
        limit = torch.inf if before.is_floating_point() else 2**62
        identity = {Merge.MAX: -limit, Merge.MIN: limit}.get(rule, 0)
        self._total = torch.full_like(before, identity, dtype=wide)

    def add(self, after: Tensor, rows: int) -> None:
        """Adds the value that a micro-batch of so many rows has left."""
        after = after.detach().to(self._total.dtype)
        self._rows += rows
        if self._rule in _REDUCTIONS:
            pick = torch.maximum if self._rule is Merge.MAX else torch.minimum
            self._total = pick(self._total, after)
        else:
            self._total += (after - self._before) * (rows if self._rule is Merge.MEAN else 1)

    def result(self, group: Any = None) -> Tensor:
        """Returns the merged value. With a group, it covers the micro-batches of all ranks."""
        total = self._total.contiguous()
        rows = torch.tensor(self._rows, device="cpu")
        if group is not None:
            dist.all_reduce(total, _REDUCTIONS.get(self._rule, dist.ReduceOp.SUM), group)
            dist.all_reduce(rows, group=group)
        if self._rule not in _REDUCTIONS:
            total = self._before + (total / int(rows) if self._rule is Merge.MEAN else total)
        return total.to(self._before.dtype)


def rule_for(before: Tensor, together: Tensor, apart: Sequence[tuple[Tensor, int]]) -> Merge | None:
    """Returns the rule that turns the values that rows left `apart` into what they left `together`.

    It returns None if all values are equal, so that no rule is needed, and if no rule fits.
    """
    values = [together, *(each for each, _ in apart)]
    has_other_layout = any((v.shape, v.dtype) != (before.shape, before.dtype) for v in values)
    if before.is_complex() or has_other_layout:
        return None
    if all(torch.equal(each, together) for each in values):
        return None
    change = (together.double() - before.double()).nan_to_num(0, 0, 0).norm()
    rounding = 4 * torch.finfo(together.dtype).eps if together.is_floating_point() else 0
    allowed = _ROUNDING * change + rounding * together.double().nan_to_num(0, 0, 0).norm()
    errors = {}
    for rule in Merge:
        if rule is Merge.MEAN and not together.is_floating_point():
            continue
        merger = BufferMerger(rule, before)
        for value, rows in apart:
            merger.add(value, rows)
        error = (merger.result().double() - together.double()).norm()
        errors[rule] = float(error.nan_to_num(1e300))
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= allowed else None


def is_close(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.allclose(one, other, rtol=_ROUNDING, atol=1e-6, equal_nan=True)
