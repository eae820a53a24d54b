"""This module turns the values of one call of `step.record` into bytes, and back.

Each value is pickled by itself, so that one that cannot make the journey costs no other, and never
the run. The bytes begin with the loss, which the dashboard reads without unpickling anything.
"""

import functools
import math
import pickle
import struct
from typing import Any

from monarch._base.say import say
from monarch._runtime.serialization import pickling
from monarch._settings import store
from monarch.ft._results import LostValue

LOSS = struct.Struct("d")

# These are left as they are, so any `bytes` among the values is a pickle.
_SCALARS = int, float, bool, str, type(None)

#: The names whose loss this process has reported.
_reported: set[str] = set()


def encode(values: dict[str, Any], bytes_before: int) -> bytes:
    """Puts a `LostValue` in the place of each that cannot be pickled, or that is too large.

    `bytes_before` counts what the rank has recorded in this step so far.
    """
    bytes_max = _step_bytes_max() - bytes_before
    encoded = {}
    for name, value in values.items():
        encoded[name] = each = _encode_value(name, value, bytes_max)
        bytes_max -= _size_of(each)
    return LOSS.pack(_loss_in(values)) + pickle.dumps(encoded, 5)


def decode(data: bytes) -> dict[str, Any]:
    """Puts a `LostValue` in the place of each that cannot be unpickled."""
    values: dict[str, Any] = pickle.loads(memoryview(data)[LOSS.size :])
    for name, value in values.items():
        if isinstance(value, bytes):
            try:
                values[name] = pickle.loads(value)
            except Exception as error:
                values[name] = _lost(name, f"it cannot be unpickled: {error!r}")
    return values


@functools.cache
def _step_bytes_max() -> int:
    """A rank's records of one step travel in one message, with its report."""
    return int(store.effective()["codec_max_frame_length"]) // 2


def _encode_value(name: str, value: Any, bytes_max: int) -> Any:
    try:
        encoded = value if type(value) in _SCALARS else pickling.dumps(value)
    except Exception as error:
        return pickle.dumps(_lost(name, f"it cannot be pickled: {error!r}"))
    if (size := _size_of(encoded)) > max(bytes_max, 0):
        cause = (
            f"with its {size} bytes, the rank's records of one step would be over half of "
            "codec_max_frame_length"
        )
        return pickle.dumps(_lost(name, cause))
    return encoded


def _size_of(encoded: Any) -> int:
    return len(encoded) if isinstance(encoded, bytes | str) else 0


def _lost(name: str, cause: str) -> LostValue:
    if name not in _reported:
        _reported.add(name)
        say(f"step.record({name}=...) gives a LostValue, because {cause}", prefix="monarch.ft")
    return LostValue(cause)


def _loss_in(values: dict[str, Any]) -> float:
    try:
        return float(values["loss"])
    except Exception:  # there is none, or it is no number
        return math.nan
