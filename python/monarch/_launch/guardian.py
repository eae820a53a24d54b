"""Splits the launcher in two, so that either half cleans up when the other is killed.

The user's process only passes signals on. Its child does the work in a session of its own, out of
reach of what is sent to the user's process group. Both adopt orphans.
"""

import contextlib
import os
import shutil
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection
from typing import NoReturn

from monarch import _native
from monarch._launch.console import say
from monarch._torchrun.errors import LaunchError


class Guardian:
    """As the child sees it."""

    def __init__(self, pipe: int, scratch: str) -> None:
        self._pipe = pipe
        self.scratch = scratch  # a private folder that ends with the run

    def watch(self, on_signal: Callable[[int], object]) -> None:
        """From a thread, so that output which nobody reads cannot hold up the cleaning."""

        def listen() -> None:
            while number := os.read(self._pipe, 1):
                on_signal(number[0])
            self.leave(1)

        threading.Thread(target=listen, name="monarch-guardian", daemon=True).start()

    def leave(self, status: int) -> NoReturn:
        _native.end_descendants([])
        shutil.rmtree(self.scratch, ignore_errors=True)
        os._exit(status)


def guarded(work: Callable[[Guardian], int], signals: Collection[int]) -> NoReturn:
    """Exits with the status that `work` returns, or as a program does after Ctrl-C."""
    awaited = {*signals, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    strangers, scratch = _children(), tempfile.mkdtemp(prefix="monarch-run-")
    _native.adopt_orphans()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.close(writer)
        _do(work, Guardian(reader, scratch), awaited)

    heard = set()
    while (status := _status_of(child)) is None:
        if (number := signal.sigwait(awaited)) != signal.SIGCHLD:
            heard.add(number)
            os.write(writer, bytes([number]))
    if status < 0:
        _native.end_descendants(strangers)
        shutil.rmtree(scratch, ignore_errors=True)
        say(f"the launcher (pid {child}) died: {signal_name(-status)}")
    leave(1 if status else 0, heard)


def leave(status: int, heard: Collection[int]) -> NoReturn:
    if status and signal.SIGINT in heard:  # so that a shell's loop ends too
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
    os._exit(status)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _do(work: Callable[[Guardian], int], guardian: Guardian, blocked: set[int]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        _native.adopt_orphans()
        # A scheduler signals both halves. Unlike SIG_IGN, a handler is not inherited by the ranks.
        for number in blocked:
            signal.signal(number, lambda number, frame: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, blocked)
        status = work(guardian)
    except (LaunchError, OSError) as error:
        say(str(error))
    except BaseException:
        traceback.print_exc()
    finally:
        guardian.leave(status)


def _status_of(child: int) -> int | None:
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _children() -> list[int]:
    """A shell leaves some, as for `> >(tee log)`."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as file:
        return [int(pid) for pid in file.read().split()]
    return []
