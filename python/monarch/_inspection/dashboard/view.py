"""What the page shows, worked out from a picture."""

import math
from collections import defaultdict
from collections.abc import Iterable

from monarch._inspection.client.diagnosis import Problem
from monarch._inspection.client.formatting import duration, printable, size
from monarch._inspection.client.history import Line
from monarch._inspection.client.rates import Rates
from monarch._inspection.client.snapshot import Facts, JobSnapshot, Proc
from monarch._inspection.views import status

_HEALTH = {
    "running": "idle",
    "starting": "starting",
    "paused": "paused",
    "stopped": "stopped",
    "dead": "dead",
}


def view(
    picture: JobSnapshot, problems: list[Problem], rates: Rates, lines: Iterable[Line]
) -> Facts:
    blame = {proc: each.kind for each in reversed(problems) for proc in each.culprits}
    meshes, actors = defaultdict(list), defaultdict(list)
    for proc in picture.procs:
        meshes[proc.mesh_id].append(_cell(picture, proc, blame.get(proc), rates))
        for actor in proc.actors:
            actors[actor["id"]].append((proc, actor))
    return {
        "title": picture.command,
        "headline": status.headline(picture).removeprefix(picture.command).strip(),
        "problems": [each.text for each in problems],
        "meshes": [_mesh(picture.meshes[number], cells) for number, cells in meshes.items()],
        "actors": [_actor(ranks, rates) for ranks in actors.values()],
        "failures": [
            {
                "when": f"{duration(max(picture.time - each['time'], 0))} ago",
                "report": each["report"],
            }
            | {"text": f"{each['name']}[{each['rank']}] {each['summary']}"}
            for each in reversed(picture.failures)
        ]
        + [
            {"when": "", "text": h.report, "report": h.report}
            for h in picture.hosts.values()
            if h.report
        ],
        "training": [run for proc in picture.procs for run in proc.program.get("training", ())],
        "logs": [
            [f"{each.mesh} {each.rank}", each.is_error, printable(each.text)] for each in lines
        ],
    }


def _mesh(mesh: Facts, cells: list[Facts]) -> Facts:
    sizes = ", ".join(
        f"{label}: {n}" for label, n in zip(mesh["labels"], mesh["sizes"], strict=True)
    )
    by_rank = {cell["rank"]: cell for cell in cells}
    lost = {"health": "dead", "text": "Its host is lost, or does not answer"}
    every = [by_rank.get(rank) or lost | {"rank": rank} for rank in range(math.prod(mesh["sizes"]))]
    return {"name": mesh["name"], "sizes": sizes, "width": [1, *mesh["sizes"]][-1], "cells": every}


def _cell(picture: JobSnapshot, proc: Proc, blame: str | None, rates: Rates) -> Facts:
    health = _HEALTH.get(proc.state, "stuck")
    if health == "idle" and blame:
        health = "slow" if blame == "slow" else "stuck"
    elif health == "idle" and (
        any(proc.handlers()) or rates.traffic((proc, a) for a in proc.actors).calls_per_s
    ):
        health = "working"
    lines = [
        f"{status.title([proc])} ({picture.where(proc)}): {status.state_of([proc])}, "
        + size(proc.memory_bytes)
    ]
    lines += (f"{actor['name']}: {status.activity([actor])}" for actor in proc.actors)
    return {"rank": proc.rank, "health": health, "text": "\n".join(lines)}


def _actor(ranks: list[tuple[Proc, Facts]], rates: Rates) -> list[object]:
    traffic = rates.traffic(ranks)
    latency = "" if traffic.latency_s is None else duration(traffic.latency_s)
    actors = [actor for _, actor in ranks]
    counts = (
        f"{traffic.calls_per_s:,.1f}",
        latency,
        sum(a["queued"] for a in actors),
        traffic.errors,
    )
    return [
        actors[0]["name"],
        status.title([proc for proc, _ in ranks]),
        *counts,
        status.activity(actors),
    ]
