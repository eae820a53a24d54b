"""Where the ranks' output goes, in the files and with the prefixes that torchrun has."""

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
from monarch._torchrun.options import Options, StreamsByRank

_NAMES = {1: "stdout.log", 2: "stderr.log"}
_POLL_S = 0.05
_LINE_BYTES_MAX = 1 << 20  # a longer line is shown in pieces


@dataclass(frozen=True)
class RankFiles:
    outputs: list[str | None]  # stdout and stderr; None for the launcher's own
    error: str  # where torch's `@record` writes

    def recorded_error(self) -> str:
        with (
            contextlib.suppress(OSError, ValueError, KeyError, TypeError),
            open(self.error) as file,
        ):
            return str(json.load(file)["message"]["message"])[:2000]
        return ""


class _Tail:
    def __init__(self, path: str, prefix: bytes, stream: int, copy: str, needles: list[str]):
        self._file = open(path, "rb")  # noqa: SIM115 - `close` ends it
        self._file.seek(0, os.SEEK_END)
        self._prefix, self._stream, self._copy = prefix, stream, copy
        self._needles = [os.fsencode(needle) for needle in needles]
        self._held = b""  # the start of a line

    def show_news(self) -> bool:
        news = self._file.read(_LINE_BYTES_MAX)
        lines = (self._held + news).splitlines(keepends=True)
        is_cut = lines and not lines[-1].endswith((b"\n", b"\r"))
        self._held = lines.pop() if is_cut and len(lines[-1]) < _LINE_BYTES_MAX else b""
        self._show(lines)
        return bool(news)

    def close(self) -> None:
        self._show([self._held + b"\n"] if self._held else [])
        self._file.close()

    def _show(self, lines: list[bytes]) -> None:
        if found := [line for line in lines if any(each in line for each in self._needles)]:
            with contextlib.suppress(OSError), open(self._copy, "ab") as copy:
                copy.writelines(self._prefix + line for line in found)
        text = b"".join(self._prefix + line for line in lines)
        with contextlib.suppress(OSError):  # the file still has it
            while text:
                text = text[os.write(self._stream, text) :]


class Logs:
    def __init__(self, options: Options, scratch: str) -> None:
        self._role, self._wishes = options.role, options.logging
        self._tails: list[_Tail] = []
        self._ended = threading.Event()
        base, self._folder = self._wishes.folder, scratch
        self._is_off = base == os.devnull
        has_files = any([*self._wishes.redirects.values(), *self._wishes.tee.values()])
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
        wishes = self._wishes
        folder = os.path.join(self._folder, f"attempt_{attempt}")
        os.makedirs(own := os.path.join(folder, str(local_rank)), exist_ok=True)
        is_shown = local_rank in (wishes.shown_ranks or [local_rank])
        teed = _streams_of(wishes.tee, local_rank)
        outputs: list[str | None] = []
        for stream, name in _NAMES.items():
            if not stream & (teed | _streams_of(wishes.redirects, local_rank)):
                outputs.append(None if is_shown else os.devnull)
                continue
            outputs.append(path := os.path.join(own, name))
            open(path, "ab").close()
            if stream & teed and is_shown:
                copy, prefix = f"{folder}/filtered_{name}", self._prefix(local_rank, rank)
                self._tails.append(
                    _Tail(path, prefix, stream, copy, wishes.duplicate_filters[stream])
                )
        return RankFiles(outputs, os.path.join(own, "error.json"))

    def follow(self, on_shown: Callable[[], object]) -> None:
        """Shows what was prepared to be teed. After `finish`, calls back from any thread."""
        tails, self._tails = self._tails, []
        ended = self._ended = threading.Event()

        def show() -> None:
            is_last = False
            while not is_last:
                is_last = ended.wait(_POLL_S if tails else None)
                while sum(tail.show_news() for tail in tails):
                    pass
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
