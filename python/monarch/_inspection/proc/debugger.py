"""This module serves `breakpoint()` in a proc with pdb, whose terminal is `monarch debug`."""

import asyncio
import bdb
import contextlib
import dis
import itertools
import linecache
import os
import pdb
import queue
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from monarch._base.paths import PACKAGE_FOLDER
from monarch._inspection.controller.debug_server import hear_of_breakpoint
from monarch._inspection.protocol import DebugOrder
from monarch._runtime import context, process
from monarch._runtime.errors import is_ours
from monarch._runtime.execution.runner import Runner
from monarch._runtime.root_calls import call_root
from monarch._runtime.telemetry import status

#: Of what pdb has written and nobody has read, only this many of the last characters are kept.
OUTPUT_MAX = 200_000
_CONTROLLER_TIMEOUT_S = 2
# These are the files whose frames lie below the user's on an actor's stack.
_BELOW_USERS_CODE = PACKAGE_FOLDER, threading.__file__, os.path.dirname(asyncio.__file__)

_lock = threading.Lock()
_sessions: dict[int, "DebugSession"] = {}  # by thread
_session_numbers = itertools.count(1)
_latest_client = ""


class DebugSession(pdb.Pdb):
    """A session is one thread under pdb. The object is also pdb's stdin and stdout."""

    def __init__(self) -> None:
        super().__init__(stdin=self, stdout=self, nosigint=True, readrc=False)  # type: ignore[arg-type]
        self.number = next(_session_numbers)
        self.instance = context.context().actor_instance
        #: The file, the line and the function where it is paused.
        self.location = "", 0, ""
        #: The runner's frame that has called the paused endpoint.
        self.request_frame: FrameType | None = None
        self.is_waiting = False
        self.input: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.output = ""
        self._thread = threading.get_ident()
        self._real_stdout = sys.__stdout__ or sys.stdout

    def write(self, text: str) -> object:
        if threading.get_ident() != self._thread:  # pdb makes this sys.stdout while a line runs
            return self._real_stdout.write(text)
        with _lock:
            self.output = (self.output + text)[-OUTPUT_MAX:]
        return len(text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        with _lock:
            self.is_waiting = self.input.empty()
        return self.input.get()

    def type_line(self, line: str) -> None:
        """Gives pdb a line of input. The caller holds the lock."""
        self.input.put(line + "\n")
        self.is_waiting = False

    def interaction(self, frame: FrameType | None, error: Any) -> None:
        if frame and is_ours(frame.f_code.co_filename):
            if _is_called_by_user(frame):
                self.set_return(frame)
            else:  # it has stepped out of the user's code
                self.leave()
            return
        if frame:
            self.location = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        _sessions[threading.get_ident()] = self
        try:
            super().interaction(frame, error)
        finally:
            has_continued = self.stoplineno == -1 and self.stopframe is self.botframe
            if not frame or self.quitting or has_continued:
                del _sessions[threading.get_ident()]
                self.request_frame = None

    def trace_dispatch(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "return" and frame is self.request_frame:
            # A coroutine also has this event at each `await`.
            instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
            if instruction.startswith("RETURN"):
                self.request_frame = None
                self.leave()
                return None
        return super().trace_dispatch(frame, event, argument)

    def do_interact(self, argument: str) -> None:
        """Not available in a proc."""
        self.error("that is not available in a proc")

    do_run = do_restart = do_interact  # type: ignore[assignment]

    def leave(self) -> None:
        """Ends the session, and lets its thread run on."""
        _sessions.pop(threading.get_ident(), None)
        self.set_continue()

    def describe(self) -> dict[str, Any]:
        point = self.instance.rank
        file, line, function = self.location
        return {
            "session": self.number,
            "actor": self.instance.name,
            "rank": point.rank,
            "coordinates": dict(point.items()),
            "host": os.uname().nodename,
            "file": file,
            "line": line,
            "function": function,
            "waiting": self.is_waiting,
        }


def _is_called_by_user(frame: FrameType) -> bool:
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return not all(file.startswith(_BELOW_USERS_CODE) for file in files)


def pause(frame: FrameType) -> None:
    """Pauses this thread at `frame`. If its endpoint raises later, it pauses again."""
    sys.settrace(None)  # another call on this thread may be stepping
    session = _sessions.get(threading.get_ident()) or DebugSession()
    _announce(session, frame, "is paused")
    if request_frame := _find_request_frame(frame):
        session.request_frame = request_frame
        variables = request_frame.f_locals
        Runner.observe_error(variables["self"], variables["mail"], _post_mortem)
    session.set_trace(frame)


def _find_request_frame(frame: FrameType) -> FrameType | None:
    """Returns the innermost frame in which a runner handles a message."""
    for outer, _ in traceback.walk_stack(frame):
        if is_ours(outer.f_code.co_filename) and "mail" in outer.f_locals:
            return outer if isinstance(outer.f_locals.get("self"), Runner) else None
    return None


def _post_mortem(error: BaseException) -> None:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, bdb.BdbQuit):
        return
    if earlier := _sessions.get(threading.get_ident()):
        earlier.leave()
    session = DebugSession()
    session.reset()
    session.write(f"Post-mortem: {type(error).__name__}: {error}\n")
    code = last.tb_frame.f_code
    session.location = code.co_filename, last.tb_lineno, code.co_name
    _announce(session, last.tb_frame, f"raised {type(error).__name__}, and is paused")
    session.interaction(None, error.__traceback__)


def _announce(session: DebugSession, frame: FrameType, what: str) -> None:
    """Tells the controller, and fetches the source from there if this host lacks it."""
    file = frame.f_code.co_filename
    instance = session.instance
    text = f"{instance.name}[{instance.rank.rank}] {what} at {file}:{frame.f_lineno}"
    wanted_file = "" if linecache.getlines(file) else file
    controller = process.current().controller
    ticket = call_root(instance._mailbox, controller, hear_of_breakpoint, text, wanted_file)
    if wanted_file and ticket.wait(_CONTROLLER_TIMEOUT_S) and ticket.answered():
        with contextlib.suppress(Exception):
            succeeded, lines = ticket.outcome()
            if succeeded:
                linecache.cache[file] = len(lines), None, lines, file


def carry_out(client: str, order: DebugOrder, session_number: int, line: str) -> dict[str, Any]:
    """Carries out an order from `monarch debug`, and describes the sessions. It never waits."""
    global _latest_client
    if order is DebugOrder.CONNECT:
        _latest_client = client
    if _latest_client not in ("", client):
        return {"displaced": True}
    descriptions = []
    with _lock:
        for session in list(_sessions.values()):
            is_addressed = session.number == session_number
            if order is DebugOrder.RESUME:
                session.clear_all_breaks()
                session.type_line("continue")
            elif order is DebugOrder.TYPE and is_addressed:
                session.type_line(line)
            description = session.describe()
            if order is DebugOrder.READ and is_addressed:
                description["output"] = session.output
                session.output = ""
            descriptions.append(description)
    return {"sessions": descriptions}


status.reporters["paused"] = lambda: [each.describe() for each in list(_sessions.values())]
