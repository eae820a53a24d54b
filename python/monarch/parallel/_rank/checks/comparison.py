"""Compares what a few rows gave together with what they gave apart."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch.parallel._batch.batch import Batch, TensorTree, joined
from monarch.parallel._batch.loss import THE_FIX, Criterion, Loss
from monarch.parallel._batch.split_report import SplitReport, Weighting
from monarch.parallel._rank.totals import Totals

# Relative differences. Rounding gives less; so does noise that stays on, beside a wrong loss.
CPU_MIXING, GPU_MIXING, HALF_MIXING = 1e-3, 1e-2, 0.3
_RANDOM_LOSS = 0.3


@dataclass
class Result:
    batch: Batch
    output: TensorTree
    loss: Loss | None
    #: What it left in those that training changes.
    buffers: dict[str, Tensor]
    #: The states in which it left the model's own random generators.
    generators: dict[Any, Any]


class Comparison:
    """`mixing` is the relative difference that rounding cannot explain."""

    def __init__(
        self, criterion: Criterion, mixing: float, whole: Result, again: Result, *pieces: Result
    ) -> None:
        self._criterion, self._mixing, self._whole, self._pieces = criterion, mixing, whole, pieces
        repeated = map(_difference, whole.output.leaves, again.output.leaves)
        self._is_random = max(repeated, default=0) > mixing / 100
        columns = zip(*(each.output.leaves for each in (whole, *pieces)), strict=False)
        differences = [
            _difference(tensor, torch.cat(own))
            for tensor, *own in columns
            if tensor.dim()
            and all(each.shape == (len(tensor) / len(own), *tensor.shape[1:]) for each in own)
        ]
        if whole.batch.terms is not None:  # a collator may order, pad and draw as it likes
            self._is_random |= not _have_same_values(whole, pieces)
            differences = []
        self._noise = max(differences, default=1e-5 if mixing < HALF_MIXING else mixing / 100)

    def coupling(self, split_report: SplitReport, padded: list[Result]) -> str:
        """Why the batch cannot be split, or "". It notes how the parts' losses add up. `padded`
        has the same rows, together and apart, with uneven labels."""
        if not self._is_random and self._noise > self._mixing:
            return (
                "the model's result for a sample depends on the other samples, so the batch cannot "
                "be split. Are they in the first dimension, as with batch_first=True? If it is "
                "meant to, use a strategy with data, shard and micro_batches of 1"
            )
        if self._whole.loss is None:
            return ""
        plain = [self._whole, *self._pieces]
        if padded and not self._find_weighting(split_report, [plain, padded]):
            return ""
        split_report.needs_even_labels |= bool(padded)
        return self._find_weighting(split_report, [plain])

    def can_join(self, split_report: SplitReport, row_axes: list[list[int]]) -> bool:
        """Whether the results of the parts make up that of the batch."""
        parts = [
            self._criterion.for_joining(each.output, each.batch, self._whole.batch, split_report)
            for each in self._pieces
        ]
        try:
            found = TensorTree.of(joined(parts, row_axes))
        except UsageError:
            return False
        expected = self._whole.output
        if not self._pieces[0].output.is_like(expected):
            return False
        return all(
            one.shape == other.shape
            and (self._is_random or _difference(one, other) <= self._mixing)
            for one, other in zip(expected.leaves, found.leaves, strict=True)
        )

    def _find_weighting(self, split_report: SplitReport, trials: list[list[Result]]) -> str:
        """Gives the complaint if there is none. Within rounding several may do, and then the one
        that a divisor of the loss grows with wins."""
        complaints, fitting = [], []
        for weighting in self._criterion.weightings(split_report.weighting):
            if weighting is Weighting.DIVISOR and self._growing_place() is None:
                continue
            weighed = [[self._weighed(each, weighting) for each in trial] for trial in trials]
            complaints.append(next(filter(None, map(self._complaint, weighed)), ""))
            if not complaints[-1]:
                fitting.append((weighting, _growing([*itertools.chain(*weighed)])))
        if not fitting:
            return complaints[0]
        split_report.weighting, growing = next((each for each in fitting if each[1]), fitting[0])
        assert self._whole.loss
        loss, batch = self._whole.loss, self._whole.batch
        split_report.growing_divisors[loss.form] = growing
        if (
            split_report.weighting is Weighting.DIVISOR
            and (place := self._growing_place()) is not None
        ):
            per_row = float(loss.divisors[place][0]) / (batch.terms or batch.rows)
            split_report.weighing_divisors[loss.form] = place, per_row
        return ""

    def _weighed(self, result: Result, weighting: Weighting) -> Loss:
        assert result.loss
        count = self._criterion.count(result.batch, weighting)
        if weighting is Weighting.DIVISOR and (place := self._growing_place()) is not None:
            count = float(result.loss.divisors[place][0])
        return result.loss.weighed(count, weighting)

    def _growing_place(self) -> int | None:
        """Of the first divisor that is, for all rows, the sum of what it is for their parts."""
        losses = [each.loss for each in (self._whole, *self._pieces) if each.loss]
        if len({(each.form, len(each.divisors)) for each in losses}) > 1:
            return None
        if not losses[0].is_made_of_means:
            return None
        for place in range(len(losses[0].divisors)):
            whole, *parts = (float(each.divisors[place][0]) for each in losses)
            if whole > 0 and math.isclose(whole, sum(parts), rel_tol=1e-5):
                return place
        return None

    def _complaint(self, losses: list[Loss]) -> str:
        whole, *pieces = losses
        together, apart = Totals.of([whole], []), Totals.of(pieces, [])
        if not apart.has_even_means:
            return Totals.UNEVEN_MEANS
        rounding = max(4 * torch.finfo(whole.value.dtype).eps, self._mixing**2 / 10, 1e-5)
        tolerance = _RANDOM_LOSS if self._is_random else rounding + 10 * self._noise
        scale = max(abs(Totals.of([each], []).mean) if each.count else 0 for each in pieces)
        # A loss near 0 moves by far more than its own rounding.
        allowed = tolerance * scale + 4 * self._noise * scale**0.5 + 1e-7
        if abs(together.mean - apart.mean) > allowed:
            return (
                f"the loss changes when the batch is split: it is {together.mean:.6g} for "
                f"{self._whole.batch.rows} samples, but {apart.mean:.6g} from their parts. "
                + THE_FIX
            )
        return ""


def _growing(losses: list[Loss]) -> set[int]:
    """The divisors that were in proportion to the count. In later steps they must be so too."""
    counted = [each for each in losses if each.count and each.form == losses[0].form]
    columns = zip(
        *([float(d) / each.count for d, _ in each.divisors] for each in counted), strict=False
    )
    are_counts_equal = len({each.count for each in counted}) < 2
    return {
        number
        for number, ratios in enumerate(columns)
        if not are_counts_equal and max(ratios) - min(ratios) <= 1e-6 * abs(max(ratios))
    }


def _have_same_values(whole: Result, pieces: Sequence[Result]) -> bool:
    """Whether the collator gave the same elements for the samples together as apart."""

    def summary(results: Sequence[Result]) -> list[float]:
        leaves = [torch.as_tensor(leaf) for each in results for leaf in each.batch.numbers()]
        return [
            sum(each.numel() for each in leaves),
            sum(float(each.double().sum()) for each in leaves),
        ]

    return torch.allclose(torch.tensor(summary([whole])), torch.tensor(summary(pieces)))


def _difference(one: Any, other: Any) -> float:
    if not one.is_floating_point() or one.shape != other.shape:
        return 0
    one, other = (each.double().nan_to_num(0, 0, 0) for each in (one, other))
    return float((one - other).norm() / one.norm().clamp(1e-30))
