"""Makes `multiprocessing`, and so a DataLoader's workers, work in a proc."""

import pickle
import types
from functools import partial
from typing import Any

from monarch._base.on_import import when_imported
from monarch._runtime.serialization import class_cache, pickling


def prepare(scratch: str) -> None:
    when_imported("multiprocessing", partial(_adjust, scratch))


def _adjust(scratch: str, multiprocessing: types.ModuleType) -> None:
    # A fork would copy locks that this process's threads hold. Unlike set_start_method, this
    # leaves the program free to choose.
    default = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("forkserver")
    if scratch:  # for its sockets, which a killed process cannot remove
        multiprocessing.current_process()._config["tempdir"] = scratch
    _send_code_by_value()


def _send_code_by_value() -> None:
    """A child cannot look up a class of the controller's script by name, any more than we can."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: object, value: object) -> Any:
    if isinstance(value, type | types.FunctionType) and class_cache.travels_by_value(value):
        return _load, (pickling.dumps(value),)
    return NotImplemented


def _load(data: bytes) -> object:
    _send_code_by_value()  # for the way back
    return pickle.loads(data)
