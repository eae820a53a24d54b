"""`replayed` decides for each call of a step whether to run it, record it or replay it."""

import functools
import types
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

from monarch._torch import pytree
from monarch.tensor_engine import _grad_function, _settings
from monarch.tensor_engine._controller.engine import issue_lock, sync_settings
from monarch.tensor_engine._controller.instruction_queue import issue_state
from monarch.tensor_engine._controller.placement import active_mesh
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._replay.call_tracer import CallTracer
from monarch.tensor_engine._replay.guards import are_alike, signature
from monarch.tensor_engine._replay.recording import StepRecording

# A step remembers so many signatures. The least recently used one goes first.
_SIGNATURES_MAX = 32
# After so many recordings in a row without a replay, a step is recorded more and more rarely.
_MISSES_BEFORE_BACKOFF = 6
_BACKOFF_CALLS_MAX = 256
# The tensor engine calls a step's own code from these files.
_WRAPPER_FILES = __file__, _grad_function.__file__


class _CacheEntry:
    """An entry holds what is known of a step for one signature."""

    def __init__(self) -> None:
        self.recording: StepRecording | None = None  # the latest
        self.guard_values: list[Any] | None = None  # with which that can be replayed
        self.misses = 0  # recordings since the last replay
        self.backoff_calls = 0  # that are to run without being recorded


class Replayed:
    """This is a step that runs as it is until two calls in a row have issued the same.

    From then on it is replayed, for as long as its guards hold.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._cache: OrderedDict[object, _CacheEntry] = OrderedDict()
        #: How many calls have been replays.
        self.replays = 0
        functools.update_wrapper(self, function, updated=())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if issue_lock.is_held_here() and issue_state.recorder:  # it is a part of another step
            return self._function(*args, **kwargs)
        sync_settings()
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        entry = self._entry_for((structure, *_modes(), *map(signature, leaves)))
        previous, expected = entry.recording, entry.guard_values  # another thread may replace them
        guard_values = None
        if previous and (expected or not entry.backoff_calls):
            guard_values = previous.guards.read(leaves)
        if previous and expected and guard_values and are_alike(guard_values, expected):
            self.replays += 1
            entry.misses = 0
            return previous.replay(tensors)

        def call(replacements: list[Any]) -> Any:
            remaining = iter(replacements)
            replaced = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(replaced, structure)
            return self._function(*args, **kwargs)

        if entry.backoff_calls or issue_lock.is_held_here() or not CallTracer.is_possible():
            entry.backoff_calls = max(entry.backoff_calls - 1, 0)
            return pytree.tree_map_only(Tensor, Tensor.detach, call(tensors))
        recording = StepRecording(self._function, CallTracer(_WRAPPER_FILES))
        with issue_lock.exclusive():
            result = recording.record(call, tensors)
        is_steady = (
            previous
            and recording.repeats(previous)
            and guard_values
            and recording.guards.are_unchanged_since(guard_values, leaves)
        )
        if is_steady:
            recording.send_to_workers()
        entry.recording, entry.guard_values = recording, guard_values if is_steady else None
        _count_miss(entry, recording.obstacle or (previous.guards.obstacle() if previous else ""))
        return result

    def _entry_for(self, key: object) -> _CacheEntry:
        entry = self._cache.pop(key, None) or _CacheEntry()
        self._cache[key] = entry
        if len(self._cache) > _SIGNATURES_MAX:
            self._cache.popitem(last=False)
        return entry


def _modes() -> list[object]:
    """Returns the state of torch and of the engine that decides what a step issues."""
    autocast_dtypes = [
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        for device in ("cpu", "cuda")
    ]
    return [
        active_mesh(),
        get_active_stream(),
        torch.is_grad_enabled(),
        *_settings.current(),
        *_settings.of_the_controller(),
        *autocast_dtypes,
    ]


def _count_miss(entry: _CacheEntry, obstacle: str) -> None:
    entry.misses += 1
    if entry.misses == _MISSES_BEFORE_BACKOFF:
        cause = (
            obstacle or "each call differs, as by an iterator or a learning rate that is no tensor"
        )
        warnings.warn(f"this step is not replayed, since {cause}", stacklevel=3)
    # Recordings come in pairs, since it takes two to find a step steady.
    if entry.misses >= _MISSES_BEFORE_BACKOFF and entry.misses % 2 == 0:
        calls = 2 ** (entry.misses - _MISSES_BEFORE_BACKOFF + 1)
        entry.backoff_calls = min(calls, _BACKOFF_CALLS_MAX)


def replayed(function: Callable[..., Any]) -> Replayed:
    """Makes a step one message for each call. Its results are detached."""
    return Replayed(function)
