"""These commands look inside a running job: status, stacks, logs, top, trace, debug, dashboard."""

import contextlib
import functools
import json
import os
import pathlib
import re
import time
from collections.abc import Callable, Container
from typing import Any

import click

from monarch._base.say import say
from monarch._inspection.client import diagnosis, history
from monarch._inspection.client.formatting import counted, printable
from monarch._inspection.client.job_client import JobClient, JobEnded, running_jobs
from monarch._inspection.client.kinds import ProcState
from monarch._inspection.client.snapshot import take
from monarch._inspection.views import stacks as stacks_view
from monarch._inspection.views import status as status_view
from monarch._inspection.views import trace as trace_view
from monarch._native import Inspect, InspectionResult, Topic
from monarch.cli._errors import reported

_POLL_S = 0.05  # so often, since a proc's history holds only 16,384 events
_FOLLOW_S = 0.25
_TRACE_BYTES_MAX = 256 << 20  # about two million events
_NO_JOB = (
    "no job of yours has its controller on this machine. Run this where the script runs; "
    "for a batch job, that is its first node"
)

_job_option = click.option(
    "--job", "pid", type=int, metavar="PID", help="The controller, if several are running."
)


def _print(text: str) -> None:
    print(printable(text), flush=True)


def _table(jobs: list[JobClient]) -> str:
    return "\n".join(f"  --job {job.pid:<8} {job.command}  (in {job.directory})" for job in jobs)


def _choose_job(jobs: list[JobClient], pid: int | None) -> JobClient:
    wanted = [job for job in jobs if pid in (None, job.pid)]
    if len(wanted) == 1 or (wanted and pid):
        return wanted[-1]
    if not jobs:
        raise click.ClickException(_NO_JOB)
    cause = f"no job has the controller {pid}" if pid else "several jobs are running"
    raise click.ClickException(printable(f"{cause}. Name one:\n{_table(jobs)}"))


def _with_job(function: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the option `--job`, and a client of that job as its first argument."""

    @_job_option
    @functools.wraps(function)
    def command(pid: int | None, **options: Any) -> None:
        with reported():
            function(_choose_job(running_jobs(), pid), **options)

    return command


class _RankRanges:
    """This is the value of `--rank`. Its ranges may be too large to list."""

    def __init__(self, ranges: list[range]) -> None:
        self._ranges = ranges

    def __contains__(self, rank: object) -> bool:
        return any(rank in each for each in self._ranges)


def _parse_ranks(context: object, option: object, text: str | None) -> Container[int] | None:
    if text is None:
        return None
    text = text.replace(" ", "")
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        raise click.BadParameter(f"{text!r} is not like 3 or 0-7,12")
    ranges = []
    for part in text.split(","):
        first, _, last = part.partition("-")
        ranges.append(range(int(first), int(last or first) + 1))
    if not all(ranges):
        raise click.BadParameter(f"{text!r} runs backwards")
    return _RankRanges(ranges)


_mesh_option = click.option("--mesh", help="Only this proc mesh, or the procs of this actor.")
_rank_option = click.option(
    "--rank", "ranks", callback=_parse_ranks, help="Only these, such as 0-3,7."
)


def _selection(
    job: JobClient, mesh: str | None, ranks: Container[int] | None
) -> Callable[[str, int], bool]:
    """Returns a test of a mesh's name and a rank, for `--mesh` and `--rank`."""
    names = {mesh}
    if mesh is not None:
        known = [each["name"] for each in job.survey(Inspect(Topic.HOST)).meshes.values()]
        if mesh not in known:
            procs = take(job).procs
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
            _list_jobs(jobs, as_json)
            return
        snapshot, diagnoses = diagnosis.examine(_choose_job(jobs, pid))
        if as_json:
            _print(json.dumps(status_view.as_json(snapshot, diagnoses)))
        else:
            _print(status_view.as_text(snapshot, diagnoses))


def _list_jobs(jobs: list[JobClient], as_json: bool) -> None:
    if as_json:
        listing = [{"pid": j.pid, "command": j.command, "directory": j.directory} for j in jobs]
        _print(json.dumps({"format": status_view.FORMAT, "jobs": listing}))
    else:
        _print(f"{len(jobs)} jobs are running. Name one:\n{_table(jobs)}")


@click.command()
@_with_job
@_mesh_option
@_rank_option
@click.option(
    "--all", "everything", is_flag=True, help="Also the runtime's frames and idle threads."
)
def stacks(
    job: JobClient, mesh: str | None, ranks: Container[int] | None, everything: bool
) -> None:
    """Show every rank's Python stacks, with equal ones together."""
    selects = _selection(job, mesh, ranks)
    survey = stacks_view.gather(job)

    def wanted(result: InspectionResult) -> bool:
        return selects(survey.mesh_name(result), result.rank)

    _print(stacks_view.as_text(job, survey, wanted, everything))


@click.command()
@_with_job
@_mesh_option
@_rank_option
@click.option("-n", "--lines", "count", type=click.IntRange(0), help="Only the last so many.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
def logs(
    job: JobClient, mesh: str | None, ranks: Container[int] | None, count: int | None, follow: bool
) -> None:
    """Show what the procs have printed lately."""
    selects = _selection(job, mesh, ranks)
    reader = history.HistoryReader(job)
    with contextlib.suppress(JobEnded):
        if follow:
            job.follow()
        _, lines = reader.lines()
        lines = [line for line in lines if selects(line.mesh, line.rank)]
        if count is not None:
            lines = lines[max(len(lines) - count, 0) :]
        _print_lines(lines)
        while follow:
            time.sleep(_FOLLOW_S)
            survey, lines = reader.lines()
            if history.missed(survey):
                say("some lines came too fast, and are left out")
            _print_lines([line for line in lines if selects(line.mesh, line.rank)])


def _print_lines(lines: list[history.OutputLine]) -> None:
    for line in lines:
        _print(f"[{line.mesh} {line.rank}] {line.text}")


@click.command()
@_with_job
@click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=1.0,
    show_default=True,
    help="In seconds.",
)
def top(job: JobClient, interval: float) -> None:
    """Watch a job's procs and actors in the terminal."""
    from monarch._inspection.views import top as top_view

    if not (os.isatty(0) and os.isatty(1)):
        raise click.ClickException("this needs a terminal: elsewhere, use `monarch status`")
    try:
        top_view.run(job, interval)
    except JobEnded:
        print("The job has ended.")


@click.command()
@_with_job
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
def trace(job: JobClient, output: str, seconds: float) -> None:
    """Write a job's recent events as one timeline, for ui.perfetto.dev."""
    folder = os.path.dirname(os.path.abspath(output))
    if not os.access(folder, os.W_OK):
        raise click.ClickException(f"{folder} is no folder that you can write to")
    snapshot = take(job)
    reader = history.HistoryReader(job, snapshot.time)
    deadline = time.monotonic() + seconds
    if seconds:
        job.follow()
    surveys = [reader.events()]
    unfinished = []
    size = 0
    with contextlib.suppress(JobEnded, KeyboardInterrupt):
        while time.monotonic() < deadline and size < _TRACE_BYTES_MAX:
            time.sleep(_POLL_S)
            survey = reader.events()
            survey.results = [result for result in survey.results if result.data]
            if survey.results:
                surveys.append(survey)
            size += sum(len(result.data) for result in survey.results)
        if seconds:
            snapshot = take(job)
        unfinished = list(trace_view.unfinished(snapshot, reader.origin))
    events = [event for survey in surveys for event in reader.decoded(survey)]
    # A call that the snapshot shows as unfinished may have ended before the events were read.
    ended = {(event.mesh, event.rank, event.activity, event.call) for event in events if event.call}
    for event in unfinished:
        if (event.mesh, event.rank, event.activity, event.call) not in ended:
            events.append(event)
    trace_view.write(output, events, snapshot, reader.origin)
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
    from monarch._inspection.views import debug_console

    with reported():
        if not (host or pid):
            host = os.environ.get(debug_server.HOST_VARIABLE)
        is_here = host in (None, "localhost", "127.0.0.1", "::1") and not key_file
        jobs = running_jobs() if is_here else []
        if pid is None and len(jobs) > 1:
            jobs = [job for job in jobs if _has_paused_proc(job)] or jobs
        relay: debug_console.DebugRelay
        if jobs or pid:
            relay = functools.partial(debug_server.relay, _choose_job(jobs, pid))
        else:
            where = port or os.environ.get(debug_server.PORT_VARIABLE) or debug_server.DEFAULT_PORT
            address = debug_server.address(host or debug_server.DEFAULT_HOST, where)
            relay = debug_console.dial(address, _key_of_job(key_file))
        debug_console.DebugConsole(relay).run()


def _has_paused_proc(job: JobClient) -> bool:
    return any(proc.state is ProcState.PAUSED for proc in take(job).procs)


def _key_of_job(key_file: str | None) -> Any:
    from monarch._runtime.network import key
    from monarch.job import contexts

    if not key_file and (job_key := contexts.key_of_saved_job()):
        return job_key
    if not (key_file or os.path.exists(key.default_path())):
        raise click.ClickException(_NO_JOB)
    return key.load(pathlib.Path(key_file) if key_file else None)


@click.command()
@_with_job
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
def dashboard(job: JobClient, port: int, retention: float) -> None:
    """Serve a web page about a job, on this machine alone, until the job ends."""
    from monarch._inspection.dashboard.server import serve

    serve(job, port, retention)
