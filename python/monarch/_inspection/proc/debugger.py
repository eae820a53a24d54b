"""`breakpoint()` in a proc: pdb, whose terminal is whoever runs `monarch debug`."""

import asyncio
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
from monarch._native import Target, Ticket
from monarch._runtime import context, process
from monarch._runtime.errors import is_ours
from monarch._runtime.future import future_of
from monarch._runtime.telemetry import status

#: Of what pdb has written and nobody has read, the end is kept.
OUTPUT_MAX = 200_000
_CONTROLLER_TIMEOUT_S = 2
_BELOW_USERS = (
    PACKAGE_FOLDER,
    threading.__file__,
    os.path.dirname(asyncio.__file__),
)

_lock = threading.Lock()
_sessions: dict[int, "Session"] = {}  # by thread
_numbers = itertools.count(1)
_client = [""]  # the latest to connect


class Session(pdb.Pdb):
    """One thread under pdb. It is its own input and output."""

    def __init__(self) -> None:
        super().__init__(stdin=self, stdout=self, nosigint=True, readrc=False)  # type: ignore[arg-type]
        self.number, self.instance = next(_numbers), context.context().actor_instance
        self._thread, self._stdout = threading.get_ident(), sys.__stdout__ or sys.stdout
        self.place = "", 0, ""
        self.endpoint: FrameType | None = None  # the runner's frame that called it
        self.is_waiting = False
        self.lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self.output = ""

    def write(self, text: str) -> object:
        if threading.get_ident() != self._thread:  # pdb makes this sys.stdout while a line runs
            return self._stdout.write(text)
        with _lock:
            self.output = (self.output + text)[-OUTPUT_MAX:]
        return len(text)

    def flush(self) -> None:
        pass

    def readline(self) -> str:
        with _lock:
            self.is_waiting = self.lines.empty()
        return self.lines.get()

    def interaction(self, frame: FrameType | None, error: Any) -> None:
        if frame and not is_ours(frame.f_code.co_filename):
            self.place = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        elif frame and _is_called_by_user(frame):
            return self.set_return(frame)
        elif frame:  # it has stepped out of the user's code
            return self._leave()
        _sessions[threading.get_ident()] = self
        try:
            super().interaction(frame, error)
        finally:
            if (
                not frame
                or self.quitting
                or (self.stoplineno == -1 and self.stopframe is self.botframe)
            ):
                del _sessions[threading.get_ident()]
                self.endpoint = None
        return None

    def trace_dispatch(self, frame: FrameType, event: str, argument: Any) -> Any:
        returns = event == "return" and frame is self.endpoint  # as a coroutine does at an await
        if returns and dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            self.endpoint = None
            return self._leave()
        return super().trace_dispatch(frame, event, argument)

    def do_interact(self, argument: str) -> None:
        """Not available in a proc."""
        self.error("that is not available in a proc")

    do_run = do_restart = do_interact  # type: ignore[assignment]

    def _leave(self) -> None:
        _sessions.pop(threading.get_ident(), None)
        self.set_continue()

    def describe(self) -> dict[str, Any]:
        point, (file, line, function) = self.instance.rank, self.place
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
    return not all(file.startswith(_BELOW_USERS) for file in files)


def pause(frame: FrameType) -> None:
    sys.settrace(None)  # another call on this thread may be stepping
    session = _sessions.get(threading.get_ident()) or Session()
    _announce(session, frame, "is paused")
    outer: FrameType | None = frame
    while outer and not (is_ours(outer.f_code.co_filename) and "mail" in outer.f_locals):
        outer = outer.f_back
    if outer and hasattr(runner := outer.f_locals.get("self"), "debugged"):
        session.endpoint = outer
        runner.debugged.append(outer.f_locals["mail"].turn)  # type: ignore[union-attr]
    session.set_trace(frame)


def examine(error: BaseException) -> None:
    """Post-mortem, for an endpoint that has been paused before."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or type(error).__name__ == "BdbQuit":
        return
    if earlier := _sessions.get(threading.get_ident()):
        earlier._leave()
    session = Session()
    session.reset()
    session.write(f"Post-mortem: {type(error).__name__}: {error}\n")
    session.place = last.tb_frame.f_code.co_filename, last.tb_lineno, last.tb_frame.f_code.co_name
    _announce(session, last.tb_frame, f"raised {type(error).__name__}, and is paused")
    session.interaction(None, error.__traceback__)


def _announce(session: Session, frame: FrameType, what: str) -> None:
    """Tells the controller, which may also have the source that this host lacks."""
    file, instance = frame.f_code.co_filename, session.instance
    news = f"{instance.name}[{instance.rank.rank}] {what} at {file}:{frame.f_lineno}"
    target = Target(process.current().controller, "hear_of_breakpoint")
    lacks_source = not linecache.getlines(file)
    ticket = instance._mailbox.call(target, ((news, file * lacks_source), {}), False)
    if lacks_source and ticket.wait(_CONTROLLER_TIMEOUT_S):
        future = future_of(ticket, Ticket.outcome, "Fetching the source")
        with contextlib.suppress(Exception):
            future._settle(ticket)
            lines = list(future._outcome[1])
            linecache.cache[file] = len(lines), None, lines, file


def obey(client: str, order: str, session: int = 0, line: str = "") -> Any:
    """For `monarch debug`. It never waits."""
    if order == "connect":
        _client[0] = client
    if _client[0] not in ("", client):
        return {"displaced": True}
    everyone = list(_sessions.values())
    with _lock:
        for each in everyone:
            if order == "resume":
                each.clear_all_breaks()
                each.lines.put("continue\n")
            elif order == "type" and each.number == session:
                each.lines.put(line + "\n")
            else:
                continue
            each.is_waiting = False
        found = [each.describe() for each in everyone]
        for each, description in zip(everyone, found, strict=True):
            if order == "read" and each.number == session:
                description["output"], each.output = each.output, ""
    return {"sessions": found}


status.reporters["paused"] = lambda: [each.describe() for each in list(_sessions.values())]
