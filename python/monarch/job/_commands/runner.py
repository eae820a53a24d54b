"""This module has the actor that runs one command on a host."""

import asyncio
import contextlib
import enum
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import termios
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from monarch._runtime.code import workspace
from monarch._runtime.process import current as current_process
from monarch.actor import Actor, Future, Preempted, concurrent_endpoint, delay_preemption, endpoint

CHUNK_BYTES = 64 << 10
# When its proc is stopped, a command has this long between SIGTERM and SIGKILL.
_TERM_S = 1.5
# The first terminal that a session's leader opens becomes its own, which Ctrl-C needs.
_ON_TERMINAL = "/bin/sh", "-c", 'exec "$@" <>"$0" >&0 2>&0'
# It takes the place of a command that cannot start: it prints $0 and exits with $1.
_REPORT_FAILURE = "/bin/sh", "-c", 'printf "%s\\n" "$0" >&2; exit "$1"'


class Streams(enum.Enum):
    """This says where the standard streams of a command without a terminal lead."""

    #: It has no input, and its output is shown as its proc's is.
    INHERITED = enum.auto()
    #: It has no input, and `CommandRunner.read` gives its output.
    PIPED_OUTPUT = enum.auto()
    #: `CommandRunner.write` also gives it input.
    PIPED = enum.auto()


@dataclass(frozen=True)
class Terminal:
    """This describes the pseudo-terminal that a command is to run on."""

    #: As `TIOCGWINSZ` gives it.
    size: bytes
    #: As `termios.tcgetattr` gives them.
    modes: list[Any]


@dataclass
class HostCommand:
    """This is a command to run on a host. Without `words` or a `script`, it is the user's shell."""

    words: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str | None = None
    #: The name and text of a file to run, with `words` as its arguments.
    script: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            if not (isinstance(name, str) and isinstance(value, str) and name and "=" not in name):
                raise ValueError(f"{name!r}: {value!r} is not a variable with a string value")
        if any("\0" in text for text in [*self.words, *self.env, *self.env.values()]):
            raise ValueError("a command and its variables cannot hold a null character")

    def arguments(self) -> list[str]:
        if self.script:
            name, text = self.script
            file = os.path.join(_scratch(), name)
            with open(file, "w", encoding="utf-8") as script:
                script.write(text)
            return [*_interpreter_of(name, text), file, *self.words]
        first, *rest = self.words or [os.environ.get("SHELL") or "/bin/sh"]
        if first.endswith(".py"):
            return [sys.executable, first if self.workdir else workspace.locate(first), *rest]
        return [sys.executable, first, *rest] if first == "-m" else [first, *rest]

    def environment(self) -> dict[str, str]:
        path = [*workspace.folders()]
        if self.script:
            path.append(".")
        if inherited := os.environ.get("PYTHONPATH"):
            path.append(inherited)
        own = {"PYTHONPATH": os.pathsep.join(path)} if path else {}
        return {"PYTHONUNBUFFERED": "1", **os.environ, **own, **self.env}


def _interpreter_of(name: str, text: str) -> list[str]:
    """Returns the command that runs a script, by its `#!` line or else by its name."""
    if text.startswith("#!"):
        line = text[2:].partition("\n")[0].strip()
        if line:
            return line.split(None, 1)
    return [sys.executable if name.lower().endswith(".py") else "bash"]


def _scratch() -> str:
    """Makes a new folder, which the host agent removes however this proc ends."""
    return tempfile.mkdtemp(dir=os.fsdecode(current_process().runtime.scratch_directory()) or None)


class CommandRunner(Actor):
    """This actor runs one command as a child of its proc.

    Output that is not read stays in the command's pipes, and holds the command up.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        # These are stdout and stderr. Their other ends stay open here too, so a read never fails
        # or ends.
        self._outputs: list[int] = []
        self._input = -1

    @endpoint
    async def start(self, command: HostCommand, streams: Streams | Terminal) -> None:
        prefix: Sequence[str] = ()
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "start_new_session": True}
        if isinstance(streams, Terminal):
            self._input, terminal = os.openpty()
            fcntl.ioctl(self._input, termios.TIOCSWINSZ, streams.size)
            termios.tcsetattr(terminal, termios.TCSANOW, streams.modes)
            self._outputs = [self._input]
            prefix = [*_ON_TERMINAL, os.ttyname(terminal)]
        elif streams is not Streams.INHERITED:
            for name in "stdout", "stderr":
                reading, options[name] = os.pipe()
                self._outputs.append(reading)
            if streams is Streams.PIPED:
                options["stdin"], self._input = os.pipe()
        for descriptor in {*self._outputs, self._input} - {-1}:
            os.set_blocking(descriptor, False)
        try:
            folder = command.workdir and os.path.expanduser(command.workdir)
            words = [*prefix, *command.arguments()]
            process = subprocess.Popen(words, cwd=folder, env=command.environment(), **options)
        except OSError as error:
            cause = f"monarch: {error.filename} on {os.uname().nodename}: {error.strerror}"
            status = "127" if isinstance(error, FileNotFoundError) else "126"
            process = subprocess.Popen([*prefix, *_REPORT_FAILURE, cause, status], **options)
        self._process = process
        self._ended, running = os.pipe()
        threading.Thread(target=self._await_end, args=(process, running), daemon=True).start()

    def _await_end(self, process: "subprocess.Popen[bytes]", running: int) -> None:
        with delay_preemption() as notice:
            notice.add_done_callback(self._pass_on)
            process.wait()
        os.close(running)

    def _pass_on(self, notice: Future[Preempted]) -> None:
        if notice.exception() is None:
            self._signal(notice.get().signal)

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    @concurrent_endpoint
    async def read(self) -> list[tuple[int, bytes]] | int:
        """Returns more output, marked 0 for stdout and 1 for stderr, or at last the status."""
        assert self._process
        loop = asyncio.get_running_loop()
        while True:
            status = self._process.returncode
            chunks = []
            for index, descriptor in enumerate(self._outputs):
                with contextlib.suppress(BlockingIOError):
                    chunks.append((index, os.read(descriptor, CHUNK_BYTES)))
            if chunks:
                return chunks
            if status is not None:
                return status if status >= 0 else 128 - status
            await _ready([self._ended, *self._outputs], loop.add_reader, loop.remove_reader)

    @concurrent_endpoint
    async def write(self, data: bytes) -> None:
        """Writes to the command's input. Empty `data` closes that, unless it is a terminal."""
        loop = asyncio.get_running_loop()
        if not data and not os.isatty(self._input):
            os.close(self._input)
        while data:
            await _ready([self._input], loop.add_writer, loop.remove_writer)
            with contextlib.suppress(BlockingIOError):
                written = os.write(self._input, data)
                data = data[written:]

    @endpoint
    async def resize(self, size: bytes) -> None:
        fcntl.ioctl(self._input, termios.TIOCSWINSZ, size)

    async def __cleanup__(self, error: Exception | None) -> None:
        if self._process:
            self._signal(signal.SIGHUP if os.isatty(self._input) else signal.SIGTERM)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_TERM_S)


async def _ready(
    descriptors: list[int], add: Callable[..., None], remove: Callable[[int], object]
) -> None:
    ready = asyncio.Event()
    for descriptor in descriptors:
        add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        for descriptor in descriptors:
            remove(descriptor)
