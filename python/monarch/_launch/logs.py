"""This module sends the ranks' output to the files, and with the prefixes, that torchrun uses."""

import contextlib
import json
import os
import string
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass

from monarch._launch.console import say
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.options import LaunchOptions, StreamsByRank

_FILE_NAMES = {1: "stdout.log", 2: "stderr.log"}
_POLL_S = 0.05
_LINE_BYTES_MAX = 1 << 20  # a longer line is shown in pieces


@dataclass(frozen=True)
class RankFiles:
    """These are the files that one rank writes to."""

    outputs: list[str | None]  # for stdout and stderr; None stands for the launcher's own
    error: str  # where torch's `@record` writes

    def recorded_error(self) -> str:
        with (
            contextlib.suppress(OSError, ValueError, KeyError, TypeError),
            open(self.error) as file,
        ):
            return str(json.load(file)["message"]["message"])[:2000]
        return ""


class _Tail:
    """A tail shows on the console what a rank appends to a log file, with a prefix on each line."""

    def __init__(
        self, path: str, prefix: bytes, stream: int, filtered_path: str, filters: list[str]
    ) -> None:
        """Lines that contain one of `filters` are also appended to `filtered_path`."""
        self._file = open(path, "rb")  # noqa: SIM115 - `close` ends it
        self._file.seek(0, os.SEEK_END)
        self._prefix = prefix
        self._stream = stream
        self._filtered_path = filtered_path
        self._filters = [os.fsencode(text) for text in filters]
        self._partial_line = b""

    def show_new_lines(self) -> bool:
        """Returns False if the file has not grown."""
        data = self._file.read(_LINE_BYTES_MAX)
        lines = (self._partial_line + data).splitlines(keepends=True)
        self._partial_line = b""
        if lines and not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _LINE_BYTES_MAX:
            self._partial_line = lines.pop()
        self._show(lines)
        return bool(data)

    def close(self) -> None:
        if self._partial_line:
            self._show([self._partial_line + b"\n"])
        self._file.close()

    def _show(self, lines: list[bytes]) -> None:
        matches = [line for line in lines if any(text in line for text in self._filters)]
        if matches:
            with contextlib.suppress(OSError), open(self._filtered_path, "ab") as file:
                file.writelines(self._prefix + line for line in matches)
        unwritten = b"".join(self._prefix + line for line in lines)
        with contextlib.suppress(OSError):  # the file still has it
            while unwritten:
                written = os.write(self._stream, unwritten)
                unwritten = unwritten[written:]


class Logs:
    """This class makes the ranks' log files, and tees them to the console."""

    def __init__(self, options: LaunchOptions, scratch: str) -> None:
        self._role = options.role
        self._options = options.logging
        self._tails: list[_Tail] = []
        self._ended = threading.Event()
        self._folder = scratch
        base = self._options.folder
        self._is_off = base == os.devnull
        has_files = any([*self._options.redirects.values(), *self._options.tee.values()])
        if (base or has_files) and not self._is_off:
            prefix = options.rendezvous.run_id.replace(os.sep, "_") + "_"
            try:
                os.makedirs(base or scratch, exist_ok=True)
                self._folder = os.path.abspath(tempfile.mkdtemp(prefix=prefix, dir=base or None))
            except OSError as error:
                raise LaunchError(f"cannot keep logs in {base}: {error.strerror}") from None
            if not base:
                say(f"the logs are in {self._folder}")

    def prepare(self, attempt: int, local_rank: int, rank: int) -> RankFiles:
        if self._is_off:
            return RankFiles([None, None], "")
        log_options = self._options
        folder = os.path.join(self._folder, f"attempt_{attempt}")
        rank_folder = os.path.join(folder, str(local_rank))
        os.makedirs(rank_folder, exist_ok=True)
        is_shown = not log_options.shown_ranks or local_rank in log_options.shown_ranks
        teed = _streams_of(log_options.tee, local_rank)
        outputs: list[str | None] = []
        for stream, name in _FILE_NAMES.items():
            if not stream & (teed | _streams_of(log_options.redirects, local_rank)):
                outputs.append(None if is_shown else os.devnull)
                continue
            path = os.path.join(rank_folder, name)
            outputs.append(path)
            open(path, "ab").close()
            if stream & teed and is_shown:
                prefix = self._prefix(local_rank, rank)
                filtered_path = f"{folder}/filtered_{name}"
                filters = log_options.duplicate_filters[stream]
                self._tails.append(_Tail(path, prefix, stream, filtered_path, filters))
        return RankFiles(outputs, os.path.join(rank_folder, "error.json"))

    def follow(self, on_shown: Callable[[], object]) -> None:
        """Starts to tee the prepared files on a thread, which calls `on_shown` after `finish`."""
        tails, self._tails = self._tails, []
        ended = threading.Event()
        self._ended = ended

        def show() -> None:
            is_last = False
            while not is_last:
                is_last = ended.wait(_POLL_S if tails else None)
                growing = tails
                while growing:
                    growing = [tail for tail in tails if tail.show_new_lines()]
            for tail in tails:
                tail.close()
            on_shown()

        threading.Thread(target=show, name="monarch-tee", daemon=True).start()

    def finish(self) -> None:
        self._ended.set()

    def _prefix(self, local_rank: int, rank: int) -> bytes:
        form = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        template = string.Template(form or "[${role_name}${local_rank}]:")
        names = {"role_name": self._role, "local_rank": local_rank, "rank": rank}
        return os.fsencode(template.safe_substitute(names))


def _streams_of(streams: StreamsByRank, local_rank: int) -> int:
    return streams.get(local_rank, streams.get(None, 0))
