"""`CallTracer` watches the Python code of a step that is recorded, which a replay will not run."""

import contextlib
import datetime
import inspect
import os
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any

from monarch._base.paths import PACKAGE_FOLDER
from monarch.actor import Endpoint, Future, Port
from monarch.tensor_engine._replay.origins import CodeOrigin, origin_of_file

_ENGINE_FOLDER = f"{PACKAGE_FOLDER}tensor_engine/"
# A step that runs code of these files or folders talks to other processes.
_COMMUNICATING = (
    *(inspect.getfile(method) for method in (Endpoint.call, Port.send, Future.get)),
    f"{PACKAGE_FOLDER}rdma/",
    f"{PACKAGE_FOLDER}distributed/",
)
# Through these compiled modules of Python, a step can see or change more than its variables.
_IMPURE_MODULES = {
    *("time", "posix", "io", "_io", "fcntl", "mmap", "select", "resource", "syslog", "_uuid"),
    *("_socket", "_ssl", "sqlite3", "_sqlite3", "_dbm", "_gdbm", "_posixsubprocess", "_queue"),
    "_multiprocessing",
}
_PURE_FUNCTIONS = os.fspath, os.getpid  # although they are in those modules
# Of the other compiled modules that we know, only these functions do so.
_IMPURE_FUNCTIONS = {
    "builtins": {"print", "input", "eval", "exec", "globals"},
    "datetime": {"now", "today", "utcnow"},
    "_thread": {"start_new_thread", "start_joinable_thread"},
    "numpy": {"fromfile", "tofile"},
    "torch": {"from_file"},
}
_LOCK = type(threading.Lock())


class CallTracer:
    """A tracer is a profile function that notes which code a step runs, and its side effects.

    It skips the tensor engine's own code, whose effects are in the recording, and all which that
    calls. The exceptions are the `wrapper_files`, whose functions call the user's code.
    """

    def __init__(self, wrapper_files: Collection[str]) -> None:
        self._wrapper_files = wrapper_files
        #: The code that has run.
        self.ran: set[types.CodeType] = set()
        # Equal code in two modules has two sets of global variables.
        self._globals: dict[tuple[types.CodeType, int], dict[str, Any]] = {}
        #: Why a replay would not do the same, if that is known.
        self.obstacle = ""
        # Nothing is noted until this frame returns.
        self._skipped_frame: types.FrameType | None = None

    @staticmethod
    def is_possible() -> bool:
        """Tells whether this thread has no profiler, since it can have only one."""
        return sys.getprofile() is None

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            if sys.getprofile() != self._on_event:
                self.obstacle = "it starts a profiler"
            else:
                sys.setprofile(None)
            self._skipped_frame = None

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if self._skipped_frame:
            if frame is self._skipped_frame and event == "return":
                self._skipped_frame = None
        elif event == "call":
            self._on_call(frame)
        elif event == "c_call" and not self.obstacle and _is_impure(function):
            self.obstacle = f"it calls {function.__qualname__}, which a replay would not do"

    def _on_call(self, frame: types.FrameType) -> None:
        file = frame.f_code.co_filename
        if file.startswith(_ENGINE_FOLDER) and file not in self._wrapper_files:
            self._skipped_frame = frame
        elif file.startswith(_COMMUNICATING):
            self.obstacle = "it communicates with other actors or ranks"
        else:
            self.ran.add(frame.f_code)
            self._globals[frame.f_code, id(frame.f_globals)] = frame.f_globals

    def code_outside_platform(self) -> Iterator[tuple[types.CodeType, dict[str, Any]]]:
        """Gives the code that has run, with its global variables, in the order of first calls."""
        for (code, _), variables in self._globals.items():
            if origin_of_file(code.co_filename) is not CodeOrigin.PLATFORM:
                yield code, variables


def _is_impure(function: Any) -> bool:
    """Tells whether a compiled function may have side effects, as any of an unknown library may."""
    owner = getattr(function, "__self__", None)
    name = function.__name__
    if isinstance(owner, _LOCK):
        return bool(name == "acquire")  # so it waits for another thread
    package = _module_of(function, owner).partition(".")[0]
    if package in _IMPURE_MODULES:
        return function not in _PURE_FUNCTIONS
    if isinstance(owner, type) and issubclass(owner, datetime.date):
        package = "datetime"
    is_known = package in sys.stdlib_module_names or package in _IMPURE_FUNCTIONS
    return not is_known or name in _IMPURE_FUNCTIONS.get(package, ())


def _module_of(function: Any, owner: Any) -> str:
    """Names the module that defines a compiled function, which is bound to `owner`."""
    if isinstance(owner, types.ModuleType):
        return owner.__name__
    if function.__module__:
        return str(function.__module__)
    if owner is None:  # a static method, such as the operators of torch
        return "builtins"
    classes = type(owner).__mro__
    if isinstance(owner, type):
        classes = *owner.__mro__, *classes
    for cls in classes:
        members = vars(cls)
        name = function.__name__
        if name in members and not isinstance(members[name], types.FunctionType):
            return str(cls.__module__)
    return str(type(owner).__module__)
