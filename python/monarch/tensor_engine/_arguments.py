"""This module pickles values that contain handles to objects on the workers.

A handle is a distributed tensor, an `OpaqueRef` or a `RemoteProcessGroup`. It is left out of the
pickle, and whoever unpickles supplies the object that takes its place.
"""

import threading
from pickle import loads
from typing import Any

import torch

from monarch._native import TensorRef
from monarch._runtime.hooks import NeedsInterceptor
from monarch._runtime.serialization.pickling import dumps

#: An input of an operation: a name for error messages, a handle, and whether it is written.
Operand = tuple[str, Any, bool]


class HasDistributedTensors(NeedsInterceptor):
    """A value with handles in it was pickled in the ordinary way."""


class _PicklingState(threading.local):
    """This holds the handles of the value that a thread is packing or unpacking."""

    collected: list[Any] | None = None
    replacements: list[Any] | None = None


_state = _PicklingState()


class PackedValue:
    """A packed value is a list of its `handles`, and a pickle of all the rest in `data`."""

    def __init__(self, value: object) -> None:
        self.handles: list[Any] = []
        outer = _state.collected
        _state.collected = self.handles
        try:
            self.data = dumps(value)
        finally:
            _state.collected = outer

    def operands(self, written: frozenset[int] = frozenset()) -> list[Operand]:
        """`written` has the indices of the handles that the operation changes."""
        return [
            (f"tensor {index + 1}", handle, index in written)
            for index, handle in enumerate(self.handles)
        ]


def unpack(data: bytes, replacements: list[Any]) -> Any:
    """Rebuilds a `PackedValue` from its `data`, with a replacement for each of its handles."""
    outer = _state.replacements
    _state.replacements = replacements
    try:
        return loads(data)
    finally:
        _state.replacements = outer


def reduce_handle(handle: object) -> tuple[Any, ...]:
    """Implements `__reduce_ex__` for a handle, which only a `PackedValue` can pickle."""
    if _state.collected is None:
        raise HasDistributedTensors(
            "a distributed tensor can be sent only as the argument of an endpoint or a remote "
            "function. To save it, fetch it with monarch.inspect"
        )
    _state.collected.append(handle)
    return _replacement, (len(_state.collected) - 1, isinstance(handle, torch.nn.Parameter))


def _replacement(index: int, is_parameter: bool) -> Any:
    assert _state.replacements is not None
    value = _state.replacements[index]
    return torch.nn.Parameter(value, requires_grad=False) if is_parameter else value


class OpaqueRef:
    """An `OpaqueRef` keeps a Python object on each worker. A remote function makes and returns it.

    The script then gets a handle without a value, which it can pass to other remote functions.
    """

    # Only the script's handle has these.
    _ref: TensorRef
    _group_ids: list[int]  # of the process groups that the value may hold

    def __init__(self, value: Any = None) -> None:
        self._value = value

    @property
    def value(self) -> Any:
        self._require_worker()
        return self._value

    @value.setter
    def value(self, value: Any) -> None:
        self._require_worker()
        self._value = value

    def _require_worker(self) -> None:
        if hasattr(self, "_ref"):
            raise RuntimeError("an OpaqueRef has its value only in a remote function")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_handle(self) if hasattr(self, "_ref") else (OpaqueRef, ())
