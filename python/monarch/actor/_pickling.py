"""Turns a message's value into a pickle and the buffers that travel beside it."""

import pickle
import sys
from typing import Any

import cloudpickle

from monarch import _native
from monarch.actor import _class_cache, _tensors


class _Chunks(list[Any]):
    """A file that copies nothing: the pickler hands over large `bytes` objects as they are."""

    write = list.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    caches_classes = True

    def reducer_override(self, value: Any) -> Any:
        if self.caches_classes and isinstance(value, type):
            reduced = _class_cache.reduce(value)
        else:
            torch = sys.modules.get("torch")
            reduced = _tensors.reduce(torch, value) if torch else None
        return reduced or super().reducer_override(value)


class _CodePickler(_Pickler):
    # An actor's class shares its globals with the rest of the constructor's arguments.
    caches_classes = False


def dump(
    value: object, pickler: type[_Pickler] = _Pickler
) -> tuple[list[Any], list[pickle.PickleBuffer]]:
    chunks = _Chunks()
    buffers: list[pickle.PickleBuffer] = []
    pickler(chunks, 5, buffers.append).dump(value)
    return chunks, buffers


class Sealed:
    """A pickled value inside a message, which the receiver opens when it is ready to."""

    def __init__(self, data: Any, buffers: list[Any]) -> None:
        self._data = data
        self._buffers = buffers

    @classmethod
    def of(cls, value: object) -> "Sealed":
        chunks, buffers = dump(value, _CodePickler)
        return cls(b"".join(chunks), buffers)

    def open(self) -> Any:
        """Works once, so that this object does not keep the memory."""
        data, buffers, self._data, self._buffers = self._data, self._buffers, None, []
        return pickle.loads(data, buffers=buffers)


_native.set_pickler(dump)
