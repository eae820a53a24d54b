"""This module adjusts another module once that is loaded, without being the one to load it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, adjust: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        adjust(importlib.import_module(name))  # waits if another thread is importing it
    else:
        sys.meta_path.insert(0, _Hook(name, adjust))


class _Hook:
    """This finder lets the others find one module, and wraps the loader that they give."""

    def __init__(self, name: str, adjust: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._adjust = adjust
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        execute = spec.loader.exec_module

        def execute_and_adjust(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                self._adjust(module)

        spec.loader.exec_module = execute_and_adjust
        found: ModuleSpec = spec
        return found
