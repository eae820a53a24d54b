"""This module starts, reaps and kills the launcher's child processes."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
from collections.abc import Callable, Collection
from typing import Any

from monarch import _native


class Child:
    """A child leads a session of its own. Its process group is killed if the launcher dies."""

    def __init__(self, pid: int, process: "subprocess.Popen[bytes] | None") -> None:
        self.pid = pid
        self.status: int | None = None  # it is negative for a signal
        self._process = process
        # When either end closes, the kernel signals the owner of the other. So the child's process
        # group ends with us, even if the guardian is killed at the same time.
        self._kill_on_close = socket.socketpair()
        for end in self._kill_on_close:
            with contextlib.suppress(OSError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def signal_group(self, number: int) -> bool:
        """Signals the child's process group. Returns False if nothing is left of that."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
            return True
        return False

    def record_exit(self, status: int) -> None:
        self.status = status
        if self._process:
            self._process.returncode = status  # or it would wait for that pid again

    def kill_group(self) -> None:
        for end in self._kill_on_close:
            end.close()


class Children:
    """This is the set of all the launcher's children, whether started or forked by the template."""

    def __init__(self, on_exit: Callable[[], None]) -> None:
        self._by_pid: dict[int, Child] = {}
        self._on_exit = on_exit

    def start(self, command: list[str], **options: Any) -> Child:
        process = subprocess.Popen(command, start_new_session=True, **options)
        return self.adopt(process.pid, process)

    def adopt(self, pid: int, process: "subprocess.Popen[bytes] | None" = None) -> Child:
        self._by_pid[pid] = Child(pid, process)
        return self._by_pid[pid]

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._by_pid.get(ended[0]):
                    child.record_exit(os.waitstatus_to_exitcode(ended[1]))
        self._on_exit()

    def end_all_but(self, spared: Collection[Child | None]) -> None:
        """Kills all other children, and every process that they have left behind."""
        living = [child.pid for child in spared if child and child.status is None]
        _native.end_descendants(living)
        for pid in self._by_pid.keys() - living:
            child = self._by_pid.pop(pid)
            child.record_exit(-signal.SIGKILL if child.status is None else child.status)
            child.kill_group()
