"""Shows the procs' output in the controller, and names the actor in log records."""

import codecs
import contextlib
import functools
import io
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from monarch._native import Runtime, note_output

# A flush gives up on a terminal or a pipe that takes nothing for this long.
_FLUSH_TIMEOUT_S = 5


class Printer:
    """Writes to whatever `sys.stdout` and `sys.stderr` are at the time, as notebooks need."""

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
            stream = sys.stderr if is_error else sys.stdout
            # A closed stream loses the output, but must not hold up the procs.
            with contextlib.suppress(Exception):
                text = decoders[is_error].decode(data)
                encoding = getattr(stream, "encoding", None) or "utf-8"
                stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
                stream.flush()


def prepare_proc_streams() -> None:
    """Shows INFO as Monarch does, sends each line at once, and lets a reply tell of it."""
    set_log_level(logging.INFO)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)
            vars(stream)["write"] = functools.partial(_write, stream.write)


def set_log_level(level: int) -> None:
    """Adds no handler, so that the program's own `logging.basicConfig` still takes effect."""
    logging.getLogger().setLevel(level)
    if logging.lastResort:
        logging.lastResort.setLevel(level)


def _write(write: Callable[[str], int], text: str) -> int:
    note_output()
    return write(text)


@functools.cache
def prefix_log_records(current_actor: Callable[[], object | None]) -> None:
    make_record = logging.getLogRecordFactory()

    def make_prefixed(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        from monarch.actor import config

        wanted = config.prefix_python_logs_with_actor and isinstance(record.msg, str) and record.msg
        if wanted and (actor := current_actor()) is not None:
            prefix = f"[actor={actor}] "
            record.msg = (prefix.replace("%", "%%") if record.args else prefix) + record.msg
        return record

    logging.setLogRecordFactory(make_prefixed)
