"""This package trains in a way that survives failures, and ends with the same weights.

The names that `__all__` lacks are there for `monarch.parallel`, and are not public.
"""

import importlib
from typing import TYPE_CHECKING, Any

from monarch.ft._controller.run import Run, run, start
from monarch.ft._options import DiLoCo, LocalSGD
from monarch.ft._options import Options as Options
from monarch.ft._results import Failure, LostValue, Record, Result, TrainingError

if TYPE_CHECKING:
    from monarch.ft._rank.buckets import GradientSum as GradientSum
    from monarch.ft._rank.buckets import are_finite as are_finite
    from monarch.ft._rank.offer import Places as Places
    from monarch.ft._rank.replica import Replica
    from monarch.ft._rank.step import Part, Step

__all__ = [
    "DiLoCo",
    "Failure",
    "LocalSGD",
    "LostValue",
    "Part",
    "Record",
    "Replica",
    "Result",
    "Run",
    "Step",
    "TrainingError",
    "run",
    "start",
]

# These import torch, which the process that supervises the replicas does without.
_LAZY = {
    "Replica": "_rank.replica",
    "Step": "_rank.step",
    "Part": "_rank.step",
    "GradientSum": "_rank.buckets",
    "Places": "_rank.offer",
    "are_finite": "_rank.buckets",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
