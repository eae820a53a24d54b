"""What goes wrong on a worker, and how the controller shows it."""

import os
import threading
import traceback
from typing import Any, NamedTuple

import torch

from monarch import _native
from monarch._runtime import errors

#: Tells this controller's faults, whose sites it knows, from any other's.
TOKEN = os.urandom(8).hex()
_PLUMBING = os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__)


class Refusal(threading.local):
    """Torch's operators, such as `+`, swallow a TypeError. So the last one is kept here."""

    last: TypeError | None = None


refusal = Refusal()


class Fault(NamedTuple):
    """Of several, the least came first."""

    count: int  # type: ignore[assignment]  # of the instructions before it
    is_echo: bool  # of another rank's failure in a collective
    rank: int
    text: str
    site: int
    controller: str


class RemoteException(Exception):
    """The value depends on an operation that failed on a worker."""

    def __init__(self, fault: Fault) -> None:
        self._fault = fault
        self.rank, self.worker_error_string = fault.rank, fault.text
        stack = _native.stack_of_site(fault.site) if fault.controller == TOKEN else []
        self.controller_frames = [
            traceback.FrameSummary(code.co_filename, line, code.co_name)
            for code, line in reversed(stack)
            if not code.co_filename.startswith(_PLUMBING)
        ]
        issued = "".join(traceback.format_list(self.controller_frames[-8:]))
        super().__init__(
            f"this value depends on an operation that failed on rank {fault.rank}."
            + (f"\nThe controller issued it at:\n{issued}" if issued else "\n")
            + f"The worker raised:\n{fault.text}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteException, (self._fault,)


def describe(error: BaseException) -> str:
    return errors.describe(error, _PLUMBING[0])


def users_line() -> str:
    """Where the caller is."""
    frames = (
        f for f in traceback.walk_stack(None) if not f[0].f_code.co_filename.startswith(_PLUMBING)
    )
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in frames), "an unknown line")
