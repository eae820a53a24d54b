"""This module pickles a NumPy array so that `overlaps` can put it in memory that others share."""

import pickle
import sys
from typing import Any

from monarch._runtime.serialization.overlaps import Sent, SharedView


def reduce(value: Any, sent: list[Sent]) -> tuple[Any, ...] | None:
    """Reduces a plain array whose elements are not objects, and returns None for all else."""
    numpy: Any = sys.modules.get("numpy")
    if type(value) is not getattr(numpy, "ndarray", None):
        return None
    if value.dtype.hasobject or not value.nbytes:
        return None
    if value.flags.forc and value.dtype.kind in "biufc":
        reduced: tuple[Any, ...] = value.__reduce_ex__(5)
        buffer = reduced[1][0]
        if isinstance(buffer, pickle.PickleBuffer):
            sent.append((buffer, value, False, True))
            return reduced
    order = "F" if value.flags.f_contiguous else "C"
    packed = value if value.flags.forc and value.flags.writeable else value.copy(order)
    buffer = pickle.PickleBuffer(packed.reshape(-1, order=order).view("u1"))
    sent.append((buffer, value, False, False))
    return _rebuild, (buffer, value.dtype, value.shape, packed.strides)


def _rebuild(memory: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    import numpy

    if not isinstance(memory, SharedView):
        return numpy.ndarray(shape, dtype, memory, 0, strides)
    view = memory
    array = numpy.ndarray(
        shape, dtype, view.block.memory, view.offset_bytes, view.strides or strides
    )
    if view.elements is not None:
        array[...] = _rebuild(view.elements, dtype, shape, strides)
    return array
