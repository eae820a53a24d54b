"""This module carries what the supervisor reports to the monitor, however far that falls behind.

The reports form one stream of bytes, which is sent in chunks. So none is too large for a message,
and while the controller is busy or suspended they wait on disk.
"""

import asyncio
import pickle
import struct
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec

from monarch._runtime.errors import describe
from monarch._runtime.serialization import pickling
from monarch._settings import store
from monarch.actor import MailboxFull, SupervisionError, context
from monarch.ft._protocol import MonitorInterface
from monarch.ft._spill_log import SpillLog

_P = ParamSpec("_P")

_LENGTH = struct.Struct("Q")
_CHUNK_BYTES_MAX = 4 << 20
_UNANSWERED_CHUNKS_MAX = 4


class MonitorFeed:
    """A `MonitorFeed` is the supervisor's end of the stream. It belongs to that actor's loop."""

    def __init__(self, monitor: MonitorInterface) -> None:
        self._monitor = monitor
        self._chunk_bytes = min(_CHUNK_BYTES_MAX, store.effective()["codec_max_frame_length"] // 2)
        self._backlog = SpillLog()
        self._sent = 0  # the bytes of the backlog that have left
        self._unanswered: set[asyncio.Future[None]] = set()

    def send(
        self,
        method: Callable[Concatenate[MonitorInterface, _P], None],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> None:
        """Has the monitor run its `method`, after all earlier ones. It never waits."""
        report = pickling.dumps((method.__name__, args, kwargs))
        self._backlog.append(_LENGTH.pack(len(report)))
        self._backlog.append(report)
        self._send_backlog()

    def _send_backlog(self) -> None:
        while len(self._unanswered) < _UNANSWERED_CHUNKS_MAX:
            chunk = self._backlog.read(self._sent, self._chunk_bytes)
            if not chunk:
                self._backlog, self._sent = SpillLog(), 0
                return
            try:
                call = self._monitor.receive.call_one(chunk).as_asyncio()
            except MailboxFull:  # only behind an earlier chunk, whose answer tries again
                return
            self._sent += len(chunk)
            self._unanswered.add(call)
            call.add_done_callback(self._take_answer)

    def _take_answer(self, call: asyncio.Future[None]) -> None:
        self._unanswered.discard(call)
        if call.cancelled() or isinstance(error := call.exception(), SupervisionError):
            return  # this actor ends with the monitor
        if error:
            context().actor_instance.abort(describe(error))
        self._send_backlog()


class FeedReader:
    """A `FeedReader` is the monitor's end of the stream."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def reports(self, chunk: bytes) -> Iterator[tuple[str, tuple[Any, ...], dict[str, Any]]]:
        """Yields the method's name and the arguments of each report that `chunk` completes."""
        self._unread += chunk
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                return
            report = pickle.loads(memoryview(self._unread)[_LENGTH.size : end])
            del self._unread[:end]
            yield report
