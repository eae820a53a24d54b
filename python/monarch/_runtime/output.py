"""This module shows the procs' output in the controller, and names the actor in log records."""

import codecs
import contextlib
import functools
import io
import logging
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

from monarch._base.say import count_write
from monarch._native import Runtime, note_output
from monarch._runtime import hooks

# A flush gives up on a terminal or a pipe that takes nothing for this long.
_FLUSH_TIMEOUT_S = 5


class Printer:
    """The printer writes the procs' output, on a thread of its own.

    It uses whatever `sys.stdout` and `sys.stderr` are at the time, as notebooks need.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._thread = threading.Thread(target=self._run, name="monarch-output", daemon=True)
        self._thread.start()

    def flush(self) -> None:
        """Returns when all that the procs have written so far has been shown."""
        self._runtime.flush_output().wait(_FLUSH_TIMEOUT_S)

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        decoders = [codecs.getincrementaldecoder("utf-8")("backslashreplace") for _ in range(2)]
        while output := self._runtime.next_output():
            is_error, data = output
            count_write()
            stream = sys.stderr if is_error else sys.stdout
            # A closed stream loses the output, but must not hold up the procs.
            with contextlib.suppress(Exception):
                text = decoders[is_error].decode(data)
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()


def is_held_up() -> bool:
    """Tells whether this proc's next print would wait, as it does for a suspended controller."""
    poller = select.poll()
    for descriptor in 1, 2:
        poller.register(descriptor, select.POLLOUT)
    return len(poller.poll(0)) < 2


def prepare_proc_streams() -> None:
    """Logs from INFO up, as Monarch does, and sends each line of output at once.

    Each write is noted, so that a reply can say that its endpoint has printed.
    """
    set_log_level(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
            vars(stream)["write"] = functools.partial(_write, stream.write)


def set_log_level(level: int) -> None:
    """Sets the level but adds no handler, so that `logging.basicConfig` still takes effect."""
    logging.getLogger().setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)


def _write(write: Callable[[str], int], text: str) -> int:
    note_output()
    return write(text)


@functools.cache
def prefix_log_records(current_actor: Callable[[], object | None]) -> None:
    """Starts each later record's message with the actor that logs it."""
    make_record = logging.getLogRecordFactory()

    def make_prefixed(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        has_text = isinstance(record.msg, str) and record.msg
        if has_text and hooks.wants_log_prefix.get()() and (actor := current_actor()) is not None:
            prefix = f"[actor={actor}] "
            if record.args:  # then the message is a format
                prefix = prefix.replace("%", "%%")
            record.msg = prefix + record.msg
        return record

    logging.setLogRecordFactory(make_prefixed)
