"""This module records spans of code in the history, and in OpenTelemetry if that is in use."""

import contextlib
import functools
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, overload

from monarch._native import Activity, record
from monarch._runtime import context

_F = TypeVar("_F", bound=Callable[..., Any])


@contextlib.contextmanager
def recorded(activity: Activity, name: str, number: int = 0) -> Iterator[None]:
    """Records the block in this process's history of events."""
    found = context.current.get()
    actor = found.actor_instance._address.inbox if found else 0
    began = time.monotonic_ns()
    failed = False
    try:
        yield
    except Exception:
        failed = True
        raise
    finally:
        record(activity, name.encode(errors="replace"), actor, began, failed, number)


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """The block appears in `monarch trace` under this name."""
    if not isinstance(name, str):
        raise TypeError(f"a span's name is a string, not {name!r}")
    exported = contextlib.nullcontext()
    if tracing := sys.modules.get("opentelemetry.trace"):
        exported = tracing.get_tracer("monarch").start_as_current_span(name)
    with recorded(Activity.SPAN, name), exported:
        yield


@overload
def traced(function: _F, /) -> _F: ...
@overload
def traced(*, name: str | None = None) -> Callable[[_F], _F]: ...
def traced(function: Any = None, /, *, name: str | None = None) -> Any:
    """Puts each call of a function in a `span`, by default under its own name."""
    if function is None:
        return functools.partial(traced, name=name)
    if not callable(function):
        raise TypeError(
            f"traced takes a function, or name=: put it below @endpoint, not {function!r}"
        )
    label = name or function.__name__

    def call(*args: Any, **kwargs: Any) -> Any:
        with span(label):
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        with span(label):
            return await function(*args, **kwargs)

    def iterate(*args: Any, **kwargs: Any) -> Any:
        with span(label):
            return (yield from function(*args, **kwargs))

    if inspect.isgeneratorfunction(function):
        return functools.wraps(function)(iterate)
    return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
