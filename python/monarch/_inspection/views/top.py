"""The live view of `monarch top`."""

import contextlib
import os
import select
import sys
import termios
import tty
from collections.abc import Iterator

from rich import box
from rich.console import Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from monarch._inspection.client import snapshot
from monarch._inspection.client.diagnosis import Problem, Watch
from monarch._inspection.client.formatting import duration, printable, size
from monarch._inspection.client.probe import Job
from monarch._inspection.client.rates import Rates
from monarch._inspection.client.snapshot import JobSnapshot
from monarch._inspection.views import status

_COLUMNS = "Procs", "State", "CPU", "Memory", "Actor", "Calls/s", "Latency", "Now"
_NUMERIC = "CPU", "Memory", "Calls/s", "Latency"


def run(job: Job, interval_s: float) -> None:
    watch, earlier = Watch(), None
    with _single_keys(), Live(screen=True, auto_refresh=False) as live:
        while True:
            picture = snapshot.take(job)
            live.update(
                _screen(picture, watch.diagnose(picture), Rates(picture, earlier)), refresh=True
            )
            earlier = picture
            if select.select([sys.stdin], [], [], interval_s)[0] and os.read(0, 1) in (b"q", b""):
                return


@contextlib.contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _screen(picture: JobSnapshot, problems: list[Problem], rates: Rates) -> Group:
    table = Table(box=box.SIMPLE_HEAD, expand=True, show_edge=False)
    for name in _COLUMNS:
        table.add_column(
            name, justify="right" if name in _NUMERIC else "left", no_wrap=name in _NUMERIC
        )
    culprits = {proc for each in problems for proc in each.culprits}
    folds = [
        part
        for procs in status.folded(picture)
        for part in ([p for p in procs if p in culprits], [p for p in procs if p not in culprits])
        if part
    ]
    for procs in sorted(folds, key=lambda procs: procs[0] not in culprits):
        memory = size(max(proc.memory_bytes for proc in procs))
        own = [status.title(procs), status.state_of(procs), f"{rates.cores(procs):.0%}", memory]
        rows = []
        for place, actor in enumerate(procs[0].actors):
            actors = [proc.actors[place] for proc in procs]
            traffic = rates.traffic(zip(procs, actors, strict=True))
            latency = "" if traffic.latency_s is None else duration(traffic.latency_s)
            rows.append(
                [actor["name"], f"{traffic.calls_per_s:,.1f}", latency, status.activity(actors)]
            )
        for number, row in enumerate(rows or [[]]):
            cells = [*([""] * len(own) if number else own), *row]
            table.add_row(
                *(Text(printable(c)) for c in cells), style="red" if procs[0] in culprits else None
            )
    return Group(
        Text.assemble((printable(status.headline(picture)), "bold"), ("   q quits", "dim")),
        *(Text(printable(f"! {each.text}"), "bold red") for each in problems),
        "",
        table,
        "",
        *(Text(printable(line), "yellow") for line in status.recent_failures(picture)),
    )
