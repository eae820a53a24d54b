"""This module finds procs that are frozen, which the runtime does not report."""

import time
from collections.abc import Callable
from typing import Any

from monarch.actor import Future

_PING_INTERVAL_S = 0.5
# A longer gap between two polls means that the controller was idle or suspended.
_POLL_GAP_S_MAX = 1.0


class Liveness:
    """A `Liveness` pings some procs as long as it is polled, and measures their silence."""

    def __init__(self, ping: Callable[[], Future[Any]]) -> None:
        self._ping = ping
        self._pending: Future[Any] | None = ping()
        self._polled_at = self._sent_at = time.monotonic()
        self._silent_s = 0.0
        #: The answer to the latest ping that has had one.
        self.answer: Any = None

    def poll(self) -> float:
        """Returns the seconds for which a ping has waited. Raises if one has failed."""
        now = time.monotonic()
        gap, self._polled_at = now - self._polled_at, now
        if self._pending and not self._pending.done():
            self._silent_s += min(gap, _POLL_GAP_S_MAX)
            return self._silent_s
        self._silent_s = 0.0
        if self._pending:
            self.answer = self._pending.get()
            self._pending = None
        if now - self._sent_at >= _PING_INTERVAL_S:
            self.ping_now()
        return 0.0

    def ping_now(self) -> None:
        """Sends a ping in the place of any that waits, which it forgets."""
        self._pending = self._ping()
        self._sent_at = time.monotonic()

    @property
    def is_waiting(self) -> bool:
        return self._pending is not None
