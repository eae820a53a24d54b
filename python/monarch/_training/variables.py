"""This module finds the variables that the code of an object, such as a model, can reach.

Those are globals, class attributes, the variables of closures and default arguments. They belong to
the process, so all objects that it builds share them.
"""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from monarch._base.pinned_sources import is_users

#: This is the value of a variable that has none.
UNSET: Any = object()
FUNCTION_TYPES = types.FunctionType, staticmethod, classmethod, property

#: These packages keep only caches and settings in their variables.
_LIBRARIES = frozenset({"monarch", "numpy", "torch", "transformers", *sys.stdlib_module_names})
#: These methods are called although no code of the user names them.
_CALLED_IMPLICITLY = frozenset({"forward", "backward", "train", "__call__", "__next__"})
_STORES = frozenset({"STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"})


@dataclass(eq=False)
class Variable:
    """A variable is a name in a holder: a dict of globals, a cell, or an object with attributes."""

    holder: Any
    name: str
    #: This names the holder, in the same way in every process.
    scope: Any = None

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, UNSET)
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.name, UNSET)
        try:
            return getattr(self.holder, self._attribute())
        except (AttributeError, ValueError):  # an empty cell raises the second
            return UNSET

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if not isinstance(self.holder, dict):
            if value is UNSET:
                delattr(self.holder, self._attribute())
            else:
                setattr(self.holder, self._attribute(), value)
        elif value is UNSET:
            del self.holder[self.name]
        else:
            self.holder[self.name] = value

    def _attribute(self) -> str:
        return "cell_contents" if isinstance(self.holder, types.CellType) else self.name


class VariableFinder:
    """A finder follows code by the names that it uses, and gives each variable on the way once.

    A name in any function counts for every class, since the type of `x` in `x.name` is not known.
    Of an installed package it gives only the variables that the methods of its classes assign.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = {*_CALLED_IMPLICITLY, *names}
        self._assigned: set[str] = set()
        #: Each class, Python module and function whose attributes count, with its scope.
        self._holders: list[tuple[Any, Any]] = []
        self._seen: dict[Any, Any] = {}

    def add(self, subject: Any, scope: Any = None) -> list[Variable]:
        """Returns the new variables that `subject` leads to. `scope` says where it was found."""
        known = len(self.names), len(self._assigned), len(self._holders)
        found = [*self._follow(subject, scope)]
        while known != (known := (len(self.names), len(self._assigned), len(self._holders))):
            for holder, holder_scope in [*self._holders]:
                found += self._attributes(holder, holder_scope)
        return found

    def _is_new(self, key: Any, subject: Any) -> bool:
        is_new = key not in self._seen
        self._seen[key] = subject  # so that no other object gets its id
        return is_new

    def _take(self, variable: Variable, is_needed: bool = True) -> Iterator[Variable]:
        value = variable.get()
        if is_needed and self._is_new(variable.key, variable):
            yield variable
        yield from self._follow(value, (variable.scope, variable.name))

    def _follow(self, subject: Any, scope: Any) -> Iterator[Variable]:
        kind = type(subject)
        if not issubclass(kind, (*_CODE_HOLDERS, type, types.ModuleType)):
            subject = kind
        if not self._is_new(id(subject), subject):
            return
        if isinstance(subject, type):
            own = (each for each in subject.__mro__ if not _is_library(each.__module__))
            for base in own:
                if self._is_new((id(base), None), base):
                    self._holders.append((base, f"{base.__module__}.{base.__qualname__}"))
        elif isinstance(subject, types.ModuleType):
            if _is_users_module(subject):
                self._holders.append((vars(subject), subject.__name__))
        elif isinstance(subject, types.FunctionType):
            yield from self._in_function(subject, scope)
        else:
            for name in _CODE_HOLDERS[next(filter(_CODE_HOLDERS.__contains__, kind.__mro__))]:
                is_data = name in ("__self__", "args", "keywords")
                yield from self._take(Variable(subject, name, scope), is_data)

    def _in_function(self, function: types.FunctionType, scope: Any) -> Iterator[Variable]:
        if (inner := inspect.unwrap(function)) is not function:
            yield from self._follow(inner, (scope, "__wrapped__"))
        code, module = function.__code__, function.__globals__.get("__name__")
        is_own = is_users(code.co_filename)
        if _is_library(module) or not (is_own or "." in function.__qualname__):
            return
        named, assigned = _names_in(code)
        self.names.update(named)
        self._assigned.update(assigned)
        for name in named if is_own else assigned:
            value = function.__globals__.get(name, UNSET)
            is_data = not isinstance(value, (*FUNCTION_TYPES, type, types.ModuleType))
            is_needed = name in assigned or (is_data and value is not UNSET)
            yield from self._take(Variable(function.__globals__, name, module), is_needed)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__" and (is_own or name in assigned):
                yield from self._take(Variable(cell, name, scope))
        if is_own:
            for name in "__defaults__", "__kwdefaults__":
                yield from self._take(
                    Variable(function, name, scope), bool(getattr(function, name))
                )
            if vars(function):
                self._holders.append((vars(function), scope))

    def _attributes(self, holder: Any, scope: Any) -> Iterator[Variable]:
        is_class = isinstance(holder, type)
        present = vars(holder) if is_class else holder
        is_own = not is_class or _is_users_class(holder)
        for name in sorted(present.keys() & self.names | self._assigned):
            if name == "__init__" or isinstance(present.get(name), _BUILT_IN_DESCRIPTORS):
                continue
            is_needed = is_own or name in self._assigned
            if is_needed or isinstance(present[name], FUNCTION_TYPES):
                yield from self._take(Variable(holder, name, scope), is_needed)


#: The attributes through which each of these wrappers leads to a function or to its arguments.
_CODE_HOLDERS: dict[type, tuple[str, ...]] = {
    types.FunctionType: (),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_BUILT_IN_DESCRIPTORS = types.GetSetDescriptorType, types.MemberDescriptorType


def variables_of_users_modules() -> Iterator[Variable]:
    """Yields the globals of the user's own modules, and the attributes of the classes in them."""
    for module in filter(_is_users_module, [*sys.modules.values()]):
        scope = vars(module)
        classes = (each for each in [*scope.values()] if issubclass(type(each), type))
        for holder in scope, *(each for each in classes if each.__module__ == module.__name__):
            names = [*(holder if holder is scope else vars(holder))]
            yield from (Variable(holder, name) for name in names if not name.startswith("__"))


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_users_module(module: Any) -> bool:
    own = getattr(module, "__dict__", {})
    file = own.get("__file__")
    return isinstance(file, str) and is_users(file) and not _is_library(own.get("__name__"))


def _is_users_class(kind: type) -> bool:
    """A class that came by value is the user's, although its module is another here or absent."""
    module = sys.modules.get(kind.__module__)
    return module is None or kind.__module__ == "__main__" or _is_users_module(module)


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[list[str], list[str]]:
    """Returns the names that the code and its inner functions use, and those that they assign."""
    named = {*code.co_names}
    assigned = {each.argval for each in dis.get_instructions(code) if each.opname in _STORES}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_named, inner_assigned = _names_in(inner)
            named.update(inner_named)
            assigned.update(inner_assigned)
    return sorted(named), sorted(assigned)
