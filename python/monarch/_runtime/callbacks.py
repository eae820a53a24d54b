"""This module makes sure that the body of a user's function runs.

Calling the function does not do that if it is a coroutine function or a generator.
"""

import functools
import inspect
from collections.abc import Iterator
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

#: A call returns one of these when the function's body has yet to run.
NOT_STARTED = (CoroutineType, GeneratorType, AsyncGeneratorType)

_LAYERS_MAX = 64
_INSTEAD_OF_YIELD = "return a list, or send each value through a Port"


def layers(function: object) -> Iterator[object]:
    """Yields the function, and then what each decorator wraps, as far as the decorators say."""
    for _ in range(_LAYERS_MAX):
        yield function
        if isinstance(function, staticmethod | classmethod):
            function = function.__func__
        elif isinstance(function, functools.partial | functools.partialmethod):
            function = function.func
        else:
            # This reads the dict, because some objects answer `getattr` for any name.
            function = getattr(function, "__dict__", {}).get("__wrapped__")
            if function is None:
                return


def is_async(function: object) -> bool:
    """Tells whether it is an `async def`, perhaps under decorators."""
    return any(map(inspect.iscoroutinefunction, layers(function)))


def refuse_generator(function: object, what: str) -> None:
    for layer in layers(function):
        if inspect.isgeneratorfunction(layer) or inspect.isasyncgenfunction(layer):
            raise ValueError(
                f"{what} has a `yield`, so calling it would not run its body: {_INSTEAD_OF_YIELD}"
            )


def run_to_completion(result: Any) -> Any:
    """Takes what a user's function returned, and runs it if it is a coroutine.

    The thread must have no running event loop. A generator is a TypeError.
    """
    if not isinstance(result, NOT_STARTED):
        return result
    if not isinstance(result, CoroutineType):
        raise _generator_error(result)
    import asyncio

    return asyncio.run(await_completion(result))


async def await_completion(result: Any) -> Any:
    """Does the work of `run_to_completion` on a running event loop."""
    while isinstance(result, CoroutineType):
        result = await result
    if isinstance(result, NOT_STARTED):
        raise _generator_error(result)
    return result


def _generator_error(generator: Any) -> TypeError:
    return TypeError(
        f"{generator.__qualname__} is a generator, which nothing would run: {_INSTEAD_OF_YIELD}"
    )
