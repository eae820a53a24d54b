"""This module finds deadlocks, as cycles in the graph of which handler waits for which."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from monarch._inspection.client.formatting import duration
from monarch._inspection.client.ranges import from_ranges
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus

_CYCLES_MAX = 4


class _RunningCall(NamedTuple):
    """A node of the graph is an endpoint that is running."""

    proc: ProcStatus
    actor: int
    call: int
    name: str
    age: float


class _Edge(NamedTuple):
    """An edge is a call that cannot be answered until a handler has ended."""

    to: _RunningCall
    queued_method: str  # if the call is queued behind `to`. It is empty if `to` is handling it
    age: float


def cycles(snapshot: JobSnapshot, age_min_s: float) -> Iterator[tuple[str, list[ProcStatus]]]:
    """Gives a description of each cycle of calls that are so old, and its procs."""
    edges = _wait_graph(snapshot, age_min_s)
    done: set[_RunningCall] = set()
    found = 0
    for start in edges:
        if start in done:
            continue
        # This is a depth-first search, with the edge by which it has left each handler on its path.
        path: dict[_RunningCall, _Edge] = {}
        stack = [(start, iter(edges[start]))]
        while stack and found < _CYCLES_MAX:
            handler, remaining = stack[-1]
            edge = next(remaining, None)
            if edge is None:
                stack.pop()
                done.add(handler)
                path.pop(handler, None)
                continue
            path[handler] = edge
            if edge.to in path:
                cycle = list(path.items())[list(path).index(edge.to) :]
                yield _describe(cycle), list(dict.fromkeys(each.proc for each, _ in cycle))
                done.update(path)
                found += 1
                break
            if edge.to not in done:
                stack.append((edge.to, iter(edges.get(edge.to, ()))))


def _wait_graph(snapshot: JobSnapshot, age_min_s: float) -> dict[_RunningCall, list[_Edge]]:
    # The keys of these two are an actor's mesh, rank and id.
    running: dict[tuple[int, int, int], list[_RunningCall]] = defaultdict(list)
    blocking_queue = {}
    for proc in snapshot.procs:
        for actor, entry in proc.handlers():
            key = proc.mesh_id, proc.rank, actor["id"]
            name = f"{actor['name']}[{proc.rank}].{entry['method']}"
            handler = _RunningCall(proc, actor["id"], entry["call"], name, entry["age"])
            running[key].append(handler)
            if entry["blocks"] and actor["queued"]:
                blocking_queue[key] = handler
    edges: dict[_RunningCall, list[_Edge]] = {}
    for proc in snapshot.procs:
        asleep = {actor["id"] for actor in proc.actors if actor["asleep"]}
        for wait in proc.waits:
            if wait["age"] < age_min_s or wait["sender"] in asleep:
                continue
            senders = running.get((proc.mesh_id, proc.rank, wait["sender"]), [])
            older = [handler for handler in senders if handler.age >= wait["age"] - 1e-3]
            if not older:
                continue
            # Of concurrent handlers, the last to begin before the call is taken for its maker.
            waiter = min(older, key=lambda handler: handler.age)
            for rank in from_ranges(wait["ranks"]):
                key = wait["mesh"], rank, wait["actor"]
                serving = [each for each in running.get(key, ()) if each.call == wait["call"]]
                if serving:
                    edges.setdefault(waiter, []).append(_Edge(serving[0], "", wait["age"]))
                elif key in blocking_queue:
                    edge = _Edge(blocking_queue[key], wait["method"], wait["age"])
                    edges.setdefault(waiter, []).append(edge)
    return edges


def _describe(cycle: list[tuple[_RunningCall, _Edge]]) -> str:
    steps = []
    for handler, edge in cycle:
        awaited = edge.to.name
        if edge.queued_method:
            actor = awaited.rpartition(".")[0]
            awaited = f"{actor}.{edge.queued_method}, which is queued behind {awaited}"
        steps.append(f"{handler.name} waits for {awaited}")
    age = duration(min(edge.age for _, edge in cycle))
    return f"deadlock for {age}: {'; '.join(steps)}"
