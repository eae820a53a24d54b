"""This module turns a message's value into a pickle and the buffers that travel beside it."""

import io
import linecache
import marshal
import pickle
import types
from typing import Any

import cloudpickle

from monarch import _native
from monarch._runtime.hooks import NeedsInterceptor
from monarch._runtime.serialization import (
    arrays,
    class_cache,
    class_versions,
    overlaps,
    tensors,
    unpicklable,
)


class _Chunks(list[Any]):
    """This file copies nothing: the pickler hands over large `bytes` objects as they are."""

    write = list.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This is cloudpickle, with our own handling of tensors, arrays, classes and code."""

    sent: list[overlaps.Sent]

    def dump_and_find_overlaps(self, value: object) -> dict[int, object]:
        self.sent = []
        self.dump(value)
        return overlaps.replacements(self.sent)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            return self._reduce_class(value)
        if type(value) is types.CodeType:
            # Cloudpickle would drop the file's name, and with it the source in tracebacks.
            source = linecache.cache.get(value.co_filename, ())
            in_memory = len(source) == 4 and source[1] is None  # as for a notebook's cell
            return _load_code, (marshal.dumps(value), source if in_memory else None)
        return (
            tensors.reduce(value, self.sent)
            or arrays.reduce(value, self.sent)
            or super().reducer_override(value)
        )

    def _reduce_class(self, cls: type) -> Any:
        return class_versions.with_version(cls, super().reducer_override(cls))


def _load_code(data: bytes, source: Any) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if source:
        linecache.cache[code.co_filename] = source
    return code


class _CachingPickler(_Pickler):
    """This pickler is for messages, and pickles each class from `__main__` only once.

    An actor's class does not go through it, since that shares its globals with its arguments.
    """

    def _reduce_class(self, cls: type) -> Any:
        return class_cache.reduce(cls, dumps) or super()._reduce_class(cls)


def dump(
    value: object, pickler: type[_Pickler] = _CachingPickler
) -> tuple[list[Any], list[pickle.PickleBuffer]]:
    """Returns the parts of the value's pickle, and its out-of-band buffers."""
    chunks = _Chunks()
    buffers: list[pickle.PickleBuffer] = []
    try:
        replacements = pickler(chunks, 5, buffers.append).dump_and_find_overlaps(value)
    except NeedsInterceptor:
        raise
    except (TypeError, pickle.PicklingError) as error:
        if place := unpicklable.find(value):
            hint = "create it where it is used, or move the code to a module that procs can import"
            raise type(error)(f"{error}, in {place}: {hint}") from None
        raise
    if replacements:
        wrapped = overlaps.wrap(chunks, buffers, replacements)
        chunks = _Chunks()
        buffers = []
        pickle.Pickler(chunks, 5, buffer_callback=buffers.append).dump(wrapped)
    return chunks, buffers


def dumps(value: object) -> bytes:
    """Returns one ordinary pickle, which holds its buffers."""
    file = io.BytesIO()
    if _Pickler(file, 5).dump_and_find_overlaps(value):
        # The places of overlapping tensors can only be given to a pickle with buffers beside it.
        return pickle.dumps(overlaps.wrap(*dump(value, _Pickler), {}), 5)
    return file.getvalue()


class PickledValue:
    """This is a pickled value inside a message, which the receiver opens when it is ready to."""

    def __init__(self, data: Any, buffers: list[Any]) -> None:
        self._data = data
        self._buffers = buffers

    @classmethod
    def of(cls, value: object) -> "PickledValue":
        chunks, buffers = dump(value, _Pickler)
        return cls(b"".join(chunks), buffers)

    @property
    def size(self) -> int:
        return sum(memoryview(each).nbytes for each in (self._data, *self._buffers))

    def open(self) -> Any:
        """Unpickles the value. It works once, so that this object does not keep the memory."""
        data, self._data = self._data, None
        buffers, self._buffers = self._buffers, []
        return pickle.loads(data, buffers=buffers)

    def __reduce__(self) -> tuple[Any, ...]:
        # One that is passed on holds memoryviews, which would become read-only bytes.
        buffers = [pickle.PickleBuffer(_native.memory_of(each)) for each in self._buffers]
        return PickledValue, (self._data, buffers)


_native.set_pickler(dump)
