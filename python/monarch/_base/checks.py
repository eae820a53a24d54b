"""These functions check the numbers that users give as arguments, and raise `UsageError`."""

import operator
from typing import Any

from monarch._base.errors import UsageError


def check_int(name: str, value: Any, least: int = 1, most: int = 2**62) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        raise UsageError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return operator.index(value)


def check_positive(name: str, value: Any, least: float = 0.0) -> float:
    if not isinstance(value, int | float) or not (value > 0 and value >= least):
        bound = f"from {least}" if least else "above 0"
        raise UsageError(f"{name} must be a number {bound}, not {value!r}")
    return value
