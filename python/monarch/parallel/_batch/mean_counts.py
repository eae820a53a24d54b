"""This module sees how many terms each metric of a loss is a mean of.

A metric need not be a mean over the loss's own terms. An accuracy beside a loss with class weights
is not, and neither is a mean over the samples beside one over the tokens.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__"}
_CONVERSIONS = {"detach", "clone", "to", "cpu", "float", "double", "item", "__float__"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_SUMS = {"sum", "count_nonzero"}
_SUM = object()  # in the place of a count


class MeanCounts:
    """`MeanCounts` is shown each call of torch in a loss, and follows its means and sums."""

    def __init__(self) -> None:
        #: By id: a result, which is kept so that its id stays its own, and its count.
        self._known: dict[int, tuple[Any, Any]] = {}

    def note(self, name: str, args: Sequence[Any], result: Any) -> None:
        is_number = result.dim() == 0 if isinstance(result, Tensor) else type(result) is float
        if is_number and args and (count := self._count_after(name, *args[:2])) is not None:
            self._known[id(result)] = result, count

    def with_counts(self, result: Any) -> Any:
        """Returns a loss's result with each metric that is a known mean as `(sum, count)`."""
        if not (isinstance(result, tuple | list) and result and isinstance(result[-1], Mapping)):
            return result
        return *result[:-1], {name: self._as_pair(each) for name, each in result[-1].items()}

    def _as_pair(self, metric: Any) -> Any:
        count = self._count_of(metric)
        return metric if count is None or count is _SUM else (metric * count, count)

    def _count_of(self, value: Any) -> Any:
        return self._known.get(id(value), (None, None))[1]

    def _count_after(self, name: str, first: Any, second: Any = None) -> Any:
        if name == "mean" and isinstance(first, Tensor):
            return first.numel()
        if name in _SUMS:
            return _SUM
        count = self._count_of(first)
        if name in DIVISIONS and count is _SUM:
            return None if getattr(second, "requires_grad", False) else second
        is_scaled = name in DIVISIONS | _PRODUCTS and isinstance(second, int | float)
        return count if is_scaled or name in _CONVERSIONS else None
