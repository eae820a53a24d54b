"""This module splits the launcher in two, so that either half cleans up if the other is killed.

The process that the user started is the guardian, and only passes signals on. Its child does the
work in a session of its own, out of reach of what is sent to the user's process group. Both adopt
orphans.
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
    """This is the working child's connection to the guardian process."""

    def __init__(self, pipe: int, scratch: str) -> None:
        self._pipe = pipe
        self.scratch = scratch  # a private folder that ends with the run

    def watch(self, on_signal: Callable[[int], object]) -> None:
        """Calls `on_signal` for each signal that is passed on, and exits if the guardian dies.

        It runs on a thread, so that output which nobody reads cannot hold up the cleaning.
        """

        def listen() -> None:
            while number := os.read(self._pipe, 1):
                on_signal(number[0])
            self.exit(1)

        threading.Thread(target=listen, name="monarch-guardian", daemon=True).start()

    def exit(self, status: int) -> NoReturn:
        """Kills all descendants, removes the scratch folder and ends this process."""
        _native.end_descendants([])
        shutil.rmtree(self.scratch, ignore_errors=True)
        os._exit(status)


def run_guarded(work: Callable[[Guardian], int], signals: Collection[int]) -> NoReturn:
    """Runs `work` in a child, passes `signals` on to it, and exits with 1 unless it returns 0."""
    awaited = {*signals, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    inherited_children = _children()
    scratch = tempfile.mkdtemp(prefix="monarch-run-")
    _native.adopt_orphans()
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(writer)
        _work_in_child(work, Guardian(reader, scratch), awaited)

    received_signals = set()
    while (status := _reap_until(child)) is None:
        number = signal.sigwait(awaited)
        if number != signal.SIGCHLD:
            received_signals.add(number)
            os.write(writer, bytes([number]))
    if status < 0:
        _native.end_descendants(inherited_children)
        shutil.rmtree(scratch, ignore_errors=True)
        say(f"the launcher (pid {child}) died: {signal_name(-status)}")
    exit_as_shell_expects(1 if status else 0, received_signals)


def exit_as_shell_expects(status: int, received_signals: Collection[int]) -> NoReturn:
    """Exits with `status`, but dies by SIGINT after Ctrl-C, so that a shell's loop ends too."""
    if status and signal.SIGINT in received_signals:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        signal.raise_signal(signal.SIGINT)
    os._exit(status)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _work_in_child(
    work: Callable[[Guardian], int], guardian: Guardian, blocked: set[int]
) -> NoReturn:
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
        guardian.exit(status)


def _reap_until(child: int) -> int | None:
    """Reaps the children that have ended, and returns the status of `child` if it is one."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _children() -> list[int]:
    """Lists this process's children. A shell may have left some, as for `> >(tee log)`."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as file:
        return [int(pid) for pid in file.read().split()]
    return []
