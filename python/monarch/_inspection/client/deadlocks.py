"""Finds handlers that wait for each other in a circle."""

from collections.abc import Iterator
from typing import NamedTuple

from monarch._inspection.client.formatting import duration
from monarch._inspection.client.probe import members
from monarch._inspection.client.snapshot import JobSnapshot, Proc

_CYCLES_MAX = 4


class _Handler(NamedTuple):
    proc: Proc
    actor: int
    call: int
    name: str
    age: float


class _Edge(NamedTuple):
    to: _Handler
    queued: str  # the method that waits behind it, or nothing if `to` is the call's own handler
    age: float


def cycles(picture: JobSnapshot, age_min_s: float) -> Iterator[tuple[str, list[Proc]]]:
    edges = _edges(picture, age_min_s)
    done: set[_Handler] = set()
    found = 0
    for start in edges:
        path: dict[_Handler, _Edge] = {}
        stack = [] if start in done else [(start, iter(edges[start]))]
        while stack and found < _CYCLES_MAX:
            handler, rest = stack[-1]
            edge = next(rest, None)
            if edge is None:
                done.add(stack.pop()[0])
                path.pop(handler, None)
                continue
            path[handler] = edge
            if edge.to in path:
                circle = list(path.items())[list(path).index(edge.to) :]
                yield _describe(circle), list(dict.fromkeys(each.proc for each, _ in circle))
                done.update(path)
                found += 1
                break
            if edge.to not in done:
                stack.append((edge.to, iter(edges.get(edge.to, ()))))


def _edges(picture: JobSnapshot, age_min_s: float) -> dict[_Handler, list[_Edge]]:
    running: dict[tuple[int, int, int], list[_Handler]] = {}
    blocking = {}
    for proc in picture.procs:
        for actor, each in proc.handlers():
            place = proc.mesh_id, proc.rank, actor["id"]
            name = f"{actor['name']}[{proc.rank}].{each['method']}"
            handler = _Handler(proc, actor["id"], each["call"], name, each["age"])
            running.setdefault(place, []).append(handler)
            if each["blocks"] and actor["queued"]:
                blocking[place] = handler
    edges: dict[_Handler, list[_Edge]] = {}
    for proc in picture.procs:
        asleep = {actor["id"] for actor in proc.actors if actor["asleep"]}
        for wait in (w for w in proc.waits if w["age"] >= age_min_s and w["sender"] not in asleep):
            own = running.get((proc.mesh_id, proc.rank, wait["sender"]), [])
            waiters = [handler for handler in own if handler.age >= wait["age"] - 1e-3]
            for rank in members(wait["ranks"]) if waiters else ():
                place = wait["mesh"], rank, wait["actor"]
                serving = [each for each in running.get(place, ()) if each.call == wait["call"]]
                if to := (serving[0] if serving else blocking.get(place)):
                    edge = _Edge(to, "" if serving else wait["method"], wait["age"])
                    # Of concurrent handlers, the last to begin before it is taken for its maker.
                    edges.setdefault(min(waiters, key=lambda each: each.age), []).append(edge)
    return edges


def _describe(circle: list[tuple[_Handler, _Edge]]) -> str:
    steps = []
    for handler, (to, queued, _) in circle:
        callee = f"{to.name.rpartition('.')[0]}.{queued}, which is queued behind " * bool(queued)
        steps.append(f"{handler.name} waits for {callee}{to.name}")
    age = duration(min(edge.age for _, edge in circle))
    return f"deadlock for {age}: {'; '.join(steps)}"
