"""This module runs a publish or a pull on a thread of its own, and gives its caller a future."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from monarch._base.say import say
from monarch.actor import ActorError, Channel, Future


class BackgroundCall:
    """This is one publish or pull. It can be cancelled until its point of no return."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._is_irrevocable = False
        self.thread: threading.Thread | None = None

    def is_wanted(self) -> bool:
        return not self._is_cancelled

    def cancel(self) -> bool:
        with self._lock:
            self._is_cancelled = not self._is_irrevocable
            return self._is_cancelled

    def pass_point_of_no_return(self) -> None:
        """Makes later cancellations fail. Raises if the call has been cancelled already."""
        with self._lock:
            if self._is_cancelled:
                raise CancelledError(f"the {self._what} was cancelled")
            self._is_irrevocable = True

    def start(self, work: Callable[[], int], at_end: Callable[[], None]) -> Future[int]:
        """Starts `work`. However that ends, `at_end` is called before the future completes."""
        port, receiver = Channel[int].open(once=True)
        port.return_undeliverable = False
        future = _CallFuture(self, receiver.recv(), f"WeightStore.{self._what}()")
        future_ref = weakref.ref(future)

        def run() -> None:
            try:
                try:
                    number = work()
                finally:
                    at_end()
                port.send(number)
            except Exception as error:
                cause: Any = error
                while isinstance(cause, ActorError):
                    cause = cause.exception
                if future_ref() is None and self.is_wanted():
                    say(f"a {self._what} that nobody waits for has failed: {cause}")
                with contextlib.suppress(RuntimeError):  # from a runtime that has shut down
                    port.exception(cause)

        self.thread = threading.Thread(target=run, name=f"monarch-{self._what}", daemon=True)
        self.thread.start()
        return future


class _CallFuture(Future[int]):
    """This is the future of a `BackgroundCall`, which it can cancel."""

    __slots__ = ("_call",)

    def __init__(self, call: BackgroundCall, reply: Future[int], what: str) -> None:
        self._call = call
        self._ticket = reply._ticket
        self._read = reply._read
        self._what = what

    def cancel(self) -> bool:
        return self._call.cancel() and super().cancel()
