"""A publish or a pull runs on a thread of its own, and its caller gets a future."""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any

from monarch._base.say import say
from monarch.actor import ActorError, Channel, Future


class Job:
    """It can be cancelled until it has passed its point of no return."""

    def __init__(self, what: str) -> None:
        self._what, self._lock = what, threading.Lock()
        self._is_cancelled = self._is_irrevocable = False
        self.thread: threading.Thread | None = None

    def is_wanted(self) -> bool:
        return not self._is_cancelled

    def cancel(self) -> bool:
        with self._lock:
            self._is_cancelled = not self._is_irrevocable
            return self._is_cancelled

    def pass_point_of_no_return(self) -> None:
        """Raises if it has been cancelled."""
        with self._lock:
            if self._is_cancelled:
                raise CancelledError(f"the {self._what} was cancelled")
            self._is_irrevocable = True

    def start(self, work: Callable[[], int], at_end: Callable[[], None]) -> Future[int]:
        """`at_end` is called however the work ends, before the future completes."""
        port, receiver = Channel[int].open(once=True)
        port.return_undeliverable = False
        future = _JobFuture(self, receiver.recv(), f"WeightStore.{self._what}()")
        is_held = weakref.ref(future)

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
                if not is_held() and self.is_wanted():
                    say(f"a {self._what} that nobody waits for has failed: {cause}")
                with contextlib.suppress(RuntimeError):  # from a runtime that has shut down
                    port.exception(cause)

        self.thread = threading.Thread(target=run, name=f"monarch-{self._what}", daemon=True)
        self.thread.start()
        return future


class _JobFuture(Future[int]):
    __slots__ = ("_job",)

    def __init__(self, job: Job, reply: Future[int], what: str) -> None:
        self._job, self._ticket, self._read, self._what = job, reply._ticket, reply._read, what

    def cancel(self) -> bool:
        return self._job.cancel() and super().cancel()
