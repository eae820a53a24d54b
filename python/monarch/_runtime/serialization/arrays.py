"""Sends a NumPy array so that `_overlaps` can put it in memory that it shares with others."""

import pickle
import sys
from typing import Any

from monarch._runtime.serialization.overlaps import Place, Sent


def reduce(value: Any, sent: list[Sent]) -> tuple[Any, ...] | None:
    """None for anything but a plain array with elements that are not objects."""
    numpy: Any = sys.modules.get("numpy")
    if type(value) is not getattr(numpy, "ndarray", None):
        return None
    if value.dtype.hasobject or not value.nbytes:
        return None
    if value.flags.forc and value.dtype.kind in "biufc":
        reduced: tuple[Any, ...] = value.__reduce_ex__(5)
        if isinstance(buffer := reduced[1][0], pickle.PickleBuffer):
            sent.append((buffer, value, False, True))
            return reduced
    order = "F" if value.flags.f_contiguous else "C"
    packed = value if value.flags.forc and value.flags.writeable else value.copy(order)
    buffer = pickle.PickleBuffer(packed.reshape(-1, order=order).view("u1"))
    sent.append((buffer, value, False, False))
    return _rebuild, (buffer, value.dtype, value.shape, packed.strides)


def _rebuild(memory: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    import numpy

    if not isinstance(memory, Place):
        return numpy.ndarray(shape, dtype, memory, 0, strides)
    block, offset_bytes = memory.block, memory.offset_bytes
    array = numpy.ndarray(shape, dtype, block.memory, offset_bytes, memory.strides or strides)
    if memory.elements is not None:
        array[...] = _rebuild(memory.elements, dtype, shape, strides)
    return array
