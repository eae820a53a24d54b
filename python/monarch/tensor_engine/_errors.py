"""This module describes what goes wrong on a worker, and raises it in the controller."""

import os
import traceback
from typing import Any, NamedTuple

import torch

from monarch import _native
from monarch._base.paths import PACKAGE_FOLDER
from monarch._runtime import errors

#: Identifies this process as a controller. Only it can look up the call sites of its own faults.
CONTROLLER_ID = os.urandom(8).hex()
_LIBRARY_FOLDERS = PACKAGE_FOLDER, os.path.dirname(torch.__file__)
_FRAMES_SHOWN = 8


class WorkerFault(NamedTuple):
    """A fault is the failure of one instruction on one worker. It taints all that depends on it.

    The fields are in such an order that the least of several faults is their root cause.
    """

    instruction_number: int
    is_secondary: bool  # a collective failed because another rank did
    rank: int
    text: str
    site: int  # the number of the Python stack that issued the instruction
    controller_id: str


class RemoteException(Exception):
    """The value depends on an operation that failed on a worker."""

    def __init__(self, fault: WorkerFault) -> None:
        self._fault = fault
        self.rank = fault.rank
        self.worker_error_string = fault.text
        stack = _native.stack_of_site(fault.site) if fault.controller_id == CONTROLLER_ID else []
        self.controller_frames = [
            traceback.FrameSummary(code.co_filename, line, code.co_name)
            for code, line in reversed(stack)
            if not code.co_filename.startswith(_LIBRARY_FOLDERS)
        ]
        text = f"this value depends on an operation that failed on rank {fault.rank}.\n"
        if self.controller_frames:
            lines = traceback.format_list(self.controller_frames[-_FRAMES_SHOWN:])
            text += f"The controller issued it at:\n{''.join(lines)}"
        super().__init__(f"{text}The worker raised:\n{fault.text}")

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteException, (self._fault,)


def describe(error: BaseException) -> str:
    """Formats a traceback, from its first frame outside this library."""
    return errors.describe(error, PACKAGE_FOLDER)


def callers_line() -> str:
    """Returns the file and line of the innermost frame that is neither ours nor torch's."""
    for frame, line in traceback.walk_stack(None):
        if not frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
            return f"{frame.f_code.co_filename}:{line}"
    return "an unknown line"
