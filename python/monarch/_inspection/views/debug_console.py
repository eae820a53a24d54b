"""`DebugConsole` is the prompt of `monarch debug`, from which the user drives paused ranks."""

import contextlib
import functools
import json
import math
import os
import re
import select
import time
from collections.abc import Callable

from monarch._inspection.client.formatting import printable
from monarch._inspection.client.job_client import JsonObject
from monarch._inspection.protocol import DebugOrder
from monarch._inspection.views import selector
from monarch._native import ControlChannel, ControlEvent
from monarch._runtime.network import links
from monarch._runtime.network.key import Key

#: This does for one job what `debug_server.relay` does, in this process or over a connection.
DebugRelay = Callable[[JsonObject, list[int] | None], list[JsonObject]]

_POLL_S = 0.02
_DIAL_TIMEOUT_S, _ANSWER_TIMEOUT_S = 10, 30
_CAST_TIMEOUT_S = 10  # then the prompt returns, and the command goes on
_ATTACH_ARGUMENTS = re.compile(r"(.+?)\s+(\d+)")
_CAST_ARGUMENTS = re.compile(r"(.+?)\s+ranks\(((?:[^()]|\([^()]*\))*)\)\s+(.+)")
_HELP = """\
list, l                        Show the ranks that are paused
attach, a ACTOR RANK           Use pdb there, until `detach`
cast ACTOR ranks(...) COMMAND  Give a pdb command to ranks(0,2), ranks(2:8:2) or ranks(gpus=(1,3))
continue, c                    Clear the breakpoints, and resume every rank
quit, q                        Leave, with the ranks still paused
help, h                        Show this"""


def dial(address: str, key: Key) -> DebugRelay:
    """Connects to the debug server of a job's controller."""
    intercom = ControlChannel(links.native_key(key), _ANSWER_TIMEOUT_S)
    connection = intercom.dial(address, _DIAL_TIMEOUT_S)

    def receive(wanted: ControlEvent) -> str:
        while select.select([intercom], [], [], _ANSWER_TIMEOUT_S)[0]:
            for kind, _, text in intercom.take_events():
                if kind is wanted:
                    return text
                if kind is ControlEvent.WRONG_KEY:
                    raise RuntimeError(
                        f"the job at {address} has another key than {key.fingerprint}, from "
                        f"{key.origin}: run this in the job's folder, or give --key-file"
                    )
                raise RuntimeError(f"no job is paused at {address}: {text}")
        raise RuntimeError(f"the controller at {address} does not answer")

    def relay(order: JsonObject, place: list[int] | None) -> list[JsonObject]:
        intercom.send(connection, json.dumps([order, place]))
        return list(json.loads(receive(ControlEvent.MESSAGE)))

    receive(ControlEvent.OPENED)
    return relay


class DebugConsole:
    """A console reads the user's commands, and relays them to the job's debug sessions.

    A session is one paused thread, as its proc describes it.
    """

    def __init__(self, relay: DebugRelay) -> None:
        self._relay = relay
        self._client_id = os.urandom(8).hex()

    def run(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() its history

        self._show(self._send(DebugOrder.CONNECT))
        while True:
            try:
                command, _, arguments = input("monarch_dbg> ").strip().partition(" ")
                if command in ("quit", "q"):
                    return
                self._execute(command, arguments.strip())
            except ValueError as error:
                print(printable(str(error)))
            except KeyboardInterrupt:
                print()
            except EOFError:
                print()
                return

    def _execute(self, command: str, arguments: str) -> None:
        if command in ("list", "l"):
            self._show(self._send(DebugOrder.LIST))
        elif command in ("attach", "a") and (found := _ATTACH_ARGUMENTS.fullmatch(arguments)):
            actor, rank = found.groups()
            self._attach(self._sessions(actor, selector.parse(rank))[0])
        elif command == "cast" and (found := _CAST_ARGUMENTS.fullmatch(arguments)):
            actor, ranks, line = found.groups()
            self._cast(self._sessions(actor, selector.parse(ranks)), line)
        elif command in ("continue", "c"):
            self._send(DebugOrder.RESUME)
        elif command in ("help", "h"):
            print(_HELP)
        elif command:
            print(f"That is not one of these:\n{_HELP}")

    def _send(
        self, order: DebugOrder, session: JsonObject | None = None, line: str = ""
    ) -> list[JsonObject]:
        """Gives an order to one session's proc, or else to all, and returns their sessions."""
        question = {
            "client": self._client_id,
            "order": order,
            "line": line,
            "session": session["session"] if session else 0,
        }
        answers = self._relay(question, session["place"] if session else None)
        if any("displaced" in answer for answer in answers):
            raise RuntimeError("another `monarch debug` has taken over")
        if session and any("busy" in answer for answer in answers):  # it is running a command
            return [session | {"waiting": False, "output": ""}]
        sessions = [
            each | {"place": answer["place"]}
            for answer in answers
            for each in answer.get("sessions", ())
        ]
        return sorted(sessions, key=lambda each: (each["actor"], each["rank"]))

    def _sessions(self, actor: str, selects: selector.Selector) -> list[JsonObject]:
        of_actor = [each for each in self._send(DebugOrder.LIST) if each["actor"] == actor]
        if found := [each for each in of_actor if selects(each["rank"], each["coordinates"])]:
            return found
        raise ValueError(f"no such rank of {actor} is paused: `list` shows those that are")

    def _show(self, sessions: list[JsonObject]) -> None:
        rows = [["Actor", "Rank", "Coordinates", "Host", "Function", "Line"]]
        for session in sessions:
            point = ", ".join(f"{name}={index}" for name, index in session["coordinates"].items())
            position = session["host"], session["function"], session["line"]
            cells = session["actor"], session["rank"], point, *position
            rows.append([printable(str(cell)) for cell in cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        print(table if sessions else "No rank is paused.")

    def _attach(self, session: JsonObject) -> None:
        name = printable(f"{session['actor']} {session['rank']}")
        print(f"Attached to {name}, at {printable(session['file'])}:{session['line']}")
        while (prompt := self._await_prompt(session, print)) is not None:
            line = input(printable(prompt) or "(Pdb) ")
            if line.strip() == "detach":
                print(f"Detached from {name}")
                return
            self._send(DebugOrder.TYPE, session, line)
        print(f"No longer paused: {name}")

    def _cast(self, sessions: list[JsonObject], line: str) -> None:
        for session in sessions:
            self._send(DebugOrder.READ, session)  # to drop its earlier output
            self._send(DebugOrder.TYPE, session, line)
        deadline = time.monotonic() + _CAST_TIMEOUT_S
        for session in sessions:
            prefix = printable(f"[{session['actor']} {session['rank']}]")
            self._await_prompt(session, functools.partial(print, prefix), deadline)

    def _await_prompt(
        self, session: JsonObject, show: Callable[[str], None], deadline: float = math.inf
    ) -> str | None:
        """Shows each whole line of output until pdb waits for input, and returns the rest.

        Returns None if the rank has resumed.
        """
        text = ""
        while True:
            sessions = self._send(DebugOrder.READ, session)
            latest = next(
                (each for each in sessions if each["session"] == session["session"]), None
            )
            if latest is None:
                return None
            *lines, text = (text + str(latest["output"])).split("\n")
            for line in lines:
                show(printable(line))
            if latest["waiting"] or time.monotonic() > deadline:
                return text
            time.sleep(_POLL_S)
