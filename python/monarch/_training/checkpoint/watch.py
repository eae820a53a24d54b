"""This module tells a write that hangs in its storage from one that is slow, or that waits."""

import contextlib
import threading
from collections.abc import Callable, Iterator

#: A stall is so many looks in a row without progress. A pause of the process costs only one.
_LOOKS = 10


class WriteWatch:
    """A `WriteWatch` follows one rank's write of a checkpoint, so that another thread can judge it.

    A call that hangs, as on a stale mount, cannot be interrupted. So a write is *abandoned*: if its
    thread ever goes on, it raises, and commits nothing that it has read since.
    """

    def __init__(self, progress: int = 0) -> None:
        self._progress = progress
        self._is_in_storage = False
        self._is_abandoned = False

    @property
    def progress(self) -> int:
        """Gives a number that grows as the write goes on."""
        return self._progress

    def advance(self) -> None:
        """Notes that the storage has taken more. Raises if the write has been abandoned."""
        self._progress += 1
        if self._is_abandoned:
            raise TimeoutError("the write has been abandoned")

    def in_storage(self) -> contextlib.AbstractContextManager[None]:
        """In this block the write needs its storage, and may hang there."""
        return self._switched(True)

    def with_other_ranks(self) -> contextlib.AbstractContextManager[None]:
        """In this block it may wait for other ranks, each of which has its own watch."""
        return self._switched(False)

    def abandon(self) -> None:
        self._is_abandoned = True

    def wait_unless_stalled(
        self, writer: threading.Thread, timeout_s: float, on_look: Callable[[], None] = lambda: None
    ) -> bool:
        """Returns True once `writer` has ended, or False after `timeout_s` without progress."""
        idle_looks = 0
        while idle_looks < _LOOKS:
            progress = self._progress
            writer.join(timeout_s / _LOOKS)
            if not writer.is_alive():
                return True
            on_look()
            is_idle = self._is_in_storage and progress == self._progress
            idle_looks = idle_looks + 1 if is_idle else 0
        return False

    @contextlib.contextmanager
    def _switched(self, is_in_storage: bool) -> Iterator[None]:
        outer, self._is_in_storage = self._is_in_storage, is_in_storage
        self._progress += 1
        try:
            yield
        finally:
            self._is_in_storage = outer
            self._progress += 1
