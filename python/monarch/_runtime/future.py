"""The result of something that has already started."""

import contextvars
import math
import sys
import warnings
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from monarch._base.say import say
from monarch._native import Ticket
from monarch._runtime import wakeups as _wakeups
from monarch._runtime.errors import SupervisionError, describe

if TYPE_CHECKING:
    import asyncio

_R = TypeVar("_R", covariant=True)

#: True and a value, or False and an exception.
Outcome = tuple[bool, Any]
Reader = Callable[[Ticket], Outcome]


def running_loop() -> "asyncio.AbstractEventLoop | None":
    """Does not import asyncio, which many programs never need."""
    find = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return find() if find else None


def reads_as(value: object) -> Reader:
    return lambda _: (True, value)


class _Delay:
    """A time-out's message. It asks the callee what it is doing only if somebody reads it."""

    def __init__(self, headline: str, ticket: Ticket) -> None:
        self._text = headline
        self._ticket: Ticket | None = ticket

    def __repr__(self) -> str:
        ticket, self._ticket = self._ticket, None
        if ticket is not None and (state := ticket.explain_delay()):
            self._text += f": {state}"
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (repr(self),)


class Future(Generic[_R]):
    """Any thread or event loop may wait for it, any number of times, and gets the same result."""

    __slots__ = ("__weakref__", "_outcome", "_read", "_ticket", "_what")

    _ticket: Ticket | None  # dropped with its memory once there is an outcome
    _outcome: Outcome
    _read: Reader
    _what: str

    def __init__(self) -> None:
        raise TypeError("futures come from calls; they cannot be made directly")

    def get(self, timeout: float | None = None) -> _R:
        """Blocks. After a TimeoutError the operation goes on, and can be waited for again."""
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

        Waiters get `concurrent.futures.CancelledError`. False if it is too late, and for a stop.
        """
        ticket = self._ticket
        return ticket is not None and ticket.cancel()

    def add_done_callback(self, callback: Callable[["Future[_R]"], object]) -> None:
        """Calls back now if it is done, and otherwise on a thread that all callbacks share."""
        context = contextvars.copy_context()

        def check() -> None:
            ticket = self._ticket
            if ticket is not None and not ticket.ready():
                wakeups = _wakeups.on_thread()
                wakeups.add(ticket, check)
                if not (ticket.ready() and wakeups.remove(ticket, check)):
                    return
            try:
                context.run(callback, self)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):
                    raise
                say(f"a future's callback raised:\n{describe(error)}")

        check()

    def as_asyncio(self) -> "asyncio.Future[_R]":
        """A new future on the running loop. Cancelling it leaves this one alone."""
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
                yield from _sleep(loop, ticket)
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
                raise TimeoutError(_Delay(f"{self._what} did not end within {timeout} s", ticket))
            self._settle(ticket)
        return self._outcome

    def _settle(self, ticket: Ticket) -> None:
        try:
            outcome = self._read(ticket) if ticket.answered() else (False, self._why_not(ticket))
        except Exception as error:
            outcome = False, error
        if self._ticket is not None:  # unless another thread was quicker
            self._outcome = outcome
            self._ticket = None

    def _why_not(self, ticket: Ticket) -> Exception:
        if failure := ticket.failure():
            return SupervisionError(f"{self._what} failed, {failure.report}")
        from concurrent.futures import CancelledError

        return CancelledError(f"{self._what} was cancelled")


def _sleep(loop: "asyncio.AbstractEventLoop", ticket: Ticket) -> Generator[Any, None, None]:
    wakeups = _wakeups.on_loop(loop)
    # Polling holds up the loop, so it is only for a lone waiter.
    if not wakeups.waiting and ticket.poll():
        return

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    while True:
        waiter = loop.create_future()
        wakeups.add(ticket, wake)
        ticket.set_awaited(True)
        try:
            if ticket.ready():
                return
            yield from waiter
        finally:
            ticket.set_awaited(False)
            wakeups.remove(ticket, wake)


def future_of(ticket: Ticket, read: Reader, what: str) -> Future[Any]:
    """`read` gives the outcome once the ticket is answered. `what` names it in errors."""
    future: Future[Any] = object.__new__(Future)
    future._ticket = ticket
    future._read = read
    future._what = what
    return future
