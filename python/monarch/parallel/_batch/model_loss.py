"""This module has the loss that calls the model itself, and what the user's losses may return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor, nn

from monarch._base.errors import UsageError


@dataclass
class ModelLoss:
    """A `ModelLoss` is the `compute_loss` of `parallelize`: a function of a model and a batch."""

    function: Callable[[nn.Module, Any], Any]
    #: Whether each call gives a term of the step's loss, so that they are added and not averaged.
    is_additive: bool = False

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        return self.function(model, batch)


def without_metrics(result: Any) -> tuple[Any, dict[str, Any]]:
    """Splits `(mean, metrics)` or `(sum, count, metrics)`. Any other result has no metrics."""
    if not (isinstance(result, tuple | list) and result and isinstance(result[-1], Mapping)):
        return result, {}
    *rest, named = result
    metrics: dict[str, Any] = {}
    for name, value in named.items():
        is_pair = isinstance(value, tuple) and len(value) == 2
        numbers = value if is_pair else (value,)
        if not (all(map(_is_number, numbers)) and isinstance(name, str)):
            raise UsageError(
                f"the loss's metric {name!r} must be one number or (sum, count), under a string"
            )
        detached = tuple(each.detach() if isinstance(each, Tensor) else each for each in numbers)
        metrics[name] = detached if is_pair else detached[0]
    return rest[0] if len(rest) == 1 else rest, metrics


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
