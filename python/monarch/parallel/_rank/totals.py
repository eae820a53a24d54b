"""What the ranks add up in each step, as one vector."""

import math

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch.parallel._batch.loss import DIVISORS_MAX, THE_FIX, Loss

_SUM, _COUNT, _PARTS, _FAILURES, _SUMMED, _NEW_LOSSES, _MOMENTS = range(7)
_USED = _MOMENTS + 4 * DIVISORS_MAX
_VARIANCE_MAX = 1e-10  # relative


class Totals:
    UNEVEN_MEANS = (
        "the loss changes when the batch is split: it is a mean over more terms in some samples "
        f"than in others, as with padding or class weights. {THE_FIX}"
    )

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector

    @classmethod
    def of(
        cls,
        losses: list[Loss],
        used: list[bool],
        has_failed: bool = False,
        has_new_loss: bool = False,
    ) -> "Totals":
        values = [0.0] * _USED
        values[_FAILURES] = has_failed
        values[_NEW_LOSSES] = has_new_loss
        for loss in losses:
            values[_SUMMED] += loss.is_summed
            if not loss.count:
                continue
            values[_SUM] += float(loss.value) * loss.factor
            values[_COUNT] += loss.count
            values[_PARTS] += 1
            for number, (divisor, must_scale) in enumerate(loss.divisors):
                each = float(divisor) / loss.count
                alone = each if must_scale else float(divisor)
                for place, value in enumerate((each, each**2, alone, alone**2)):
                    values[_MOMENTS + 4 * number + place] += value
        return cls(torch.tensor([*values, *used], dtype=torch.float64, device="cpu"))

    @property
    def count(self) -> float:
        """What the sum of the losses is divided by. With 0, the step changes nothing."""
        return 1 if self.vector[_SUMMED] else float(self.vector[_COUNT])

    @property
    def mean(self) -> float:
        return float(self.vector[_SUM]) / self.count if self.count else math.nan

    @property
    def has_new_loss(self) -> bool:
        """Whether any rank's loss had a form that has not been checked."""
        return bool(self.vector[_NEW_LOSSES])

    @property
    def has_failed(self) -> bool:
        return bool(self.vector[_FAILURES])

    @property
    def used(self) -> list[bool]:
        """For each trained weight, whether any rank has a gradient for it."""
        return self.vector[_USED:].bool().tolist()

    @property
    def has_even_means(self) -> bool:
        """Means of parts add up if each divisor is the same in all, or in proportion to each."""
        parts = float(self.vector[_PARTS])

        def varies(total: float, squares: float) -> bool:
            return parts * squares - total**2 > _VARIANCE_MAX * total**2

        moments = self.vector[_MOMENTS:_USED].view(-1, 4).tolist()
        return not any(varies(*each[:2]) and varies(*each[2:]) for each in moments)

    def require_even_means(self) -> None:
        if not self.has_even_means:
            raise UsageError(self.UNEVEN_MEANS)
