"""How the parts' changes to a buffer make up the change that the whole batch would have made."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from monarch.parallel._batch.split_report import Merge

_REDUCTIONS = {Merge.MAX: dist.ReduceOp.MAX, Merge.MIN: dist.ReduceOp.MIN}
_ROUNDING = 1e-3  # relative to the change


class Merger:
    """For one buffer and one batch."""

    def __init__(self, rule: Merge, before: Tensor) -> None:
        self._rule, self._before, self._rows = rule, before.clone(), 0
        wide = torch.float64 if before.is_floating_point() else torch.int64
        start = {Merge.MAX: -1, Merge.MIN: 1}.get(rule, 0)
        limit = torch.inf if before.is_floating_point() else 2**62
        self._total = torch.full_like(before, start * limit if start else 0, dtype=wide)

    def add(self, after: Tensor, rows: int) -> None:
        """What a part of so many rows has left."""
        after, self._rows = after.detach().to(self._total.dtype), self._rows + rows
        if self._rule in _REDUCTIONS:
            pick = torch.maximum if self._rule is Merge.MAX else torch.minimum
            self._total = pick(self._total, after)
        else:
            self._total += (after - self._before) * (rows if self._rule is Merge.MEAN else 1)

    def result(self, group: Any = None) -> Tensor:
        """With a group, of all its ranks' parts."""
        total, rows = self._total.contiguous(), torch.tensor(self._rows, device="cpu")
        if group is not None:
            dist.all_reduce(total, _REDUCTIONS.get(self._rule, dist.ReduceOp.SUM), group)
            dist.all_reduce(rows, group=group)
        if self._rule not in _REDUCTIONS:
            total = self._before + (total / int(rows) if self._rule is Merge.MEAN else total)
        return total.to(self._before.dtype)


def rule_for(before: Tensor, whole: Tensor, parts: Sequence[tuple[Tensor, int]]) -> Merge | None:
    """The one that gives `whole`. None if the first part's value does, or if none does."""
    values = [whole, *(each for each, _ in parts)]
    if before.is_complex() or any(
        (e.shape, e.dtype) != (before.shape, before.dtype) for e in values
    ):
        return None
    if all(torch.equal(each, whole) for each in values):
        return None
    change = (whole.double() - before.double()).nan_to_num(0, 0, 0).norm()
    rounding = 4 * torch.finfo(whole.dtype).eps if whole.is_floating_point() else 0
    allowed = _ROUNDING * change + rounding * whole.double().nan_to_num(0, 0, 0).norm()
    errors = {}
    for rule in Merge:
        if rule is not Merge.MEAN or whole.is_floating_point():
            merger = Merger(rule, before)
            for part in parts:
                merger.add(*part)
            errors[rule] = float(
                (merger.result().double() - whole.double()).norm().nan_to_num(1e300)
            )
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] <= allowed else None


def is_close(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.allclose(one, other, rtol=_ROUNDING, atol=1e-6, equal_nan=True)
