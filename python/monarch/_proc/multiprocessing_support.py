"""This module makes `multiprocessing`, and so a DataLoader's workers, work in a proc."""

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
    if scratch:  # the agent removes this folder, with the sockets that a killed proc leaves
        multiprocessing.current_process()._config["tempdir"] = scratch
    _send_code_by_value()


def _send_code_by_value() -> None:
    """Pickles the controller's script's classes by value, since no child can import them."""
    from multiprocessing.reduction import ForkingPickler

    ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(pickler: object, value: object) -> Any:
    if isinstance(value, type | types.FunctionType) and class_cache.travels_by_value(value):
        return _load, (pickling.dumps(value),)
    return NotImplemented


def _load(data: bytes) -> object:
    _send_code_by_value()  # the child's results may hold such classes too
    return pickle.loads(data)
