"""This module opens a terminal on another host."""

import contextlib
import contextvars
import fcntl
import os
import select
import sys
import termios
import threading
import tty
from collections.abc import Mapping

from monarch.actor import ActorError, HostMesh, SupervisionError
from monarch.job._commands.exec import write_output
from monarch.job._commands.runner import CHUNK_BYTES, CommandRunner, HostCommand, Streams, Terminal

# How soon a new size of the window is noticed. Only the main thread could catch SIGWINCH.
_TICK_S = 0.1


def shell(
    one_host_mesh: HostMesh,
    *,
    env: Mapping[str, str] | None = None,
    workdir: str | os.PathLike[str] | None = None,
) -> int:
    """Runs the host's `$SHELL`, and returns its exit status.

    If standard input is no terminal, the shell gets none either, and reads commands from it.
    """
    if len(one_host_mesh) != 1:
        raise ValueError(f"a shell needs one host, not {one_host_mesh.extent}: slice the mesh")
    terminal = Terminal(_size(), termios.tcgetattr(0)) if os.isatty(0) else None
    variables = dict(env or {})
    if terminal:
        variables.setdefault("TERM", os.environ.get("TERM", "dumb"))
    command = HostCommand([], variables, None if workdir is None else os.fspath(workdir))
    ended = threading.Event()
    procs = one_host_mesh.spawn_procs(name="shell")
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(lambda: procs.stop().get())
        runner = procs.spawn("child", CommandRunner)
        runner.start.call_one(command, terminal or Streams.PIPED).get()
        if terminal:
            afterwards.callback(termios.tcsetattr, 0, termios.TCSADRAIN, terminal.modes)
            tty.setraw(0, termios.TCSADRAIN)
        afterwards.callback(ended.set)
        arguments = _pass_input, runner, terminal.size if terminal else None, ended
        threading.Thread(target=contextvars.copy_context().run, args=arguments, daemon=True).start()
        while not isinstance(answer := runner.read.call_one().get(), int):
            write_output(answer, [sys.stdout.buffer, sys.stderr.buffer])
    return answer


def _size() -> bytes:
    return fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))


def _pass_input(runner: CommandRunner, size: bytes | None, ended: threading.Event) -> None:
    with contextlib.suppress(ActorError, SupervisionError, OSError):  # either end has gone
        while True:
            is_ready = select.select([0], [], [], _TICK_S)[0]
            if ended.is_set():
                return
            if size and size != _size():
                size = _size()
                runner.resize.call_one(size).get()
            if is_ready:
                data = os.read(0, CHUNK_BYTES)
                runner.write.call_one(data).get()
                if not data:
                    return
