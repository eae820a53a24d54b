"""A channel sends values to a receiver in any process, without calling a method."""

from typing import Any, Generic, TypeVar

from monarch import _native
from monarch._runtime.context import context
from monarch._runtime.future import Future, Outcome, future_of

_T = TypeVar("_T")

#: A message's method name ends with this if the receiver cannot tell from a decorator that the
#: method takes the response port.
PORT_SUFFIX = "+port"


class Port(Generic[_T]):
    """A port is the sending end of a channel, or of one call's answer. It can be sent."""

    def __init__(self, address: _native.PortAddress, once: bool = False) -> None:
        self._address = address
        self._once = once
        self._used = False
        #: Whether the sending actor hears of a value that finds the channel gone.
        self.return_undeliverable = True

    def send(self, value: _T) -> None:
        self._send(value, raised=False)

    def exception(self, error: Exception) -> None:
        """Makes the receiver raise `error`. If there is none, as after a broadcast, this does."""
        if not isinstance(error, BaseException):
            raise TypeError(f"Port.exception takes an exception, not {error!r}")
        if self._address.discards:
            raise error
        self._send(error, raised=True)

    def _send(self, value: object, raised: bool) -> None:
        if self._once and self._used:
            raise RuntimeError("this channel was opened with once=True, and has had its message")
        context()._mailbox.answer(self._address, value, raised, self.return_undeliverable)
        self._used = True


class PortReceiver(Generic[_T]):
    """This is the receiving end of a channel, which ends with it. It cannot be sent."""

    def __init__(self, channel: _native.Channel, once: bool, ranked: bool = False) -> None:
        self._channel = channel
        self._once = once
        self._read = _read_ranked if ranked else _native.Ticket.outcome
        self._used = False

    def recv(self) -> Future[_T]:
        """Gives the next value. That is taken only while the future is awaited, so none is lost."""
        if self._used:
            raise ValueError("this channel was opened with once=True, and has had its message")
        return future_of(self._channel.next(), self._take, "recv()")

    def ranked(self) -> "PortReceiver[tuple[int, _T]]":
        """Returns a receiver of the same channel that gives each result with its sender's rank."""
        return PortReceiver(self._channel, self._once, ranked=True)

    def _take(self, ticket: _native.Ticket) -> Outcome:
        self._used = self._once
        return self._read(ticket)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a PortReceiver stays in its process: send the Port instead")


def _read_ranked(ticket: _native.Ticket) -> Outcome:
    succeeded, value = ticket.outcome()
    if not succeeded:
        return False, value
    if ticket.rank() is None:
        raise ValueError("a ranked receiver got a value that no endpoint returned, so has no rank")
    return True, (ticket.rank(), value)


class Channel(Generic[_T]):
    """This class opens channels. With `once`, a channel carries only one value."""

    @staticmethod
    def open(once: bool = False) -> tuple[Port[_T], PortReceiver[_T]]:
        channel = context()._mailbox.open_channel(once)
        return Port(channel.port(), once), PortReceiver(channel, once)

    @staticmethod
    def open_ranked(once: bool = False) -> tuple[Port[_T], PortReceiver[tuple[int, _T]]]:
        port, receiver = Channel[_T].open(once)
        return port, receiver.ranked()
