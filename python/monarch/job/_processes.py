"""This module starts and ends processes that outlive the script."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from subprocess import Popen

_TERM_S = 1.0
_KILL_S = 10.0


class ProcessIdentity(NamedTuple):
    """This names a process so that a later script can tell it from another with the same pid."""

    pid: int
    #: The machine's boot id and the process's start time, or None if it had ended already.
    started: str | None
    machine: str

    @staticmethod
    def of(pid: int) -> "ProcessIdentity":
        return ProcessIdentity(pid, _start_of(pid), os.uname().nodename)

    @property
    def is_here(self) -> bool:
        return self.machine == os.uname().nodename

    def is_alive(self) -> bool:
        return self.started is not None and _start_of(self.pid) == self.started


def _start_of(pid: int) -> str | None:
    try:
        with (
            open(f"/proc/{pid}/stat", "rb") as file,
            open("/proc/sys/kernel/random/boot_id") as boot,
        ):
            state, *fields = file.read().rpartition(b")")[2].split()
            return None if state in b"ZX" else f"{boot.read().strip()} {int(fields[18])}"
    except (FileNotFoundError, ProcessLookupError):
        return None


def start_detached(command: Sequence[str], **options: Any) -> "Popen[bytes]":
    import subprocess

    streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = subprocess.Popen(command, start_new_session=True, **streams | options)
    threading.Thread(target=process.wait, name="monarch-reaper", daemon=True).start()
    return process


def end(processes: Collection[ProcessIdentity]) -> None:
    """Ends the processes, and returns when they and their descendants have gone."""
    elsewhere = [process.machine for process in processes if not process.is_here]
    if elsewhere:
        raise RuntimeError(f"this job's processes are on {elsewhere[0]}: end it from there")
    living = [process for process in processes if process.is_alive()]
    family = living + [each for process in living for each in _descendants(process.pid)]
    # A host agent kills its procs and removes their files once its parent has ended.
    for number, seconds in (signal.SIGTERM, _TERM_S), (signal.SIGKILL, _KILL_S):
        for process in filter(ProcessIdentity.is_alive, living):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)
        deadline = time.monotonic() + seconds
        while any(map(ProcessIdentity.is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.005)
    stuck = [process.pid for process in family if process.is_alive()]
    if stuck:
        raise RuntimeError(f"the processes {stuck} are still there {_KILL_S:g} s after SIGKILL")


def _descendants(pid: int) -> list[ProcessIdentity]:
    children: list[int] = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children") as file:
                children += map(int, file.read().split())
    return [
        each for child in children for each in (ProcessIdentity.of(child), *_descendants(child))
    ]
