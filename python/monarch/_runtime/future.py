"""A future is the result of an operation that has already started, such as a call."""

import contextvars
import math
import sys
import warnings
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from monarch._base.say import say
from monarch._native import Ticket
from monarch._runtime import wakeups
from monarch._runtime.errors import SupervisionError, describe

if TYPE_CHECKING:
    import asyncio

_R = TypeVar("_R", covariant=True)

#: An outcome is True and a value, or False and an exception.
Outcome = tuple[bool, Any]
Reader = Callable[[Ticket], Outcome]


def running_loop() -> "asyncio.AbstractEventLoop | None":
    """Returns this thread's running loop without importing asyncio, which many never need."""
    find = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return find() if find else None


def reads_as(value: object) -> Reader:
    """Returns a reader that gives this value, whatever the answer was."""
    return lambda _: (True, value)


class _TimeoutMessage:
    """This message of a time-out asks the callee what it is doing only if somebody reads it."""

    def __init__(self, headline: str, ticket: Ticket) -> None:
        self._text = headline
        self._ticket: Ticket | None = ticket

    def __repr__(self) -> str:
        ticket = self._ticket
        self._ticket = None
        if ticket is not None and (state := ticket.explain_delay()):
            self._text += f": {state}"
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr(self),)


class Future(Generic[_R]):
    """Any thread or event loop may wait for a future, any number of times, for the same result."""

    __slots__ = ("__weakref__", "_outcome", "_read", "_ticket", "_what")

    _ticket: Ticket | None  # dropped with its memory once there is an outcome
    _outcome: Outcome
    _read: Reader
    _what: str

    def __init__(self) -> None:
        raise TypeError("futures come from calls; they cannot be made directly")

    def get(self, timeout: float | None = None) -> _R:
        """Waits for the result. After a TimeoutError the operation goes on."""
        succeeded, value = self._block(timeout)
        if succeeded:
            return value  # type: ignore[no-any-return]
        raise value

    result = get

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Blocks like `get`, and returns what that would raise."""
        succeeded, value = self._block(timeout)
        return None if succeeded else value

    def done(self) -> bool:
        ticket = self._ticket
        return ticket is None or ticket.ready()

    def cancel(self) -> bool:
        """Drops the call where it is queued and cancels it where it runs as a coroutine.

        Waiters get `concurrent.futures.CancelledError`. Returns False if it is too late, and
        for the future of a stop.
        """
        ticket = self._ticket
        return ticket is not None and ticket.cancel()

    def add_done_callback(self, callback: Callable[["Future[_R]"], object]) -> None:
        """Calls back now if it is done, and otherwise on a thread that all callbacks share."""
        context = contextvars.copy_context()

        def check() -> None:
            ticket = self._ticket
            if ticket is not None and not ticket.ready():
                shared = wakeups.on_thread()
                shared.add(ticket, check)
                # If it became ready meanwhile, whoever takes `check` out of the list runs it.
                if not (ticket.ready() and shared.remove(ticket, check)):
                    return
            try:
                context.run(callback, self)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    raise
                say(f"a future's callback raised:\n{describe(error)}")

        check()

    def as_asyncio(self) -> "asyncio.Future[_R]":
        """Returns a new future on the running loop. Cancelling it leaves this one alone."""
        import asyncio

        return asyncio.ensure_future(self, loop=asyncio.get_running_loop())

    def __await__(self) -> Generator[Any, None, _R]:
        loop = running_loop()
        if loop is None:
            raise ValueError("awaiting needs a running asyncio loop; elsewhere, use get()")
        ticket = self._ticket
        if ticket is not None:
            yield  # other tasks get a turn, during which a quick reply arrives
            if not ticket.ready():
                yield from _await_ticket(loop, ticket)
            self._settle(ticket)
        succeeded, value = self._outcome
        if succeeded:
            return value  # type: ignore[no-any-return]
        raise value

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Future cannot be sent: send its result, from get() or await")

    def _block(self, timeout: float | None) -> Outcome:
        if timeout is not None and not 0 <= timeout < math.inf:
            raise ValueError(f"timeout must be None or a finite number from 0, not {timeout}")
        if "asyncio" in sys.modules and running_loop() is not None:
            warnings.warn("this blocks the running event loop: await the future", stacklevel=3)
        ticket = self._ticket
        if ticket is not None:
            if not ticket.wait(timeout):
                raise TimeoutError(
                    _TimeoutMessage(f"{self._what} did not end within {timeout} s", ticket)
                )
            self._settle(ticket)
        return self._outcome

    def _settle(self, ticket: Ticket) -> None:
        try:
            outcome = (
                self._read(ticket)
                if ticket.answered()
                else (False, self._error_of_unanswered(ticket))
            )
        except Exception as error:
            outcome = False, error
        if self._ticket is not None:  # unless another thread was quicker
            self._outcome = outcome
            self._ticket = None

    def _error_of_unanswered(self, ticket: Ticket) -> Exception:
        if failure := ticket.failure():
            return SupervisionError(f"{self._what} failed, {failure.report}")
        from concurrent.futures import CancelledError

        return CancelledError(f"{self._what} was cancelled")


def _await_ticket(loop: "asyncio.AbstractEventLoop", ticket: Ticket) -> Generator[Any, None, None]:
    """Suspends the calling task until the ticket is ready."""
    loops_wakeups = wakeups.on_loop(loop)
    # Polling holds up the loop, so it is only for a lone waiter.
    if not loops_wakeups.waiting and ticket.poll():
        return

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    while True:
        waiter = loop.create_future()
        loops_wakeups.add(ticket, wake)
        ticket.set_awaited(True)
        try:
            if ticket.ready():
                return
            yield from waiter
        finally:
            ticket.set_awaited(False)
            loops_wakeups.remove(ticket, wake)


def future_of(ticket: Ticket, read: Reader, what: str) -> Future[Any]:
    """Makes a future. `read` gives the outcome of an answered ticket, and `what` is for errors."""
    future: Future[Any] = object.__new__(Future)
    future._ticket = ticket
    future._read = read
    future._what = what
    return future
