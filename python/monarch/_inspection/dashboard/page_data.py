"""This module computes from a snapshot the JSON that the dashboard's page draws."""

import enum
import math
from collections import defaultdict
from collections.abc import Iterable

from monarch._inspection.client.diagnosis import Diagnosis
from monarch._inspection.client.formatting import duration, printable, size
from monarch._inspection.client.history import OutputLine
from monarch._inspection.client.job_client import JsonObject
from monarch._inspection.client.kinds import DiagnosisKind, ProcState
from monarch._inspection.client.rates import Rates
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus
from monarch._inspection.views import status


class _Health(enum.Enum):
    """A proc's health gives its cell a colour. The values are classes in page.css."""

    WORKING = "working"
    IDLE = "idle"
    STARTING = "starting"
    SLOW = "slow"
    PAUSED = "paused"
    STUCK = "stuck"
    STOPPED = "stopped"
    DEAD = "dead"


_HEALTH_OF_STATE = {
    ProcState.STARTING: _Health.STARTING,
    ProcState.PAUSED: _Health.PAUSED,
    ProcState.STOPPED: _Health.STOPPED,
    ProcState.DEAD: _Health.DEAD,
}


def page_data(
    snapshot: JobSnapshot, diagnoses: list[Diagnosis], rates: Rates, lines: Iterable[OutputLine]
) -> JsonObject:
    blamed_for: dict[ProcStatus, DiagnosisKind] = {}
    for diagnosis in diagnoses:
        for proc in diagnosis.culprits:
            blamed_for.setdefault(proc, diagnosis.kind)
    cells_by_mesh, ranks_by_actor = defaultdict(list), defaultdict(list)
    for proc in snapshot.procs:
        health = _health(proc, blamed_for.get(proc), rates)
        cells_by_mesh[proc.mesh_id].append(_cell(snapshot, proc, health))
        for actor in proc.actors:
            ranks_by_actor[actor["id"]].append((proc, actor))
    return {
        "title": snapshot.command,
        "headline": status.headline(snapshot).removeprefix(snapshot.command).strip(),
        "problems": [diagnosis.text for diagnosis in diagnoses],
        "meshes": [_mesh(snapshot.meshes[key], cells) for key, cells in cells_by_mesh.items()],
        "actors": [_actor_row(ranks, rates) for ranks in ranks_by_actor.values()],
        "failures": _failures(snapshot),
        "training": [run for proc in snapshot.procs for run in proc.program.get("training", ())],
        "logs": [
            [f"{line.mesh} {line.rank}", line.is_error, printable(line.text)] for line in lines
        ],
    }


def _failures(snapshot: JobSnapshot) -> list[JsonObject]:
    entries = [
        {
            "when": f"{duration(max(snapshot.time - failure['time'], 0))} ago",
            "text": f"{failure['name']}[{failure['rank']}] {failure['summary']}",
            "report": failure["report"],
        }
        for failure in reversed(snapshot.failures)
    ]
    for host in snapshot.hosts.values():
        if host.report:
            entries.append({"when": "", "text": host.report, "report": host.report})
    return entries


def _mesh(mesh: JsonObject, cells: list[JsonObject]) -> JsonObject:
    sizes = mesh["sizes"]
    by_rank = {cell["rank"]: cell for cell in cells}
    missing = {"health": _Health.DEAD.value, "text": "Its host is lost, or does not answer"}
    return {
        "name": mesh["name"],
        "sizes": ", ".join(f"{name}: {n}" for name, n in zip(mesh["labels"], sizes, strict=True)),
        "width": sizes[-1] if sizes else 1,
        "cells": [
            by_rank.get(rank) or missing | {"rank": rank} for rank in range(math.prod(sizes))
        ],
    }


def _health(proc: ProcStatus, blamed_for: DiagnosisKind | None, rates: Rates) -> _Health:
    if proc.state is not ProcState.RUNNING:
        return _HEALTH_OF_STATE.get(proc.state, _Health.STUCK)
    if blamed_for:
        return _Health.SLOW if blamed_for is DiagnosisKind.SLOW else _Health.STUCK
    if any(proc.handlers()) or rates.calls((proc, actor) for actor in proc.actors).calls_per_s:
        return _Health.WORKING
    return _Health.IDLE


def _cell(snapshot: JobSnapshot, proc: ProcStatus, health: _Health) -> JsonObject:
    name = f"{status.title([proc])} ({snapshot.location_of(proc)})"
    lines = [f"{name}: {status.state_text(proc)}, {size(proc.memory_bytes)}"]
    lines += (f"{actor['name']}: {status.activity([actor])}" for actor in proc.actors)
    return {"rank": proc.rank, "health": health.value, "text": "\n".join(lines)}


def _actor_row(ranks: list[tuple[ProcStatus, JsonObject]], rates: Rates) -> list[object]:
    rate = rates.calls(ranks)
    actors = [actor for _, actor in ranks]
    return [
        actors[0]["name"],
        status.title([proc for proc, _ in ranks]),
        f"{rate.calls_per_s:,.1f}",
        "" if rate.latency_s is None else duration(rate.latency_s),
        sum(actor["queued"] for actor in actors),
        rate.errors,
        status.activity(actors),
    ]
