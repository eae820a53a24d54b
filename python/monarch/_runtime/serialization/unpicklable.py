"""This module finds the name under which code holds something that cannot be pickled."""

import contextlib
import io
import types
from collections.abc import Iterator
from typing import Any

import cloudpickle

from monarch._runtime.serialization.class_cache import names_in


class _Recorder(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler lists the functions and classes that it pickles by value."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 5, lambda _: None)
        self.by_value: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented:
            self.by_value.append(value)
        return reduced


def find(value: object) -> str | None:
    """Names the variable that made pickling fail, or returns None if no code holds the cause."""
    recorder = _Recorder()
    with contextlib.suppress(Exception):
        recorder.dump(value)
    for holder in reversed(recorder.by_value):
        for place, held in _holdings(holder):
            probe = _Recorder()
            try:
                probe.dump(held)
            except Exception:
                if not any(other is holder for other in probe.by_value):
                    return place
    return None


def _holdings(holder: Any) -> Iterator[tuple[str, object]]:
    name = holder.__qualname__
    if not isinstance(holder, types.FunctionType):
        for key, held in vars(holder).items():
            if not key.startswith(("__", "_abc")):
                yield f"the attribute {name}.{key}", held
        return
    for key in sorted(names_in(holder.__code__) & holder.__globals__.keys()):
        yield f"the global {key!r}, which {name} uses", holder.__globals__[key]
    for key, cell in zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # from an empty cell
            yield f"the variable {key!r}, which {name} uses", cell.cell_contents
