"""`GuardCollector` lists the Python values that a step can reach, so that any change shows."""

import contextvars
import ctypes
import dis
import functools
import gc
import hashlib
import io
import logging
import os
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MappingView
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from monarch._torch.dispatch import no_dispatch
from monarch._torch.modules import dicts_used_by_call
from monarch._torch.optimizers import step_hook_dicts
from monarch._torch.tensors import gradient_hook_dicts, version_of
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._replay.call_tracer import CallTracer
from monarch.tensor_engine._replay.origins import CodeOrigin, origin_of, origin_of_file

#: A step that reaches more objects, or more bytes in arrays and in lists of plain values, is not
#: replayed. Checking them would take longer than running it.
OBJECTS_MAX, BYTES_MAX = 100_000, 16 << 20
_PLAIN = frozenset((bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device))
_CONTAINERS = dict, list, tuple, deque, set, frozenset
_OPAQUE = logging.Logger, threading.Thread, io.IOBase
# What these modules of Python define describes code, and does not change.
_DESCRIBING = frozenset(("typing", "types", "dataclasses", "inspect", "re"))
_MODULE_INTERNALS = vars(nn.Module()).keys() - {"training"}


class PlainValues(tuple[Any, ...]):
    """This tuple holds the plain items of a container, which are compared all at once."""


class GuardCollector:
    """A collector walks from a step's function through all that its code can reach.

    The result is a flat list of objects, which are compared by identity, and of plain values.
    """

    def __init__(self, tracer: CallTracer) -> None:
        self._tracer = tracer
        self.is_too_large = False
        self._bytes = 0
        # Only these attributes of a module or a class are followed.
        self._names = {"forward", "__call__", "__getitem__", "__getattr__"}

    @functools.cached_property
    def _names_that_ran(self) -> frozenset[str]:
        """Of torch's objects, only these attributes and those in `_names` are followed."""
        return frozenset().union(*(_names_in(code).attributes for code in self._tracer.ran))

    def collect(self, roots: Iterable[Any]) -> list[Any]:
        """Returns the list. If there is too much to reach, that list is like no other."""
        queue = [*roots, os.environ._data]  # type: ignore[attr-defined]
        for code, variables in self._tracer.code_outside_platform():
            queue += self._globals_of(code, variables)
        # A walk may find code that names more attributes, which the next one must follow.
        while not self.is_too_large:
            known = len(self._names)
            found = self._walk(deque(queue))
            if len(self._names) == known and not self.is_too_large:
                return found
        return [object()]

    def _walk(self, queue: deque[Any]) -> list[Any]:
        found: list[Any] = []
        # This keeps the objects alive, so that no id recurs.
        seen: dict[int, object] = {id(sys.modules): None}
        self._bytes = 0
        while queue and not self.is_too_large:
            value = queue.popleft()
            if type(value) in _PLAIN or id(value) in seen:
                found.append(value._ref.id if type(value) is Tensor else value)
                continue
            seen[id(value)] = value
            if isinstance(value, Tensor):
                identity = value._ref.id, value.requires_grad, hash(value._ref.layout)
                found.append(PlainValues(identity))
                hooks = gradient_hook_dicts(value)
                if any(hooks):
                    queue += hooks
                queue += vars(value).values()
                continue
            found.append(value)
            try:
                self._visit(value, found, queue)
            except Exception:  # from an object that cannot be looked into
                found.append(object())
            self.is_too_large = len(seen) > OBJECTS_MAX or self._bytes > BYTES_MAX
        return found

    def _visit(self, value: Any, found: list[Any], queue: deque[Any]) -> None:
        """Adds an object's own state to `found`, and what it refers to to `queue`."""
        kind: Any = type(value)
        if base := _container_type(kind):
            self._bytes += 8 * base.__len__(value)
            if self._bytes > BYTES_MAX:
                return
            items = [*base.__iter__(value)]
            if base is dict:
                items += dict.values(value)
            if _PLAIN.issuperset(map(type, items)):
                found.append(PlainValues(items))
            else:
                found.append(len(items))
                queue += items
            queue += getattr(value, "__dict__", {}).values()
        elif isinstance(value, nn.Module):
            queue += kind, *_settings_of_module(value)
        else:
            found.append(self._hidden_state(value))
            queue += self._referents(value)

    def _referents(self, value: Any) -> Iterable[Any]:
        kind: Any = type(value)
        if isinstance(value, Optimizer) and origin_of(kind) is CodeOrigin.PLATFORM:
            return value.param_groups, value.state, *step_hook_dicts(value)
        if kind is types.FunctionType:
            return self._variables_of(value)
        if kind is types.MethodType:
            return value.__self__, value.__func__
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            return () if isinstance(value.__self__, types.ModuleType) else (value.__self__,)
        if issubclass(kind, type | types.ModuleType):
            return self._named_attributes(value)
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, property | staticmethod | classmethod):
            return (value.fget if isinstance(value, property) else value.__func__,)
        if isinstance(value, weakref.ref | contextvars.ContextVar):
            return (value() if isinstance(value, weakref.ref) else value.get(None),)
        if isinstance(value, types.MappingProxyType | MappingView | types.CellType):
            return gc.get_referents(value)
        return () if isinstance(value, _OPAQUE) else self._attributes(value)

    def _attributes(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        module = str(kind.__module__)
        if module in _DESCRIBING and kind is not types.SimpleNamespace:
            return []
        if module.startswith("monarch."):  # such as a replayed or remote function
            return [getattr(value, "__dict__", {}).get("_function")]
        own = dict(getattr(value, "__dict__", {}))
        own.update((name, getattr(value, name, None)) for name in _slots_of(kind))
        if module.startswith("torch."):  # most of their state, such as a dataset, plays no part
            named, ran = self._names, self._names_that_ran
            return [item for name, item in own.items() if name in named or name in ran]
        compiled = gc.get_referents(value) if origin_of(kind) is CodeOrigin.LIBRARY else ()
        return [kind, *own.values(), *compiled]

    def _variables_of(self, function: types.FunctionType) -> list[Any]:
        code = function.__code__
        origin = origin_of_file(code.co_filename)
        if origin is CodeOrigin.PLATFORM or (
            origin is CodeOrigin.LIBRARY and code not in self._tracer.ran
        ):
            return [vars(function).get("__wrapped__")]
        cells = [c.cell_contents for c in function.__closure__ or () if c != types.CellType()]
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        own = code, *cells, *defaults, *vars(function).values()
        return [*own, *self._globals_of(code, function.__globals__)]

    def _globals_of(self, code: types.CodeType, variables: dict[str, Any]) -> list[Any]:
        names = _names_in(code)
        self._names |= names.attributes
        return [*map(variables.get, names.variables), *map(sys.modules.get, names.imports)]

    def _named_attributes(self, value: type | types.ModuleType) -> Iterator[Any]:
        """Gives the attributes that the step's code names.

        Of the user's own classes and modules it also gives all plain ones, since a name may be
        computed.
        """
        origin, own = origin_of(value), vars(value)
        if isinstance(value, type):
            if origin is CodeOrigin.PLATFORM:
                return
            yield from value.__bases__
        if origin is CodeOrigin.USER and own.get("__name__") != "__main__":
            yield from (v for name, v in own.items() if name in self._names or type(v) in _PLAIN)
        else:
            yield from (own[name] for name in sorted(own.keys() & self._names))

    def _hidden_state(self, value: Any) -> object:
        """Returns what can change in an object without any item or attribute changing."""
        kind: Any = type(value)
        if issubclass(kind, type | types.ModuleType | types.FunctionType):
            return None
        if isinstance(value, torch.Tensor):
            return self._state_of_tensor(value)
        if isinstance(value, logging.Logger):
            return value.getEffectiveLevel(), value.disabled, value.manager.disable
        if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
            return value.getstate()
        if str(kind.__module__).startswith("numpy.random") and hasattr(value, "normal"):
            return repr(getattr(value, "bit_generator", value).__getstate__())
        if isinstance(value, torch.Generator):
            return bytes(value.get_state().tolist())
        if hasattr(kind, "__next__") and not hasattr(kind, "write"):
            return object()  # nothing tells whether it has moved on
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
            return value.shape, self._digest(value.nbytes, value.tobytes)
        try:
            view = memoryview(value)
        except (TypeError, ValueError):
            return None
        return self._digest(view.nbytes, view.tobytes)

    def _state_of_tensor(self, tensor: torch.Tensor) -> object:
        """Hashes a local tensor, whose version would miss a change through `.data` or numpy."""

        def elements() -> bytes:
            with no_dispatch():
                dense = tensor.detach().to_dense().to("cpu").contiguous()
                return ctypes.string_at(dense.data_ptr(), dense.nbytes)

        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.is_meta or tensor.is_nested:
            return None if tensor.is_inference() else version_of(tensor)
        return tuple(tensor.shape), self._digest(tensor.numel() * tensor.element_size(), elements)

    def _digest(self, size: int, read: Callable[[], bytes]) -> bytes:
        self._bytes += size
        return hashlib.sha1(read()).digest() if self._bytes <= BYTES_MAX else b""


def _settings_of_module(module: nn.Module) -> list[Any]:
    held = dicts_used_by_call(module)
    attributes = (item for name, item in vars(module).items() if name not in _MODULE_INTERNALS)
    return [*attributes, *(item for some in held for item in some.values())]


@functools.lru_cache(1024)
def _container_type(kind: type) -> Any:
    """Returns the class's built-in container base, whose methods run no user's code."""
    return next((each for each in _CONTAINERS if issubclass(kind, each)), None)


@functools.lru_cache(1024)
def _slots_of(kind: type) -> list[str]:
    if kind.__module__ == "builtins":
        return []
    members = (member for base in kind.__mro__ for member in vars(base).values())
    return [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]


class _Names:
    """These are the names that some code uses, with those of the functions that it defines."""

    def __init__(self, code: types.CodeType) -> None:
        inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
        instructions = list(dis.get_instructions(code))
        variables = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
        imports = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
        strings = (each for each in code.co_consts if isinstance(each, str))
        self.variables: list[str] = sorted(variables.union(*(each.variables for each in inner)))
        self.imports: list[str] = sorted(imports.union(*(each.imports for each in inner)))
        #: These are all the strings that could be the name of an attribute.
        self.attributes: frozenset[str] = frozenset((*code.co_names, *strings)).union(
            *(each.attributes for each in inner)
        )


_names_in = functools.lru_cache(4096)(_Names)
