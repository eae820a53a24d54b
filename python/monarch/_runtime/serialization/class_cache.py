"""This module pickles a class from `__main__` once, not for every message with an instance.

Cloudpickle takes most of a millisecond over a small dataclass, and as long again to rebuild it.
Here the class travels as a stored pickle with an id, which a process that knows the id skips.
The pickle is made again when anything that went into it has been assigned to, and a class whose
changes cannot be seen that way is never stored.
"""

import collections
import dataclasses
import enum
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from operator import is_
from typing import Any, TypeVar

import cloudpickle

_K = TypeVar("_K")
_V = TypeVar("_V")

_CLASSES_MAX = 256  # past it, the cache starts again
_OBJECTS_MAX = 2000  # a class that reaches more is not stored
_ABSENT = repeat(...)  # for a global that may be defined later

_ATOMS = (type(None), bool, int, float, complex, str, bytes, type(...), types.CodeType)
_BUILT_IN = (
    types.BuiltinFunctionType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GenericAlias,
    types.UnionType,
    type(vars(collections.namedtuple("Any", "field"))["field"]),  # a named tuple's accessor
)


class _Untrackable(Exception):
    """A class reaches an object whose changes cannot be seen."""


class _Inputs:
    """This object remembers what the mutable places that a class's pickle depends on held."""

    def __init__(self, cls: type) -> None:
        self._readers: list[Callable[[], Iterable[object]]] = []
        self._seen: dict[int, object] = {}
        self._visit(cls)
        self._held = self._read()

    def unchanged(self) -> bool:
        now = self._read()
        return len(now) == len(self._held) and all(map(is_, now, self._held))

    def _read(self) -> list[object]:
        return list(chain.from_iterable([read() for read in self._readers]))

    def _track(self, read: Callable[[], Iterable[object]]) -> None:
        self._readers.append(read)
        for item in list(read()):
            self._visit(item)

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > _OBJECTS_MAX:
            raise _Untrackable
        if kind in (tuple, frozenset):
            self._visit_all(value)
        elif kind in (list, set):
            self._track(value.__iter__)
        elif kind is dict:
            self._track(value.keys)
            self._track(value.values)
        elif isinstance(value, type):
            if travels_by_value(value):
                self._visit_all([kind, *value.__bases__])
                self._track(vars(value).values)
        elif kind is types.FunctionType:
            if travels_by_value(value):
                self._visit_function(value)
        elif kind in (staticmethod, classmethod):
            self._visit(value.__func__)
        elif kind is property:
            self._visit_all([value.fget, value.fset, value.fdel])
        elif isinstance(value, enum.Enum):
            self._visit_all([kind, value.value])
        elif kind is dataclasses.Field:
            self._visit_all([value.default, value.default_factory, value.type])
        elif not _is_constant(value):
            raise _Untrackable

    def _visit_all(self, values: Iterable[object]) -> None:
        for value in values:
            self._visit(value)

    def _visit_function(self, function: types.FunctionType) -> None:
        scope = function.__globals__
        names = names_in(function.__code__)
        self._track(
            lambda: [function.__code__, function.__defaults__, *map(scope.get, names, _ABSENT)]
        )
        if cells := function.__closure__:
            self._track(lambda: [cell.cell_contents for cell in cells])
        self._visit_all([function.__kwdefaults__, vars(function) or None])


def _is_constant(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return not _is_registered(value.__name__)
    if isinstance(value, _BUILT_IN):
        return True
    return type(value).__module__ in ("typing", "dataclasses", "_abc")


def _is_registered(module: str) -> bool:
    """Tells whether the module or its package was given to `register_pickle_by_value`."""
    registered = cloudpickle.list_registry_pickle_by_value()
    return any(f"{module}.".startswith(f"{name}.") for name in registered)


def names_in(code: types.CodeType) -> set[str]:
    """Returns the names of globals and attributes that the code uses, at any depth."""
    inner = (names_in(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return set(code.co_names).union(*inner)


def travels_by_value(value: Any) -> bool:
    """Tells whether a class or a function is pickled whole, and not by its name."""
    module = value.__module__
    if module == "builtins":
        return False
    found: Any = None if module == "__main__" else sys.modules.get(module)
    for part in value.__qualname__.split("."):
        found = getattr(found, part, None)
    return found is not value or _is_registered(module)


# A sender keeps the inputs and the reduced form of each class, or None if it cannot be stored.
_by_class: dict[type, tuple[_Inputs, tuple[Any, ...]] | None] = {}
_by_id: dict[bytes, type] = {}


def reduce(cls: type, dumps: Callable[[type], bytes]) -> tuple[Any, ...] | None:
    """Reduces a class to its stored pickle, or returns None to leave it to cloudpickle."""
    if type(cls).__hash__ is None or not travels_by_value(cls):
        return None
    entry = _by_class.get(cls, ())
    if entry is None:
        return None
    if entry and entry[0].unchanged():
        return entry[1]
    data = dumps(cls)
    try:
        inputs = _Inputs(cls)
    except (_Untrackable, RecursionError, ValueError):  # the last from an empty cell
        return _remember(_by_class, cls, None)
    reduced = _load, (os.urandom(16), data)
    _remember(_by_class, cls, (inputs, reduced))
    return reduced


def _load(identity: bytes, data: bytes) -> type:
    known = _by_id.get(identity)
    return _remember(_by_id, identity, pickle.loads(data)) if known is None else known


def _remember(cache: dict[_K, _V], key: _K, value: _V) -> _V:
    if len(cache) >= _CLASSES_MAX:
        cache.clear()
    cache[key] = value
    return value
