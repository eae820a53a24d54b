"""These pytest decorators run a test once for each of several configurations."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from monarch._settings.store import configured

Test = Callable[..., Any]

_PARAMETER = "_config_overrides"


def parametrize_config(**options: Iterable[object]) -> Callable[[Test], Test]:
    """Runs a sync or async test under `configured`, for every combination of the values."""
    return _decorator(list(options), itertools.product(*_columns(options)))


def parametrize_config_pointwise(**options: Sequence[object]) -> Callable[[Test], Test]:
    """Runs a sync or async test under the first value of every key, then the second, and so on."""
    columns = _columns(dict(options))
    lengths = {key: len(column) for key, column in zip(options, columns, strict=True)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"every key needs the same number of values, but they have {lengths}")
    return _decorator(list(options), zip(*columns, strict=True))


def _columns(options: dict[str, Iterable[object]]) -> list[list[object]]:
    if not options:
        raise ValueError("give at least one config option, such as send_timeout=['1s', '1m']")
    for key, values in options.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"{key} needs a collection of values, not {values!r}")
    # A set's order differs between processes, and parallel pytest workers must agree on it.
    return [
        sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)
        for values in options.values()
    ]


def _decorator(keys: list[str], rows: Iterable[Sequence[object]]) -> Callable[[Test], Test]:
    import inspect

    import pytest

    cases = [dict(zip(keys, row, strict=True)) for row in rows]
    ids = ["-".join(f"{key}={value}" for key, value in case.items()) for case in cases]

    def decorate(test: Test) -> Test:
        signature = inspect.signature(test)
        parameter = _PARAMETER
        while parameter in signature.parameters:  # the decorators can be stacked
            parameter += "_"

        def run(*args: Any, **kwargs: Any) -> Any:
            with configured(**kwargs.pop(parameter)):
                return test(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            with configured(**kwargs.pop(parameter)):
                return await test(*args, **kwargs)

        wrapper: Any = run_async if inspect.iscoroutinefunction(test) else run
        functools.update_wrapper(wrapper, test)
        added = inspect.Parameter(parameter, inspect.Parameter.KEYWORD_ONLY)
        parameters = sorted([*signature.parameters.values(), added], key=lambda each: each.kind)
        wrapper.__signature__ = signature.replace(parameters=parameters)
        marked: Test = pytest.mark.parametrize(parameter, cases, ids=ids)(wrapper)
        return marked

    return decorate
