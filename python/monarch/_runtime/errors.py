"""These classes tell of failures: to the caller of an endpoint, and to the owner of a mesh."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any

from monarch._base.errors import JobError
from monarch._base.paths import PACKAGE_FOLDER
from monarch._native import Failure
from monarch._runtime.serialization import pickling

# Tracebacks leave out the frames of these folders, which only lead to the user's code.
_ACTOR_LAYER = tuple(f"{PACKAGE_FOLDER}{folder}/" for folder in ("_runtime", "_proc", "actor"))
_REMOTE_HEADING = "Traceback of where the remote call failed"


def is_ours(filename: str) -> bool:
    """Tells whether the file is part of the runtime or of the actor API."""
    return filename.startswith(_ACTOR_LAYER)


def describe(error: BaseException, ours: str | tuple[str, ...] = _ACTOR_LAYER) -> str:
    """Formats a traceback as Python does, from its first frame outside the folders `ours`."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def summarize(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).rstrip()


class ActorError(JobError):
    """An endpoint raised `exception`. The actor lives on."""

    def __init__(
        self, exception: BaseException, message: str = "A remote actor call has failed."
    ) -> None:
        super().__init__()
        self.exception = exception
        self.message = message
        self.exception_formatted = describe(exception)

    def __str__(self) -> str:
        remote = self.exception_formatted.replace("Traceback (most", f"{_REMOTE_HEADING} (most")
        return f"{self.message}\n{remote}"

    def __repr__(self) -> str:
        return f"ActorError({self.exception!r}, {self.message!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        # Many exceptions do not survive pickling, and that must not hide what they say.
        try:
            original = pickling.dumps(self.exception)
        except Exception:
            original = b""
        state = {name: value for name, value in vars(self).items() if name != "exception"}
        return _rebuild_actor_error, (original, summarize(self.exception)), state


def _rebuild_actor_error(original: bytes, summary: str) -> ActorError:
    error = ActorError.__new__(ActorError)
    try:
        error.exception = pickle.loads(original)
    except Exception:
        error.exception = RuntimeError(f"{summary} (the exception itself could not be sent)")
    return error


class SupervisionError(JobError, RuntimeError):
    """The callee has failed, died or been stopped, so no answer will come."""


class MeshFailure:
    """This tells the owner of a mesh that one of its members has failed."""

    mesh = None

    def __init__(self, mesh_name: str, crashed_ranks: list[int], failure: Failure) -> None:
        self.mesh_name = mesh_name
        self.crashed_ranks = crashed_ranks
        self.host = failure.host or None
        self.pid = failure.pid or None
        self.signal = failure.signal or None
        self.exit_code = None if failure.exit_code < 0 else failure.exit_code
        self.last_output = failure.last_output
        self._failure = failure

    def report(self) -> str:
        """Names the actor that failed first, and the cause."""
        return self._failure.report

    def __repr__(self) -> str:
        return (
            f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks={self.crashed_ranks}, "
            f"event={self.report()})"
        )


#: `unhandled_fault_hook` and `Restart.on_restart` are of this type.
FaultHook = Callable[[MeshFailure], object]
