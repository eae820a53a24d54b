"""The commands that look inside a running job."""

import contextlib
import functools
import itertools
import json
import os
import pathlib
import re
import sys
import time
from collections.abc import Callable, Container
from typing import Any

import click

from monarch._inspection.client import diagnosis, history, snapshot
from monarch._inspection.client.formatting import counted, printable
from monarch._inspection.client.probe import Job, JobEnded, Survey, running_jobs
from monarch._inspection.views import stacks as _stacks
from monarch._inspection.views import status as _status
from monarch._inspection.views import trace as _trace
from monarch._native import Finding, Inspect, Topic
from monarch.cli._errors import reported

_POLL_S = 0.05  # a proc's history holds 16,384 events
_FOLLOW_S = 0.25
_TRACE_BYTES_MAX = 256 << 20  # about two million events
_NO_JOB = (
    "no job of yours has its controller on this machine. Run this where the script runs; "
    "for a batch job, that is its first node"
)

_job_option = click.option(
    "--job", "pid", type=int, metavar="PID", help="The controller, if several are running."
)


def _say(text: str) -> None:
    print(printable(text), flush=True)


def _table(jobs: list[Job]) -> str:
    return "\n".join(f"  --job {job.pid:<8} {job.command}  (in {job.directory})" for job in jobs)


def _among(jobs: list[Job], pid: int | None) -> Job:
    wanted = [job for job in jobs if pid in (None, job.pid)]
    if len(wanted) == 1 or (wanted and pid):
        return wanted[-1]
    cause = f"no job has the controller {pid}" if pid else "several jobs are running"
    raise click.ClickException(
        printable(f"{cause}. Name one:\n{_table(jobs)}") if jobs else _NO_JOB
    )


def _of_one_job(function: Callable[..., None]) -> Callable[..., None]:
    @_job_option
    @functools.wraps(function)
    def command(pid: int | None, **options: Any) -> None:
        with reported():
            function(_among(running_jobs(), pid), **options)

    return command


def _ranks(context: object, option: object, text: str | None) -> Container[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text := text.replace(" ", "")):
        raise click.BadParameter(f"{text!r} is not like 3 or 0-7,12")
    runs = [
        range(int(ends[0]), int(ends[-1]) + 1) for ends in (p.split("-") for p in text.split(","))
    ]

    if not all(runs):
        raise click.BadParameter(f"{text!r} runs backwards")

    class Ranks:
        def __contains__(self, rank: object) -> bool:
            return any(rank in run for run in runs)

    return Ranks()


def _filters(function: Callable[..., None]) -> Callable[..., None]:
    function = click.option("--rank", "ranks", callback=_ranks, help="Only these, such as 0-3,7.")(
        function
    )
    return click.option("--mesh", help="Only this proc mesh, or the procs of this actor.")(function)


def _selection(
    job: Job, mesh: str | None, ranks: Container[int] | None
) -> Callable[[str, int], bool]:
    names = {mesh}
    if mesh is not None:
        known = [each["name"] for each in job.survey(Inspect(Topic.HOST)).meshes.values()]
        if mesh not in known:
            procs = snapshot.take(job).procs
            names = {proc.mesh for proc in procs if any(a["name"] == mesh for a in proc.actors)}
        if not names:
            raise click.ClickException(
                printable(f"no proc mesh or actor is named {mesh!r}. The meshes are {known}")
            )
    return lambda name, rank: (mesh is None or name in names) and (ranks is None or rank in ranks)


@click.command()
@_job_option
@click.option("--json", "as_json", is_flag=True, help="Give every rank, for a program to read.")
def status(pid: int | None, as_json: bool) -> None:
    """Show what a running job is doing, and what it is stuck on."""
    with reported():
        jobs = running_jobs()
        if pid is None and len(jobs) > 1:
            listing = [{"pid": j.pid, "command": j.command, "directory": j.directory} for j in jobs]
            as_text = f"{len(jobs)} jobs are running. Name one:\n{_table(jobs)}"
            return _say(
                json.dumps({"format": _status.FORMAT, "jobs": listing}) if as_json else as_text
            )
        found = diagnosis.examine(_among(jobs, pid))
        return _say(json.dumps(_status.as_json(*found)) if as_json else _status.as_text(*found))


@click.command()
@_of_one_job
@_filters
@click.option(
    "--all", "everything", is_flag=True, help="Also the runtime's frames and idle threads."
)
def stacks(job: Job, mesh: str | None, ranks: Container[int] | None, everything: bool) -> None:
    """Show every rank's Python stacks, with equal ones together."""
    picks = _selection(job, mesh, ranks)
    survey = _stacks.gather(job)

    def wanted(finding: Finding) -> bool:
        return picks(survey.name_of(finding), finding.rank)

    _say(_stacks.as_text(job, survey, wanted, everything))


@click.command()
@_of_one_job
@_filters
@click.option("-n", "--lines", "count", type=click.IntRange(0), help="Only the last so many.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
def logs(
    job: Job, mesh: str | None, ranks: Container[int] | None, count: int | None, follow: bool
) -> None:
    """Show what the procs have printed lately."""
    picks, reader = _selection(job, mesh, ranks), history.Reader(job)
    with contextlib.suppress(JobEnded):
        if follow:
            job.follow()
        for is_first in itertools.chain([True], itertools.repeat(False)):
            survey, lines = reader.lines()
            lines = [line for line in lines if picks(line.mesh, line.rank)]
            if not is_first and history.missed(survey):
                print("monarch: some lines came too fast, and are left out", file=sys.stderr)
            for line in (
                lines[max(len(lines) - count, 0) :] if is_first and count is not None else lines
            ):
                _say(f"[{line.mesh} {line.rank}] {line.text}")
            if not follow:
                return
            time.sleep(_FOLLOW_S)


@click.command()
@_of_one_job
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=1.0,
    show_default=True,
    help="In seconds.",
)
def top(job: Job, interval: float) -> None:
    """Watch a job's procs and actors in the terminal."""
    from monarch._inspection.views import top as _top

    if not (os.isatty(0) and os.isatty(1)):
        raise click.ClickException("this needs a terminal: elsewhere, use `monarch status`")
    try:
        _top.run(job, interval)
    except JobEnded:
        print("The job has ended.")


@click.command()
@_of_one_job
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False),
    default="monarch-trace.json",
    show_default=True,
)
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=0,
    help="Also record for so long, or until Ctrl-C or the job's end.",
)
def trace(job: Job, output: str, seconds: float) -> None:
    """Write a job's recent events as one timeline, for ui.perfetto.dev."""
    if not os.access(folder := os.path.dirname(os.path.abspath(output)), os.W_OK):
        raise click.ClickException(f"{folder} is no folder that you can write to")
    picture = snapshot.take(job)
    reader, deadline = history.Reader(job, picture.time), time.monotonic() + seconds
    if seconds:
        job.follow()
    surveys: list[Survey] = [reader.events()]
    ongoing, size = [], 0
    with contextlib.suppress(JobEnded, KeyboardInterrupt):
        while time.monotonic() < deadline and size < _TRACE_BYTES_MAX:
            time.sleep(_POLL_S)
            survey = reader.events()
            survey.findings = [each for each in survey.findings if each.data]
            surveys += [survey] * bool(survey.findings)
            size += sum(len(each.data) for each in survey.findings)
        picture = snapshot.take(job) if seconds else picture
        ongoing = list(_trace.unfinished(picture, reader.origin))
    events = [event for survey in surveys for event in reader.decoded(survey)]
    ended = {(each.mesh, each.rank, each.activity, each.call) for each in events if each.call}
    events += (
        each for each in ongoing if (each.mesh, each.rank, each.activity, each.call) not in ended
    )
    _trace.write(output, events, picture, reader.origin)
    print(f"Wrote {counted(len(events), 'event')} to {output}. Open it at https://ui.perfetto.dev")
    if size >= _TRACE_BYTES_MAX:
        print("The recording was full, and ended early.")
    if missed := sum(map(history.missed, surveys[1:])):
        print(f"{counted(missed, 'event')} came too fast, and are left out.")


@click.command()
@_job_option
@click.option(
    "--host", help="Of a controller that has workers.  [default: $MONARCH_DEBUG_SERVER_HOST]"
)
@click.option(
    "--port", type=click.IntRange(1, 65535), help="[default: $MONARCH_DEBUG_SERVER_PORT, or 27000]"
)
@click.option(
    "--key-file", type=click.Path(), help="[default: this folder's job's key, or else yours]"
)
def debug(pid: int | None, host: str | None, port: int | None, key_file: str | None) -> None:
    """Debug the ranks that have called breakpoint()."""
    from monarch._inspection.controller import debug_server
    from monarch._inspection.views import console

    with reported():
        host = host or (None if pid else os.environ.get(debug_server.HOST_VARIABLE))
        is_here = host in (None, "localhost", "127.0.0.1", "::1") and not key_file
        jobs = running_jobs() if is_here else []
        if pid is None and len(jobs) > 1:
            jobs = [
                j for j in jobs if any(p.state == "paused" for p in snapshot.take(j).procs)
            ] or jobs
        if jobs or pid:
            link: Any = functools.partial(debug_server.relay, _among(jobs, pid))
        else:
            where = port or os.environ.get(debug_server.PORT_VARIABLE) or debug_server.DEFAULT_PORT
            address = debug_server.address(host or debug_server.DEFAULT_HOST, where)
            link = console.dial(address, _key_of_job(key_file))
        console.Console(link).run()


def _key_of_job(key_file: str | None) -> Any:
    from monarch._runtime.network import key
    from monarch.job import _contexts, job_load

    with contextlib.suppress(FileNotFoundError, AttributeError):
        if not key_file:
            return job_load(_contexts.state_file(_contexts.active()))._key()  # type: ignore[attr-defined]
    if not (key_file or os.path.exists(key.default_path())):
        raise click.ClickException(_NO_JOB)
    return key.load(pathlib.Path(key_file) if key_file else None)


@click.command()
@_of_one_job
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8265,
    show_default=True,
    help="Another is taken if it is in use.",
)
@click.option(
    "--retention",
    type=click.FloatRange(0),
    default=3600,
    show_default=True,
    help="Seconds of history for queries.",
)
def dashboard(job: Job, port: int, retention: float) -> None:
    """Serve a web page about a job, on this machine alone, until the job ends."""
    from monarch._inspection.dashboard.server import serve

    serve(job, port, retention)
