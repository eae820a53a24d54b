"""This module keeps the process's overrides, and gives the values in force. Any thread."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from monarch._settings.duration import SECOND_NS
from monarch._settings.keys import EFFECTIVE, KEYS, WITHOUT_EFFECT
from monarch._settings.kinds import duration, duration_ns, from_environment, liveness

# Each change is one dict operation or one assignment, so readers need no lock.
_overrides: dict[str, object] = {}
_not_yet_warned = set(WITHOUT_EFFECT)
_subscribers: list[Callable[[], None]] = []


def configure(**overrides: object) -> None:
    """Adds overrides for this process and for the procs that it starts from now on.

    An unknown key is a ValueError and a wrong type a TypeError; then nothing changes.
    """
    _add(overrides, stacklevel=3)


@contextmanager
def configured(**overrides: object) -> Iterator[dict[str, Any]]:
    """Applies overrides for a block, yields every value, then restores the earlier overrides."""
    before = get_runtime_config()
    try:
        _add(overrides, stacklevel=4)
        yield get_global_config()
    finally:
        _replace(before)


def get_global_config() -> dict[str, Any]:
    """Returns the value in force for every key."""
    overrides = get_runtime_config()
    return {key: _value(key, overrides) for key in KEYS}


def get_runtime_config() -> dict[str, Any]:
    """Returns the overrides alone, in a form that `configure` accepts."""
    return _overrides.copy()


def clear_runtime_config() -> None:
    """Drops every override."""
    _replace({})


def get(key: str) -> Any:
    """Returns the value in force for one key."""
    return _value(key, get_runtime_config())


def effective() -> dict[str, Any]:
    """Returns the values that the runtime acts on, with durations in seconds."""
    for key, (_, _, variable) in WITHOUT_EFFECT.items():
        if variable and os.environ.get(variable):
            _warn_once(key, f"{key} (from {variable})", stacklevel=2)
    overrides = get_runtime_config()
    values = {}
    for key, (kind, _, _) in EFFECTIVE.items():
        value = _value(key, overrides)
        values[key] = duration_ns(value) / SECOND_NS if kind in (duration, liveness) else value
    return values


def subscribe(callback: Callable[[], None]) -> None:
    """Calls `callback` after each change of the overrides, on the thread that made it."""
    _subscribers.append(callback)


def inherit(overrides: dict[str, object]) -> None:
    """Takes over the parent's `get_runtime_config()`, and repeats none of its warnings."""
    for key, (_, _, variable) in WITHOUT_EFFECT.items():
        if key in overrides or (variable and variable in os.environ):
            _not_yet_warned.discard(key)
    _replace(dict(overrides))


def _add(overrides: dict[str, object], stacklevel: int) -> None:
    checked = {key: _check(key, value, source=key) for key, value in overrides.items()}
    for key in checked:
        _warn_once(key, key, stacklevel)
    _overrides.update(checked)
    _notify()


def _replace(overrides: dict[str, object]) -> None:
    global _overrides
    _overrides = overrides
    _notify()


def _notify() -> None:
    for callback in _subscribers:
        callback()


def _value(key: str, overrides: dict[str, object]) -> Any:
    if key in overrides:
        return overrides[key]
    kind, default, variable = KEYS[key]
    if variable and (spelling := os.environ.get(variable)):
        return _check(key, from_environment(kind, spelling), f"environment variable {variable}")
    return default


def _check(key: str, value: object, source: str) -> object:
    if key not in KEYS:
        from difflib import get_close_matches

        similar = get_close_matches(key, KEYS, n=1)
        hint = f"; did you mean {similar[0]!r}?" if similar else ""
        raise ValueError(f"unknown configuration key {key!r}{hint}")
    kind, _, _ = KEYS[key]
    try:
        return kind(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"invalid value {value!r} for {source}: {error}") from None


def _warn_once(key: str, name: str, stacklevel: int) -> None:
    if key in _not_yet_warned:
        _not_yet_warned.discard(key)
        message = f"the setting {name} is accepted, but has no effect in monarch-cpp"
        warnings.warn(message, stacklevel=stacklevel + 1)
