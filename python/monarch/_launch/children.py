"""The launcher's child processes, each of which leads a session."""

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
    def __init__(self, pid: int, process: "subprocess.Popen[bytes] | None") -> None:
        self.pid = pid
        self.status: int | None = None  # negative for a signal
        self._process = process
        # When either end closes, the kernel signals the owner of the other. So the child's process
        # group ends with us, even if the guardian is killed at the same time.
        self._leash = socket.socketpair()
        for end in self._leash:
            with contextlib.suppress(OSError):
                fcntl.fcntl(end, fcntl.F_SETOWN, -pid)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def signal_group(self, number: int) -> bool:
        """False if nothing is left of it."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)
            return True
        return False

    def note_end(self, status: int) -> None:
        self.status = status
        if self._process:
            self._process.returncode = status  # or it would wait for that pid again

    def kill_group(self) -> None:
        for end in self._leash:
            end.close()


class Children:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self._all: dict[int, Child] = {}
        self._on_change = on_change

    def start(self, command: list[str], **options: Any) -> Child:
        process = subprocess.Popen(command, start_new_session=True, **options)
        return self.adopt(process.pid, process)

    def adopt(self, pid: int, process: "subprocess.Popen[bytes] | None" = None) -> Child:
        self._all[pid] = Child(pid, process)
        return self._all[pid]

    def reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._all.get(ended[0]):
                    child.note_end(os.waitstatus_to_exitcode(ended[1]))
        self._on_change()

    def end_all_but(self, spared: Collection[Child | None]) -> None:
        """With whatever they have left behind."""
        living = [child.pid for child in spared if child and child.status is None]
        _native.end_descendants(living)
        for pid in self._all.keys() - living:
            child = self._all.pop(pid)
            child.note_end(-signal.SIGKILL if child.status is None else child.status)
            child.kill_group()
