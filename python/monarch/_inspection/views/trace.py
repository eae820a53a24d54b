"""Events as one timeline, in the JSON trace format that Perfetto reads."""

import contextlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from monarch._inspection.client.history import Event
from monarch._inspection.client.snapshot import JobSnapshot

#: Of what `otherData` holds beside the events.
FORMAT = 1
_NUMBERS = {"collective": "bytes", "transfer": "bytes", "step": "step"}


def unfinished(picture: JobSnapshot, origin: float) -> Iterator[Event]:
    """What is still going on, as events that end now."""
    for proc in picture.procs:
        now_us = (picture.hosts[proc.host].facts["time"] - origin) * 1e6
        entries = [("handler", e, a["id"], a["name"], e["method"], 0) for a, e in proc.handlers()]
        entries += (("call", e, e["sender"], "", e["method"], e["actor"]) for e in proc.waits)
        entries += (("collective", e, 0, "", e["what"], 0) for g in proc.groups for e in g["open"])
        for activity, facts, actor, owner, name, other in entries:
            times: tuple[float, float] = now_us - facts["age"] * 1e6, facts["age"] * 1e6
            head = proc.mesh, proc.rank, proc.host, activity, *times, int(facts.get("call", 0))
            yield Event(*head, actor, owner, f"{name} (unfinished)", other, False)


def write(
    path: str, events: list[Event], picture: JobSnapshot, origin: float, **more: object
) -> None:
    """The file is private, and appears whole or not at all."""
    other = {"format": FORMAT, "origin": origin, "command": picture.command, **more}
    descriptor, draft = tempfile.mkstemp(
        dir=os.path.dirname(os.path.abspath(path)), prefix=".trace"
    )
    try:
        with open(descriptor, "w") as file:
            file.write(f'{{"otherData": {json.dumps(other)},\n"traceEvents": [\n')
            for number, entry in enumerate(_entries(events, picture)):
                file.write(",\n" * bool(number) + json.dumps(entry))
            file.write("\n]}\n")
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _entries(events: list[Event], picture: JobSnapshot) -> Iterator[dict[str, Any]]:
    names = (
        {0: "main"}
        | {e.actor: e.actor_name for e in events if e.actor_name}
        | picture.actor_names()
    )
    by_proc: dict[tuple[str, int, int], list[Event]] = defaultdict(list)
    for event in events:
        by_proc[event.mesh, event.rank, event.host].append(event)
    calls, handlers, last_track = {}, [], len(by_proc)
    for pid, ((mesh, rank, host), own) in enumerate(by_proc.items(), 1):
        title = mesh if mesh == "controller" else f"{mesh}[{rank}]"
        yield _name("process", pid, pid, f"{title} on {picture.hosts[host].name}")
        tracks: dict[tuple[str, int], int] = {}
        for event, track in _laid_out(own, names):
            if track not in tracks:
                last_track = tracks[track] = last_track + 1
                yield _name(
                    "thread", pid, last_track, track[0] + f" ({track[1] + 1})" * bool(track[1])
                )
            place = {"pid": pid, "tid": tracks[track], "ts": round(event.began_us, 3)}
            yield place | _slice(event, names)
            if event.activity == "call":
                calls[event.call] = place
            elif event.activity == "handler":
                handlers.append((event.call, place))
    for number, (call, place) in enumerate(handlers, 1):
        if call in calls:
            link = {"name": "call", "cat": "call", "id": number}
            yield calls[call] | link | {"ph": "s"}
            yield place | link | {"ph": "f", "bp": "e"}


def _name(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{kind}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _slice(event: Event, names: dict[int, str]) -> dict[str, Any]:
    name = event.name or "ended"
    if event.activity == "call":
        name = f"call {names.get(event.other, 'an actor') if event.other else 'root'}.{name}"
    details = {_NUMBERS[event.activity]: event.other} if event.activity in _NUMBERS else {}
    details |= {"failed": True} if event.failed else {}
    return {
        "ph": "X",
        "cat": event.activity,
        "name": name,
        "dur": round(event.took_us, 3),
        "args": details,
    }


def _laid_out(
    events: Iterable[Event], names: dict[int, str]
) -> Iterator[tuple[Event, tuple[str, int]]]:
    """Slices on one track must nest. Those that overlap in another way get further tracks."""
    lanes: dict[str, list[list[Event]]] = defaultdict(list)
    for event in sorted(events, key=lambda each: (each.began_us, -each.took_us)):
        is_actors = event.activity not in ("collective", "transfer")
        title = names.get(event.actor, "an actor") if is_actors else f"{event.activity}s"
        stacks = lanes[title]
        number = next((n for n, stack in enumerate(stacks) if _fits(event, stack)), len(stacks))
        if number == len(stacks):
            stacks.append([])
        stacks[number].append(event)
        yield event, (title, number)


def _fits(event: Event, stack: list[Event]) -> bool:
    while stack and stack[-1].began_us + stack[-1].took_us <= event.began_us:
        stack.pop()
    if not stack:
        return True
    holds_others = stack[-1].activity in ("handler", "step", "span") and event.activity != "handler"
    return holds_others and event.began_us + event.took_us <= stack[-1].began_us + stack[-1].took_us
