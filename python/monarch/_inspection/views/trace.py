"""This module writes a job's events as one timeline, in the JSON format that Perfetto reads."""

import contextlib
import json
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator

from monarch._inspection.client.history import Event
from monarch._inspection.client.job_client import JsonObject
from monarch._inspection.client.kinds import EventKind
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus

#: This is the version of what `otherData` holds beside the events.
FORMAT = 1
# For these kinds of event, `Event.other` is shown under this name.
_DETAIL_NAMES = {EventKind.COLLECTIVE: "bytes", EventKind.TRANSFER: "bytes", EventKind.STEP: "step"}
# These kinds have tracks of their own, and all others go on their actor's.
_TRACK_TITLES = {EventKind.COLLECTIVE: "collectives", EventKind.TRANSFER: "transfers"}
_ENCLOSING_KINDS = EventKind.HANDLER, EventKind.STEP, EventKind.SPAN

#: A track has a title, and an index among the proc's tracks of that title.
_Track = tuple[str, int]


def unfinished(snapshot: JobSnapshot, origin: float) -> Iterator[Event]:
    """Gives what is still going on, as events that end at the time of the snapshot."""
    for proc in snapshot.procs:
        now_us = (snapshot.hosts[proc.host].agent_answer["time"] - origin) * 1e6
        for actor, handler in proc.handlers():
            event = _ending_now(proc, EventKind.HANDLER, handler["method"], handler, now_us)
            yield event._replace(actor=actor["id"], actor_name=actor["name"])
        for wait in proc.waits:
            event = _ending_now(proc, EventKind.CALL, wait["method"], wait, now_us)
            yield event._replace(actor=wait["sender"], other=wait["actor"])
        for group in proc.groups:
            for operation in group["open"]:
                yield _ending_now(proc, EventKind.COLLECTIVE, operation["what"], operation, now_us)


def _ending_now(
    proc: ProcStatus, kind: EventKind, name: str, entry: JsonObject, now_us: float
) -> Event:
    took_us = entry["age"] * 1e6
    return Event(
        mesh=proc.mesh,
        rank=proc.rank,
        host=proc.host,
        activity=kind,
        began_us=now_us - took_us,
        took_us=took_us,
        call=int(entry.get("call", 0)),
        actor=0,
        actor_name="",
        name=f"{name} (unfinished)",
        other=0,
        failed=False,
    )


def write(
    path: str, events: list[Event], snapshot: JobSnapshot, origin: float, **other_data: object
) -> None:
    """Writes a trace file, which only its owner can read, and which appears whole or not at all."""
    other_data = {"format": FORMAT, "origin": origin, "command": snapshot.command, **other_data}
    folder = os.path.dirname(os.path.abspath(path))
    descriptor, temporary = tempfile.mkstemp(dir=folder, prefix=".trace")
    try:
        with open(descriptor, "w") as file:
            file.write(f'{{"otherData": {json.dumps(other_data)},\n"traceEvents": [\n')
            separator = ""
            for entry in _entries(events, snapshot):
                file.write(separator + json.dumps(entry))
                separator = ",\n"
            file.write("\n]}\n")
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _entries(events: list[Event], snapshot: JobSnapshot) -> Iterator[JsonObject]:
    """Gives a slice for each event, the names of their tracks, and an arrow for each call."""
    actor_names = {0: "main"}
    actor_names |= {event.actor: event.actor_name for event in events if event.actor_name}
    actor_names |= snapshot.actor_names()
    by_proc: dict[tuple[str, int, int], list[Event]] = defaultdict(list)
    for event in events:
        by_proc[event.mesh, event.rank, event.host].append(event)
    calls: dict[int, JsonObject] = {}  # where each begins, by its id
    handlers: list[tuple[int, JsonObject]] = []
    last_tid = len(by_proc)  # so that no thread has a process's number
    for pid, ((mesh, rank, host), proc_events) in enumerate(by_proc.items(), 1):
        proc_name = mesh if mesh == "controller" else f"{mesh}[{rank}]"
        yield _name_entry("process_name", pid, pid, f"{proc_name} on {snapshot.hosts[host].name}")
        tids: dict[_Track, int] = {}
        for event, track in _assign_tracks(proc_events, actor_names):
            if track not in tids:
                last_tid += 1
                tids[track] = last_tid
                title, index = track
                name = f"{title} ({index + 1})" if index else title
                yield _name_entry("thread_name", pid, last_tid, name)
            start = {"pid": pid, "tid": tids[track], "ts": round(event.began_us, 3)}
            yield start | _slice(event, actor_names)
            if event.activity is EventKind.CALL:
                calls[event.call] = start
            elif event.activity is EventKind.HANDLER:
                handlers.append((event.call, start))
    for number, (call, handler_start) in enumerate(handlers, 1):
        if call in calls:
            flow = {"name": "call", "cat": "call", "id": number}
            yield calls[call] | flow | {"ph": "s"}
            yield handler_start | flow | {"ph": "f", "bp": "e"}


def _name_entry(kind: str, pid: int, tid: int, name: str) -> JsonObject:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}}


def _slice(event: Event, actor_names: dict[int, str]) -> JsonObject:
    name = event.name or "ended"
    if event.activity is EventKind.CALL:
        callee = actor_names.get(event.other, "an actor") if event.other else "root"
        name = f"call {callee}.{name}"
    details = {}
    if event.activity in _DETAIL_NAMES:
        details[_DETAIL_NAMES[event.activity]] = event.other
    if event.failed:
        details["failed"] = True
    return {
        "ph": "X",
        "cat": event.activity,
        "name": name,
        "dur": round(event.took_us, 3),
        "args": details,
    }


def _assign_tracks(
    events: Iterable[Event], actor_names: dict[int, str]
) -> Iterator[tuple[Event, _Track]]:
    """Slices on one track must nest. Those that overlap in another way get further tracks."""
    # Each track has a stack of the events that are open on it.
    stacks_by_title: dict[str, list[list[Event]]] = defaultdict(list)
    for event in sorted(events, key=lambda each: (each.began_us, -each.took_us)):
        title = _TRACK_TITLES.get(event.activity) or actor_names.get(event.actor, "an actor")
        stacks = stacks_by_title[title]
        index = next((n for n, stack in enumerate(stacks) if _fits(event, stack)), len(stacks))
        if index == len(stacks):
            stacks.append([])
        stacks[index].append(event)
        yield event, (title, index)


def _fits(event: Event, stack: list[Event]) -> bool:
    """Pops the events that have ended before this one, and tells whether it nests in the rest."""
    while stack and stack[-1].began_us + stack[-1].took_us <= event.began_us:
        stack.pop()
    if not stack:
        return True
    outer = stack[-1]
    may_nest = outer.activity in _ENCLOSING_KINDS and event.activity is not EventKind.HANDLER
    return may_nest and event.began_us + event.took_us <= outer.began_us + outer.took_us
