"""This module has a log of bytes whose size is bounded by the disk, and not by memory."""

import os
import tempfile
import threading
import weakref

from monarch._base.say import say

#: A log moves its bytes to its file whenever it has gathered so many.
MEMORY_BYTES_MAX = 8 << 20


class SpillLog:
    """A `SpillLog` has its newest bytes in memory, and the rest in a temporary file. Any thread.

    The file has no name, so it goes with the log or the process. What a full disk does not take
    stays in memory.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: int | None = None
        self._spilled = 0
        self._tail = bytearray()
        self._spill_at = MEMORY_BYTES_MAX
        self._has_warned = False

    def __len__(self) -> int:
        with self._lock:
            return self._spilled + len(self._tail)

    def append(self, data: bytes) -> int:
        """Returns the offset of `data`."""
        with self._lock:
            offset = self._spilled + len(self._tail)
            self._tail += data
            if len(self._tail) >= self._spill_at:
                self._spill()
                self._spill_at = len(self._tail) + MEMORY_BYTES_MAX
            return offset

    def read(self, offset: int, size: int) -> bytes:
        """Returns `size` bytes, or as many as there are from `offset` on."""
        end = offset + size
        parts = []
        with self._lock:
            while self._file is not None and offset < min(end, self._spilled):
                parts.append(os.pread(self._file, min(end, self._spilled) - offset, offset))
                offset += len(parts[-1])
            if end > self._spilled:
                parts.append(bytes(self._tail[offset - self._spilled : end - self._spilled]))
        return b"".join(parts)

    def _spill(self) -> None:
        try:
            if self._file is None:
                with tempfile.TemporaryFile() as file:
                    self._file = os.dup(file.fileno())
                # The script's own exit handlers may still read it.
                weakref.finalize(self, os.close, self._file).atexit = False
            while self._tail:
                written = os.pwrite(self._file, self._tail, self._spilled)
                self._spilled += written
                del self._tail[:written]
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                say(
                    f"records stay in memory, because the temporary folder does not take them: "
                    f"{error}. TMPDIR chooses another",
                    prefix="monarch.ft",
                )
