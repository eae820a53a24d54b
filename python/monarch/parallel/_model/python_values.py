"""This module lists the Python values that a model's code can reach, without copying any.

Two such lists show whether a call has changed something. The walk in `attributes` cannot serve
here: it copies tensors, which a trace would record as the model's work, and it has no limit of
depth, which globals need.
"""

import collections
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

ATOM_TYPES = type(None), bool, int, float, str
CODE_TYPES = type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module
_LIBRARIES = "logging", "monarch", "torch."
_DEPTH_MAX = 4
_PLAIN_VALUES_MAX = 1024


def outer_variables(kind: type) -> dict[tuple[int, str], Callable[[], Any]]:
    """Returns a getter for each global and closure variable that a class's `forward` names.

    A key is the id of the variable's scope, and its name.
    """
    defining_class = next(base for base in kind.__mro__ if "forward" in vars(base))
    function = inspect.unwrap(vars(defining_class)["forward"])
    if not isinstance(function, types.FunctionType):
        return {}
    scope, code = function.__globals__, function.__code__
    found: dict[tuple[int, str], Callable[[], Any]] = {
        (id(scope), name): functools.partial(scope.get, name)
        for name in code.co_names
        if name in scope
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        found[id(cell), name] = functools.partial(_value_in, cell)
    return found


def _value_in(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable is not bound yet
        return None


def plain_values(value: Any) -> list[Any]:
    """Returns the first numbers and strings among `value` and what it holds."""
    first = itertools.islice(_walk(value), _PLAIN_VALUES_MAX)
    return [each for each in first if isinstance(each, ATOM_TYPES)]


def reachable_values(value: Any) -> list[Any]:
    """Returns `value` and what it holds, to a fixed depth."""
    return [*_walk(value)]


def _walk(value: Any, depth: int = _DEPTH_MAX) -> Iterator[Any]:
    """Yields `value` and what it holds. It does not look into libraries' objects, as loggers."""
    members: Any = ()
    if isinstance(value, dict):
        members = value.values()
    elif isinstance(value, list | tuple | set | collections.deque):
        members = value
    elif not (
        isinstance(value, (Tensor, *ATOM_TYPES, *CODE_TYPES))
        or type(value).__module__.startswith(_LIBRARIES)
    ):
        members = getattr(value, "__dict__", {}).values()
    yield value
    if depth:
        for member in members:
            yield from _walk(member, depth - 1)


def differ(one: list[Any], other: list[Any]) -> bool:
    """Compares two results of `reachable_values` by identity."""
    return len(one) != len(other) or not all(map(operator.is_, one, other))
