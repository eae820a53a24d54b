"""`IssueLock` keeps other threads' operations out of `coalescing()` and out of a recording."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: A thread gives up waiting for a block that has issued nothing for so long.
STALL_S = 10


class IssueLock:
    """This is a reentrant readers-writer lock on the issuing of operations.

    Any number of threads may hold it shared, unless one holds it exclusively.
    """

    def __init__(self, progress: Callable[[], object]) -> None:
        """The value of `progress` changes whenever an operation is issued."""
        self.holder: int | None = None  # the thread that holds it exclusively
        self._progress = progress
        self._issuing: Counter[int] = Counter()  # by thread
        self._changed = threading.Condition()

    def is_held_here(self) -> bool:
        """Tells whether the calling thread holds the lock exclusively."""
        return self.holder == threading.get_ident()

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        own = threading.get_ident()
        with self._changed:
            if own not in self._issuing:
                self._await_release(own)
            self._issuing[own] += 1
        try:
            yield
        finally:
            with self._changed:
                self._issuing[own] -= 1
                if not self._issuing[own]:
                    del self._issuing[own]
                    self._changed.notify_all()

    def sharing(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        """Wraps a function in `shared`. Contextlib's decorator would show in users' errors."""

        @functools.wraps(function)
        def locked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with self.shared():
                return function(*args, **kwargs)

        return locked

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """In the block, backward passes run on this thread too, and not on one for each GPU."""
        own = threading.get_ident()
        with self._changed:
            self._await_release(own)
            outer = self.holder
            self.holder = own
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._issuing.keys() <= {own})
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            with self._changed:
                self.holder = outer
                self._changed.notify_all()

    def _await_release(self, own: int) -> None:
        while self.holder not in (None, own):
            before = self._progress()
            if not self._changed.wait(STALL_S) and self._progress() == before:
                raise RuntimeError(
                    "another thread is in coalescing() or in a replayed step, and has issued "
                    f"nothing for {STALL_S} s. Other threads cannot use distributed tensors until "
                    "that ends, so it must not wait for them"
                )
