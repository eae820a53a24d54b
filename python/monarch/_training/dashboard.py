"""The dashboard shows a card with a curve of losses for each run and each trainer."""

import itertools
import weakref
from typing import Any, Protocol

from monarch._runtime.telemetry import status

#: A curve of losses has about so many points.
CURVE_POINTS = 400


class Training(Protocol):
    """A `Training` is a run or a trainer."""

    def describe(self) -> dict[str, Any]:
        """Returns its `step`, `replicas`, `failures`, `goodput`, `losses` and `done`."""


_numbers = itertools.count(1)
_shown: weakref.WeakValueDictionary[int, Training] = weakref.WeakValueDictionary()
status.reporters["training"] = lambda: [
    {"run": number, **each.describe()} for number, each in list(_shown.items())
]


def show_on_dashboard(training: Training) -> None:
    """Shows it for as long as it exists."""
    _shown[next(_numbers)] = training
