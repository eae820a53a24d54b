"""Makes sure that the body of a user's function runs, which calling it does not always do."""

import functools
import inspect
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

#: What a call returns when the function's body has yet to run.
NOT_STARTED = (CoroutineType, GeneratorType, AsyncGeneratorType)

_LAYERS_MAX = 64
_INSTEAD_OF_YIELD = "return a list, or send each value through a Port"


def layers(function: object) -> Iterator[object]:
    """It, and then what each decorator wraps, as far as the decorators say."""
    for _ in range(_LAYERS_MAX):
        yield function
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        elif isinstance(function, functools.partial | functools.partialmethod):
            function = function.func
        # Not getattr: some objects answer any name.
        elif (function := getattr(function, "__dict__", {}).get("__wrapped__")) is None:
            return


def is_async(function: object) -> bool:
    """Whether it is an `async def`, perhaps under decorators."""
    return any(map(inspect.iscoroutinefunction, layers(function)))


def refuse_generator(function: object, what: str) -> None:
    for layer in layers(function):
        if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
            raise ValueError(
                f"{what} has a `yield`, so calling it would not run its body: {_INSTEAD_OF_YIELD}"
            )


def completed(result: Any) -> Any:
    """For the result of a function of the user's, on a thread without an event loop."""
    if not isinstance(result, NOT_STARTED):
        return result
    import asyncio

    return asyncio.run(awaited(result)) if isinstance(result, CoroutineType) else _refuse(result)


async def awaited(result: Any) -> Any:
    """The same on an event loop."""
    while isinstance(result, CoroutineType):
        result = await result
    return _refuse(result) if isinstance(result, NOT_STARTED) else result


def _refuse(generator: Any) -> None:
    raise TypeError(
        f"{generator.__qualname__} is a generator, which nothing would run: {_INSTEAD_OF_YIELD}"
    )
