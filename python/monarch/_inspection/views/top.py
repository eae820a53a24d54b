"""`monarch top` shows a live table of a job's procs and actors."""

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

from monarch._inspection.client.diagnosis import Diagnosis, SeriesDiagnoser
from monarch._inspection.client.formatting import duration, printable, size
from monarch._inspection.client.job_client import JobClient
from monarch._inspection.client.rates import Rates
from monarch._inspection.client.snapshot import JobSnapshot, ProcStatus, take
from monarch._inspection.views import status

_COLUMNS = "Procs", "State", "CPU", "Memory", "Actor", "Calls/s", "Latency", "Now"
_NUMERIC = "CPU", "Memory", "Calls/s", "Latency"


def run(job: JobClient, interval_s: float) -> None:
    """Redraws the screen until the user presses q, or the input ends."""
    diagnoser = SeriesDiagnoser()
    earlier = None
    with _unbuffered_keys(), Live(screen=True, auto_refresh=False) as live:
        while True:
            snapshot = take(job)
            screen = _screen(snapshot, diagnoser.diagnose(snapshot), Rates(snapshot, earlier))
            live.update(screen, refresh=True)
            earlier = snapshot
            has_input = select.select([sys.stdin], [], [], interval_s)[0]
            if has_input and os.read(0, 1) in (b"q", b""):
                return


@contextlib.contextmanager
def _unbuffered_keys() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _screen(snapshot: JobSnapshot, diagnoses: list[Diagnosis], rates: Rates) -> Group:
    table = Table(box=box.SIMPLE_HEAD, expand=True, show_edge=False)
    for name in _COLUMNS:
        is_numeric = name in _NUMERIC
        table.add_column(name, justify="right" if is_numeric else "left", no_wrap=is_numeric)
    culprits = {proc for diagnosis in diagnoses for proc in diagnosis.culprits}
    groups = status.similar_procs(snapshot)
    for are_culprits, style in (True, "red"), (False, None):
        for group in groups:
            if procs := [proc for proc in group if (proc in culprits) == are_culprits]:
                for row in _rows(procs, rates):
                    table.add_row(*(Text(printable(cell)) for cell in row), style=style)
    return Group(
        Text.assemble((printable(status.headline(snapshot)), "bold"), ("   q quits", "dim")),
        *(Text(printable(f"! {diagnosis.text}"), "bold red") for diagnosis in diagnoses),
        "",
        table,
        "",
        *(Text(printable(line), "yellow") for line in status.recent_failures(snapshot)),
    )


def _rows(procs: list[ProcStatus], rates: Rates) -> Iterator[list[str]]:
    """Gives a row for each actor of these similar procs. The first also describes the procs."""
    memory = size(max(proc.memory_bytes for proc in procs))
    cells = [status.title(procs), status.state_text(procs[0]), f"{rates.cores(procs):.0%}", memory]
    if not procs[0].actors:
        yield cells
    for index, actor in enumerate(procs[0].actors):
        actors = [proc.actors[index] for proc in procs]
        rate = rates.calls(zip(procs, actors, strict=True))
        latency = "" if rate.latency_s is None else duration(rate.latency_s)
        yield [*cells, actor["name"], f"{rate.calls_per_s:,.1f}", latency, status.activity(actors)]
        cells = [""] * len(cells)
