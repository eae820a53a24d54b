"""Watches the Python code of a step while it is recorded, since a replay will not run that."""

import contextlib
import datetime
import os
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from monarch._base.paths import PACKAGE_FOLDER
from monarch.tensor_engine._replay.origins import Origin, origin_of_file

_ENGINE = f"{PACKAGE_FOLDER}tensor_engine/"
_CALLERS_OF_USERS_CODE = f"{_ENGINE}_replay/replay.py", f"{_ENGINE}_grad_function.py"
_COMMUNICATING = tuple(
    f"{PACKAGE_FOLDER}{path}"
    for path in (
        "actor/_endpoint.py",
        "_runtime/channel.py",
        "_runtime/future.py",
        "rdma/",
        "distributed/",
    )
)
# Python's compiled modules through which a step can see or change the world outside its variables.
_OUTWARD_MODULES = {
    *("time", "posix", "io", "_io", "fcntl", "mmap", "select", "resource", "syslog", "_uuid"),
    *("_socket", "_ssl", "sqlite3", "_sqlite3", "_dbm", "_gdbm", "_posixsubprocess", "_queue"),
    "_multiprocessing",
}
_INWARD_FUNCTIONS = os.fspath, os.getpid
# Of the other compiled modules that we know, only these functions do so.
_OUTWARD_FUNCTIONS = {
    "builtins": {"print", "input", "eval", "exec", "globals"},
    "datetime": {"now", "today", "utcnow"},
    "_thread": {"start_new_thread", "start_joinable_thread"},
    "numpy": {"fromfile", "tofile"},
    "torch": {"from_file"},
}
_LOCK = type(threading.Lock())


class Trace:
    def __init__(self) -> None:
        #: The code that has run.
        self.ran: set[types.CodeType] = set()
        # Equal code in two modules has two sets of global variables.
        self._variables: dict[tuple[types.CodeType, int], dict[str, Any]] = {}
        #: Why a replay would not do the same, if that is known.
        self.obstacle = ""
        self._unwatched: types.FrameType | None = None  # until this returns

    @staticmethod
    def is_possible() -> bool:
        """A thread has one profiler at a time."""
        return sys.getprofile() is None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            if sys.getprofile() != self._notice:
                self.obstacle = "it starts a profiler"
            else:
                sys.setprofile(None)
            self._unwatched = None

    def _notice(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._unwatched:
            if frame is self._unwatched and event == "return":
                self._unwatched = None
        elif event == "call":
            self._notice_call(frame)
        elif event == "c_call" and not self.obstacle and _looks_outward(function):
            self.obstacle = f"it calls {function.__qualname__}, which a replay would not do"

    def _notice_call(self, frame: types.FrameType) -> None:
        file = frame.f_code.co_filename
        if file.startswith(_ENGINE) and file not in _CALLERS_OF_USERS_CODE:
            self._unwatched = frame  # what the engine does is in the recording
        elif file.startswith(_COMMUNICATING):
            self.obstacle = "it communicates with other actors or ranks"
        else:
            self.ran.add(frame.f_code)
            self._variables[frame.f_code, id(frame.f_globals)] = frame.f_globals

    def beyond_the_platform(self) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
        """The code that has run, with its global variables, in the order of first calls."""
        for (code, _), variables in self._variables.items():
            if origin_of_file(code.co_filename) is not Origin.PLATFORM:
                yield code, variables


def _looks_outward(function: Any) -> bool:
    """Of a compiled function. One of an unknown library may have any state."""
    owner, name = getattr(function, "__self__", None), function.__name__
    if isinstance(owner, _LOCK):
        return bool(name == "acquire")  # so it waits for another thread
    package = _module_of(function, owner).partition(".")[0]
    if package in _OUTWARD_MODULES:
        return function not in _INWARD_FUNCTIONS
    if isinstance(owner, type) and issubclass(owner, datetime.date):
        package = "datetime"
    is_known = package in sys.stdlib_module_names or package in _OUTWARD_FUNCTIONS
    return not is_known or name in _OUTWARD_FUNCTIONS.get(package, ())


def _module_of(function: Any, owner: Any) -> str:
    """That defines it."""
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    if function.__module__:
        return str(function.__module__)
    if owner is None:  # a static method, such as the operators of torch
        return "builtins"
    kinds = (
        (*owner.__mro__, *type(owner).__mro__) if isinstance(owner, type) else type(owner).__mro__
    )
    definers = [kind for kind in kinds if function.__name__ in vars(kind)]
    compiled = (
        k for k in definers if not isinstance(vars(k)[function.__name__], types.FunctionType)
    )
    return str(next(compiled, type(owner)).__module__)
