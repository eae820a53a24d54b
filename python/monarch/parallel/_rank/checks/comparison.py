"""This module compares what a few rows gave in one call with what they gave in separate calls."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._training.tensor_tree import TensorTree
from monarch.parallel._batch.batch import Batch, joined
from monarch.parallel._batch.loss import LOSS_ADVICE, Loss, LossAdapter
from monarch.parallel._batch.split_report import SplitReport, Weighting
from monarch.parallel._rank.totals import StepTotals

#: A larger relative difference between results is no rounding, and shows that rows are mixed.
CPU_TOLERANCE, GPU_TOLERANCE, HALF_TOLERANCE = 1e-3, 1e-2, 0.3
#: Losses may differ by this much if the model has noise that cannot be turned off.
_RANDOM_LOSS_TOLERANCE = 0.3


@dataclass
class TrialResult:
    """This is what one trial call of the model has given."""

    batch: Batch
    output: TensorTree
    loss: Loss | None
    #: The values that it left in the buffers that training changes.
    buffers: dict[str, Tensor]
    #: The states in which it left the model's own random generators.
    generators: dict[Any, Any]


class Comparison:
    """This compares the results of some rows: called `together`, together `again`, and `apart`.

    `threshold` is the relative difference that rounding cannot explain.
    """

    def __init__(
        self,
        loss_adapter: LossAdapter,
        threshold: float,
        together: TrialResult,
        again: TrialResult,
        *apart: TrialResult,
    ) -> None:
        self._loss_adapter = loss_adapter
        self._threshold = threshold
        self._together = together
        self._apart = apart
        # If two equal calls differ, the model has noise that could not be turned off.
        repeated = map(_difference, together.output.leaves, again.output.leaves)
        self._is_random = max(repeated, default=0) > threshold / 100
        if together.loss and again.loss and loss_adapter.calls_model:  # no result shows then
            self._is_random |= _difference(together.loss.value, again.loss.value) > threshold / 100
        columns = zip(*(each.output.leaves for each in (together, *apart)), strict=False)
        differences = [
            _difference(tensor, torch.cat(own))
            for tensor, *own in columns
            if tensor.dim()
            and all(each.shape == (len(tensor) / len(own), *tensor.shape[1:]) for each in own)
        ]
        if together.batch.terms is not None:  # a collator may order, pad and draw as it likes
            self._is_random |= not _have_same_values(together, apart)
            differences = []
        usual_rounding = 1e-5 if threshold < HALF_TOLERANCE else threshold / 100
        #: The largest relative difference between a result together and that result apart.
        self._noise = max(differences, default=usual_rounding)

    def coupling(self, split_report: SplitReport, padded: list[TrialResult]) -> str:
        """Returns why the batch cannot be split, or "". It notes in the report how losses add up.

        `padded` has the results of the same rows with uneven labels, together and then apart.
        """
        if not self._is_random and self._noise > self._threshold:
            return (
                "the model's result for a sample depends on the other samples, so the batch cannot "
                "be split. Are they in the first dimension, as with batch_first=True? If it is "
                "meant to, use a strategy with data, shard and micro_batches of 1"
            )
        if self._together.loss is None or self._together.loss.is_gathered:
            return ""
        plain = [self._together, *self._apart]
        if padded and not self._find_weighting(split_report, [plain, padded]):
            return ""
        split_report.needs_even_labels |= bool(padded)
        return self._find_weighting(split_report, [plain])

    def can_join(self, split_report: SplitReport, row_axes: list[list[int]]) -> bool:
        """Returns whether the results of the separate calls join into that of the batch."""
        outputs = [
            self._loss_adapter.for_joining(
                each.output, each.batch, self._together.batch, split_report
            )
            for each in self._apart
        ]
        try:
            found = TensorTree.of(joined(outputs, row_axes))
        except UsageError:
            return False
        expected = self._together.output
        if not self._apart[0].output.is_like(expected):
            return False
        return all(
            one.shape == other.shape
            and (self._is_random or _difference(one, other) <= self._threshold)
            for one, other in zip(expected.leaves, found.leaves, strict=True)
        )

    def _find_weighting(self, split_report: SplitReport, trials: list[list[TrialResult]]) -> str:
        """Notes a weighting under which the losses add up, or else returns what is wrong.

        Several may fit within rounding. Then one wins whose count a divisor of the loss grows with.
        """
        mismatches, fitting = [], []
        for weighting in self._loss_adapter.weightings(split_report.weighting):
            if weighting is Weighting.DIVISOR and self._growing_divisor() is None:
                continue
            weighed = [[self._weighed(each, weighting) for each in trial] for trial in trials]
            mismatches.append(next(filter(None, map(self._mismatch, weighed)), ""))
            if not mismatches[-1]:
                fitting.append((weighting, _proportional_divisors([*itertools.chain(*weighed)])))
        if not fitting:
            return mismatches[0]
        split_report.weighting, growing = next((each for each in fitting if each[1]), fitting[0])
        assert self._together.loss
        loss, batch = self._together.loss, self._together.batch
        split_report.growing_divisors[loss.signature] = growing
        index = self._growing_divisor() if split_report.weighting is Weighting.DIVISOR else None
        if index is not None:
            per_row = float(loss.divisors[index][0]) / (batch.terms or batch.rows)
            split_report.weighing_divisors[loss.signature] = index, per_row
        return ""

    def _weighed(self, result: TrialResult, weighting: Weighting) -> Loss:
        assert result.loss
        count = self._loss_adapter.count(result.batch, weighting)
        if weighting is Weighting.DIVISOR and (index := self._growing_divisor()) is not None:
            count = float(result.loss.divisors[index][0])
        return result.loss.weighed(count, weighting)

    def _growing_divisor(self) -> int | None:
        """Returns the index of the first divisor that is, for all rows, the sum of those apart."""
        losses = [each.loss for each in (self._together, *self._apart) if each.loss]
        if len({(each.signature, len(each.divisors)) for each in losses}) > 1:
            return None
        if not losses[0].is_made_of_means:
            return None
        for index in range(len(losses[0].divisors)):
            together, *apart = (float(each.divisors[index][0]) for each in losses)
            if together > 0 and math.isclose(together, sum(apart), rel_tol=1e-5):
                return index
        return None

    def _mismatch(self, losses: list[Loss]) -> str:
        """Returns why the other losses do not add up to the first, or "" if they do."""
        first, *others = losses
        together, apart = StepTotals.of([first], []), StepTotals.of(others, [])
        if not apart.has_even_means:
            return StepTotals.UNEVEN_MEANS
        rounding = max(4 * torch.finfo(first.value.dtype).eps, self._threshold**2 / 10, 1e-5)
        tolerance = _RANDOM_LOSS_TOLERANCE if self._is_random else rounding + 10 * self._noise
        scale = max(abs(StepTotals.of([each], []).mean) if each.count else 0 for each in others)
        # A loss near 0 moves by far more than its own rounding.
        allowed = tolerance * scale + 4 * self._noise * scale**0.5 + 1e-7
        if abs(together.mean - apart.mean) > allowed:
            return (
                f"the loss changes when the batch is split: it is {together.mean:.6g} for "
                f"{self._together.batch.rows} samples, but {apart.mean:.6g} from their parts. "
                + LOSS_ADVICE
            )
        return ""


def _proportional_divisors(losses: list[Loss]) -> set[int]:
    """Returns the divisors that were in proportion to the count, as they must be in later steps."""
    counted = [each for each in losses if each.count and each.signature == losses[0].signature]
    columns = zip(
        *([float(d) / each.count for d, _ in each.divisors] for each in counted), strict=False
    )
    are_counts_equal = len({each.count for each in counted}) < 2
    return {
        number
        for number, ratios in enumerate(columns)
        if not are_counts_equal and max(ratios) - min(ratios) <= 1e-6 * abs(max(ratios))
    }


def _have_same_values(together: TrialResult, apart: Sequence[TrialResult]) -> bool:
    """Returns whether the collator gave the same elements for the samples together as apart."""

    def summary(results: Sequence[TrialResult]) -> list[float]:
        leaves = [torch.as_tensor(leaf) for each in results for leaf in each.batch.numbers()]
        return [
            sum(each.numel() for each in leaves),
            sum(float(each.double().sum()) for each in leaves),
        ]

    return torch.allclose(torch.tensor(summary([together])), torch.tensor(summary(apart)))


def _difference(one: Any, other: Any) -> float:
    if not one.is_floating_point() or one.shape != other.shape:
        return 0
    if one.dtype is torch.float32:  # for large logits, the copies below take longer than the model
        scale, distance = float(one.norm()), float(torch.dist(one, other))
        if scale > 1e-10 and math.isfinite(scale + distance):
            return distance / scale
    one, other = (each.double().nan_to_num(0, 0, 0) for each in (one, other))
    return float((one - other).norm() / one.norm().clamp(1e-30))
