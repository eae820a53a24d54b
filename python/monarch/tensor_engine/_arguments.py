"""Any value with distributed tensors in it, taken apart for a journey."""

import threading
from pickle import loads
from typing import Any

import torch

from monarch._native import TensorRef
from monarch._runtime.serialization.pickling import HasDistributedTensors, dumps


class _Local(threading.local):
    found: list[Any] | None = None  # while a parcel is packed
    given: list[Any] | None = None  # while one is opened


local = _Local()


class Parcel:
    """`parts` are the tensors, `OpaqueRef`s and groups, and `data` is a pickle of all else."""

    def __init__(self, value: object) -> None:
        self.parts: list[Any] = []
        before, local.found = local.found, self.parts
        try:
            self.data = dumps(value)
        finally:
            local.found = before

    def uses(self, written: frozenset[int] = frozenset()) -> list[tuple[str, Any, bool]]:
        return [(f"tensor {n + 1}", part, n in written) for n, part in enumerate(self.parts)]


def unpack(data: bytes, parts: list[Any]) -> Any:
    before, local.given = local.given, parts
    try:
        return loads(data)
    finally:
        local.given = before


def placeholder(part: object) -> tuple[Any, ...]:
    if local.found is None:
        raise HasDistributedTensors(
            "a distributed tensor can be sent only as the argument of an endpoint or a remote "
            "function. To save it, fetch it with monarch.inspect"
        )
    local.found.append(part)
    return _part, (len(local.found) - 1, isinstance(part, torch.nn.Parameter))


def _part(index: int, is_parameter: bool) -> Any:
    assert local.given is not None
    part = local.given[index]
    return torch.nn.Parameter(part, requires_grad=False) if is_parameter else part


class OpaqueRef:
    """A Python object that stays on each worker. A remote function makes it, and returns it."""

    _ref: TensorRef
    _groups: list[int]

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
        return placeholder(self) if hasattr(self, "_ref") else (OpaqueRef, ())
