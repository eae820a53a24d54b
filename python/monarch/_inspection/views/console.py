"""The prompt of `monarch debug`."""

import contextlib
import functools
import json
import math
import os
import re
import select
import time
from collections.abc import Callable
from typing import Any

from monarch._inspection.client.formatting import printable
from monarch._inspection.views import selector
from monarch._native import Intercom, News
from monarch._runtime.network import key as _key
from monarch._runtime.network import links

Facts = dict[str, Any]
#: As `_debug_server.relay`, for one job.
Link = Callable[[Facts, list[int] | None], list[Facts]]

_POLL_S = 0.02
_DIAL_TIMEOUT_S, _ANSWER_TIMEOUT_S = 10, 30
_CAST_TIMEOUT_S = 10  # then the prompt returns, and the command goes on
_HELP = """\
list, l                        Show the ranks that are paused
attach, a ACTOR RANK           Use pdb there, until `detach`
cast ACTOR ranks(...) COMMAND  Give a pdb command to ranks(0,2), ranks(2:8:2) or ranks(gpus=(1,3))
continue, c                    Clear the breakpoints, and resume every rank
quit, q                        Leave, with the ranks still paused
help, h                        Show this"""


def dial(address: str, key: _key.Key) -> Link:
    intercom = Intercom(links.native_key(key), _ANSWER_TIMEOUT_S)
    line = intercom.dial(address, _DIAL_TIMEOUT_S)

    def receive(wanted: News) -> str:
        while select.select([intercom], [], [], _ANSWER_TIMEOUT_S)[0]:
            for kind, _, text in intercom.take_news():
                if kind is wanted:
                    return text
                if kind is News.WRONG_KEY:
                    raise RuntimeError(
                        f"the job at {address} has another key than {key.fingerprint}, from "
                        f"{key.origin}: run this in the job's folder, or give --key-file"
                    )
                raise RuntimeError(f"no job is paused at {address}: {text}")
        raise RuntimeError(f"the controller at {address} does not answer")

    def ask(order: Facts, place: list[int] | None) -> list[Facts]:
        intercom.send(line, json.dumps([order, place]))
        return list(json.loads(receive(News.MESSAGE)))

    receive(News.OPENED)
    return ask


class Console:
    def __init__(self, link: Link) -> None:
        self._link, self._client = link, os.urandom(8).hex()

    def run(self) -> None:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 - gives input() its history

        self._show(self._ask("connect"))
        while True:
            try:
                verb, _, rest = input("monarch_dbg> ").strip().partition(" ")
                if verb in ("quit", "q"):
                    return
                self._obey(verb, rest.strip())
            except ValueError as error:
                print(printable(str(error)))
            except KeyboardInterrupt:
                print()
            except EOFError:
                return print()

    def _obey(self, verb: str, rest: str) -> None:
        if verb in ("list", "l"):
            self._show(self._ask("list"))
        elif verb in ("attach", "a") and (found := re.fullmatch(r"(.+?)\s+(\d+)", rest)):
            self._attach(self._sessions(found[1], selector.parse(found[2]))[0])
        elif verb == "cast" and (
            found := re.fullmatch(r"(.+?)\s+ranks\(((?:[^()]|\([^()]*\))*)\)\s+(.+)", rest)
        ):
            self._cast(self._sessions(found[1], selector.parse(found[2])), found[3])
        elif verb in ("continue", "c"):
            self._ask("resume")
        elif verb:
            print(_HELP if verb in ("help", "h") else f"That is not one of these:\n{_HELP}")

    def _ask(self, order: str, to: Facts | None = None, line: str = "") -> list[Facts]:
        """The sessions of that one's proc, or of all. One whose proc is busy is as it was."""
        question = {"client": self._client, "order": order, "line": line}
        answers = self._link(question | {"session": to["session"] if to else 0}, to and to["place"])  # type: ignore[arg-type]
        if any("displaced" in answer for answer in answers):
            raise RuntimeError("another `monarch debug` has taken over")
        if to and any("busy" in answer for answer in answers):
            return [to | {"waiting": False, "output": ""}]
        found = (s | {"place": a["place"]} for a in answers for s in a.get("sessions", ()))
        return sorted(found, key=lambda each: (each["actor"], each["rank"]))

    def _sessions(self, actor: str, picks: selector.Selector) -> list[Facts]:
        own = [each for each in self._ask("list") if each["actor"] == actor]
        if found := [each for each in own if picks(each["rank"], each["coordinates"])]:
            return found
        raise ValueError(f"no such rank of {actor} is paused: `list` shows those that are")

    def _show(self, sessions: list[Facts]) -> None:
        rows = [["Actor", "Rank", "Coordinates", "Host", "Function", "Line"]]
        for each in sessions:
            point = ", ".join(f"{name}={index}" for name, index in each["coordinates"].items())
            cells = each["actor"], each["rank"], point, each["host"], each["function"], each["line"]
            rows.append([printable(str(cell)) for cell in cells])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        print(table if sessions else "No rank is paused.")

    def _attach(self, session: Facts) -> None:
        name = printable(f"{session['actor']} {session['rank']}")
        print(f"Attached to {name}, at {printable(session['file'])}:{session['line']}")
        while (prompt := self._await_prompt(session, print)) is not None:
            if (line := input(printable(prompt) or "(Pdb) ")).strip() == "detach":
                return print(f"Detached from {name}")
            self._ask("type", session, line)
        return print(f"No longer paused: {name}")

    def _cast(self, sessions: list[Facts], line: str) -> None:
        for session in sessions:
            self._ask("read", session)
            self._ask("type", session, line)
        deadline = time.monotonic() + _CAST_TIMEOUT_S
        for session in sessions:
            mark = printable(f"[{session['actor']} {session['rank']}]")
            self._await_prompt(session, functools.partial(print, mark), deadline)

    def _await_prompt(
        self, session: Facts, show: Callable[[str], None], deadline: float = math.inf
    ) -> str | None:
        """Shows each whole line, and returns the rest. None if the rank has resumed."""
        text = ""
        while True:
            now = [s for s in self._ask("read", session) if s["session"] == session["session"]]
            *lines, text = (text + (now[0]["output"] if now else "")).split("\n")
            for line in lines:
                show(printable(line))
            if not now or now[0]["waiting"] or time.monotonic() > deadline:
                return text if now else None
            time.sleep(_POLL_S)
