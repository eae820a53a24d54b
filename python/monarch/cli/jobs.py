"""This module is `monarch apply`, `exec` and `shell`, which start the current job if need be."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TextIO

import click

from monarch.cli._errors import reported

if TYPE_CHECKING:
    from monarch.actor import HostMesh
    from monarch.job import JobTrait

_SCRIPT_CHARACTERS_MAX = 16 << 20


def _numbers(
    context: click.Context, option: click.Parameter, text: str | None
) -> dict[str, int] | None:
    if text is None:
        return None
    pairs = [[word.strip() for word in pair.partition("=")] for pair in text.split(",")]
    if not all(label and number.isdecimal() for label, _, number in pairs):
        raise click.BadParameter(f"expected labels with numbers, as in a=0,b=2, not {text!r}")
    return {label: int(number) for label, _, number in pairs}


def _variables(context: click.Context, option: click.Parameter, given: list[str]) -> dict[str, str]:
    for text in given:
        if text.find("=") < 1:
            raise click.BadParameter(f"expected NAME=VALUE, not {text!r}")
    return dict(text.split("=", 1) for text in given)


_POINT = click.option("--point", callback=_numbers, metavar="LABEL=N,...", help="Only here.")
_ENV = click.option(
    "-e", "--env", multiple=True, callback=_variables, metavar="NAME=VALUE", help="Set a variable."
)
_WORKDIR = click.option("--workdir", metavar="FOLDER", help="Start in this folder of the host.")
_KILL = click.option("--kill", is_flag=True, help="Kill the job afterwards.")


@click.command()
@click.argument("spec", required=False, metavar="[MODULE.ATTRIBUTE]")
@reported()
def apply(spec: str | None) -> None:
    """Choose a job, and start it unless it runs.

    For `job = SlurmJob(...)` in cluster.py, give cluster.job.
    """
    from monarch.job import contexts, exec_command, set_current_job

    if spec is not None:
        contexts.import_job(spec)  # a mistake leaves the last choice alone
        set_current_job(spec)
    with _meshes(kill=False) as meshes:
        if status := exec_command(_chosen(meshes, None), ["true"], rank=0).get():
            raise click.ClickException(f"the job runs, but `true` ended with status {status} on it")
    click.echo("Job is ready")


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.option("--one", is_flag=True, help="On the first host of the first mesh.  [default]")
@click.option("--all", "everywhere", is_flag=True, help="On every host, with output in files.")
@click.option("--mesh", metavar="NAME", help="On every host of this mesh, with output in files.")
@_POINT
@click.option("--per-host", callback=_numbers, metavar="LABEL=N,...", help="So often on each host.")
@_ENV
@_WORKDIR
@_KILL
@click.option(
    "--script", type=click.File(encoding="utf-8-sig"), help="Send this file there, and run it."
)
@click.option("-m", "is_module", is_flag=True, help="COMMAND is a Python module.")
@click.argument("words", nargs=-1, metavar="COMMAND...")
@reported()
def execute(
    one: bool,
    everywhere: bool,
    mesh: str | None,
    point: dict[str, int] | None,
    per_host: dict[str, int] | None,
    env: dict[str, str],
    workdir: str | None,
    kill: bool,
    script: TextIO | None,
    is_module: bool,
    words: tuple[str, ...],
) -> None:
    """Run a command on the job's hosts, and exit with its highest status."""
    from monarch.job import HostCommand, OutputFiles, files_in, points_of, start_command

    if [one, everywhere, bool(mesh or point)].count(True) > 1:
        raise click.UsageError("--one and --all go with neither each other, --mesh nor --point")
    if not (words or script) or (script and is_module):
        raise click.UsageError("give a command, -m MODULE or --script FILE")
    if is_module:
        words = "-m", *words
    command = HostCommand([*words], env, workdir, _read(script) if script else None)
    to_files = everywhere or (mesh and not point)
    folder = f".monarch/logs/exec-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    with _meshes(kill) as meshes:
        running = {}
        names = list(meshes) if everywhere else [mesh or next(iter(meshes))]
        for name in names:
            hosts = _chosen(meshes, name)
            place = None if to_files else point or dict.fromkeys(hosts.extent, 0)
            points = points_of(hosts, per_host, None, place)
            output_files: OutputFiles | None = _standard_streams if len(points) == 1 else None
            if to_files:
                output_files = files_in(f"{folder}/{name}", several=len(points[0]) > 0)
            running[name] = start_command(hosts, command, points, output_files)
        if to_files:
            click.echo(f"monarch: the output goes to {folder}", err=True)
        status = max(each.get() for each in running.values())
    sys.exit(status)


def _standard_streams(point: object) -> contextlib.AbstractContextManager[Any]:
    """Passes the output on byte for byte, as a pipe needs it."""
    return contextlib.nullcontext([sys.stdout.buffer, sys.stderr.buffer])


def _read(script: TextIO) -> tuple[str, str]:
    try:
        text = script.read(_SCRIPT_CHARACTERS_MAX + 1)
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text or len(text) > _SCRIPT_CHARACTERS_MAX:
        raise ValueError(f"{script.name} is not UTF-8 text of up to 16 MiB: save it as that")
    return os.path.basename(script.name), text


@click.command()
@click.option("--mesh", metavar="NAME", help="On this mesh.  [default: the first]")
@_POINT
@_ENV
@_WORKDIR
@_KILL
@reported()
def shell(
    mesh: str | None,
    point: dict[str, int] | None,
    env: dict[str, str],
    workdir: str | None,
    kill: bool,
) -> None:
    """Open a terminal on one of the job's hosts, by default the first."""
    from monarch.job import points_of
    from monarch.job import shell as open_shell

    with _meshes(kill) as meshes:
        hosts = _chosen(meshes, mesh)
        first = points_of(hosts, None, None, point)[0]
        status = open_shell(hosts.slice(**first), env=env, workdir=workdir)
    sys.exit(status)


@contextlib.contextmanager
def _meshes(kill: bool) -> "Iterator[dict[str, HostMesh]]":
    from monarch.job import meshes_of

    job = _current_job()
    meshes = meshes_of(job.state())
    try:
        if not meshes:
            raise ValueError("this job has no meshes")
        yield meshes
    finally:
        if kill:
            job.kill()


def _current_job() -> "JobTrait":
    """Returns the job of the context's spec, or without a spec the one that a script has saved."""
    from monarch.job import DEFAULT_JOB_PATH, contexts, job_load, load_current_job

    contexts.allow_imports()
    if not contexts.spec_of(contexts.active()) and os.path.exists(DEFAULT_JOB_PATH):
        return job_load()
    job = load_current_job()
    _save_class_too(job)
    return job


def _save_class_too(job: "JobTrait") -> None:
    """Has a job's class saved by value, so that it can be killed when its module has gone."""
    import cloudpickle

    module = sys.modules[type(job).__module__]
    if module.__name__.partition(".")[0] != "monarch":
        cloudpickle.register_pickle_by_value(module)
        try:
            job.dumps()
        except Exception:  # one of its globals cannot be pickled
            cloudpickle.unregister_pickle_by_value(module)


def _chosen(meshes: "dict[str, HostMesh]", name: str | None) -> "HostMesh":
    if name is not None and name not in meshes:
        raise ValueError(f"this job has no mesh {name!r}, only {', '.join(meshes)}")
    return meshes[name or next(iter(meshes))]
