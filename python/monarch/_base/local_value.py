"""A `LocalValue` passes an object to another actor of the same process, as that very object."""

import itertools
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")

_keys = itertools.count()
_untaken: dict[int, Any] = {}


class LocalValue(Generic[_T]):
    """A `LocalValue` stands for an object in a message, which would otherwise hold a copy."""

    def __init__(self, value: _T) -> None:
        self._key = next(_keys)
        _untaken[self._key] = value

    def take(self) -> _T:
        """Works once, and only in the process that made it."""
        value: _T = _untaken.pop(self._key)
        return value
