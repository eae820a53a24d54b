"""This module packs all numbers that the ranks add up in a step into one vector."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch.parallel._batch.loss import DIVISORS_MAX, LOSS_ADVICE, Loss

# These are indices in the vector. Four moments for each divisor of the loss begin at `_MOMENTS`,
# and a flag for each trained weight begins at `_USED`.
_SUM, _COUNT, _MICRO_BATCHES, _FAILURES, _SUMMED, _NEW_LOSSES, _TOKENS, _METRICS, _MOMENTS = range(
    9
)
_USED = _MOMENTS + 4 * DIVISORS_MAX
#: A divisor counts as constant if its variance is no more than this, relative to its squared mean.
_VARIANCE_MAX = 1e-10


class StepTotals:
    """This holds a step's loss, count and flags in a vector, which one all-reduce can sum."""

    UNEVEN_MEANS = (
        "the loss changes when the batch is split: it is a mean over more terms in some samples "
        f"than in others, as with padding or class weights. {LOSS_ADVICE}"
    )

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector
        #: By name: the sum of a metric over the terms of the loss, and their number.
        self._metrics: dict[str, tuple[float, float]] = {}

    @classmethod
    def of(
        cls,
        losses: list[Loss],
        used: list[bool],
        has_failed: bool = False,
        has_new_loss: bool = False,
    ) -> "StepTotals":
        values = [0.0] * _USED
        values[_FAILURES] = has_failed
        values[_NEW_LOSSES] = has_new_loss
        for loss in losses:
            values[_SUMMED] += loss.is_summed
            values[_TOKENS] += float(loss.tokens)
            values[_METRICS] += len(loss.metrics)
            if not loss.count:
                continue
            values[_SUM] += float(loss.value) * loss.factor
            values[_COUNT] += loss.count
            values[_MICRO_BATCHES] += 1
            for number, (divisor, must_grow) in enumerate(loss.divisors):
                # One of these two must be the same in all micro-batches.
                per_term = float(divisor) / loss.count
                alternative = per_term if must_grow else float(divisor)
                moments = per_term, per_term**2, alternative, alternative**2
                for index, moment in enumerate(moments, _MOMENTS + 4 * number):
                    values[index] += moment
        totals = cls(torch.tensor([*values, *used], dtype=torch.float64, device="cpu"))
        totals._metrics = _added(
            {name: _with_count(value, loss) for name, value in loss.metrics.items()}
            for loss in losses
            if loss.count
        )
        return totals

    def all_reduce(self, group: Any) -> None:
        """Adds up the totals of the group's ranks, in place."""
        group.allreduce([self.vector]).wait()
        if self.vector[_METRICS]:  # only the ranks that have computed a loss know the names
            self._metrics = _added(gather(group, self._metrics))

    def add(self, batch: "StepTotals") -> None:
        """Adds the loss and the metrics of another batch, which weighs as much as its `count`."""
        self.vector[_SUM] += batch.vector[_SUM]
        self.vector[_COUNT] += batch.count
        self._metrics = _added([self._metrics, batch._metrics])

    @property
    def metrics(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self._metrics.items() if count}

    @property
    def tokens(self) -> int:
        return round(float(self.vector[_TOKENS]))

    @property
    def count(self) -> float:
        """What the sum of the losses is divided by. With 0, the step changes nothing."""
        return 1 if self.vector[_SUMMED] else float(self.vector[_COUNT])

    @property
    def mean(self) -> float:
        return float(self.vector[_SUM]) / self.count if self.count else math.nan

    @property
    def has_new_loss(self) -> bool:
        """Whether any rank's loss had a signature that has not been checked."""
        return bool(self.vector[_NEW_LOSSES])

    @property
    def has_micro_batches(self) -> bool:
        """Whether any micro-batch had terms."""
        return bool(self.vector[_MICRO_BATCHES])

    @property
    def has_failed(self) -> bool:
        return bool(self.vector[_FAILURES])

    @property
    def used(self) -> list[bool]:
        """For each trained weight, whether any rank has a gradient for it."""
        return self.vector[_USED:].bool().tolist()

    @property
    def has_even_means(self) -> bool:
        """Whether each divisor is the same in all micro-batches, or in proportion to their counts.

        Only then do the micro-batches' means add up to that of the batch.
        """
        micro_batches = float(self.vector[_MICRO_BATCHES])

        def varies(total: float, squares: float) -> bool:
            return micro_batches * squares - total**2 > _VARIANCE_MAX * total**2

        moments = self.vector[_MOMENTS:_USED].view(-1, 4).tolist()
        return not any(varies(*each[:2]) and varies(*each[2:]) for each in moments)

    def require_even_means(self) -> None:
        if not self.has_even_means:
            raise UsageError(self.UNEVEN_MEANS)


def _with_count(metric: Any, loss: Loss) -> tuple[float, float]:
    total, count = metric if isinstance(metric, tuple) else (float(metric) * loss.count, loss.count)
    return (float(total), float(count)) if count else (0.0, 0.0)  # a mean of nothing is NaN


def _added(parts: Iterable[dict[str, tuple[float, float]]]) -> dict[str, tuple[float, float]]:
    sums: dict[str, tuple[float, float]] = {}
    for part in parts:
        for name, (total, count) in part.items():
            total_so_far, count_so_far = sums.get(name, (0.0, 0.0))
            sums[name] = total_so_far + total, count_so_far + count
    return sums
