"""This module is `monarch plan`, which makes a plan or shows a saved one."""

import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from monarch.parallel import Plan


@click.command()
@click.argument("source")
@click.option("--cluster", help='Plan for these GPUs, such as "128x8xH100".')
@click.option("--procs", type=click.IntRange(1, 1024), help="Measure so many procs here instead.")
@click.option("--memory", help='The most that a proc may use, such as "24GiB".')
@click.option("--batch", type=click.IntRange(1, 1 << 20), help="A model's sequences in a step.")
@click.option("--length", type=click.IntRange(2, 1 << 24), help="The tokens in each of them.")
@click.option("--output", "-o", type=click.Path(dir_okay=False), help="Save the plan as JSON.")
def plan(
    source: str,
    cluster: str | None,
    procs: int | None,
    memory: str | None,
    batch: int | None,
    length: int | None,
    output: str | None,
) -> None:
    """Show how a model would be split, and why.

    SOURCE is a Hugging Face model's name or config.json, with --batch and --length; a saved plan;
    or SCRIPT.py:FUNCTION. That function returns a dict with build_model, sample, and any of
    optimizer, loss and strategy, as for monarch.parallel.plan.
    """
    script, _, function = source.rpartition(":")
    is_script = script.endswith(".py")
    if source.endswith(".py"):
        raise click.UsageError(f"name a function too, as in {source}:job")
    if is_script and (batch or length):
        raise click.UsageError("a script gives its own sample, so it takes no --batch or --length")
    is_model = not is_script and any((cluster, procs, memory, batch, length))
    if is_model and not (batch and length):
        raise click.UsageError(
            "a model needs --batch and --length, and a saved plan is shown as it is"
        )
    if (is_script or is_model) and (cluster is None) == (procs is None):
        raise click.UsageError("give either --cluster or --procs")
    try:
        from monarch import parallel
        from monarch._base.errors import UsageError
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}: install monarch-cpp[torch]") from None
    try:
        if is_script:
            made = _make_plan(_arguments_from(Path(script), function), cluster, procs, memory)
        elif batch and length:
            made = _make_plan(_arguments_for_model(source, batch, length), cluster, procs, memory)
        else:
            made = parallel.Plan.load(source)
        click.echo(made)
        if output:
            made.save(output)
    except (UsageError, OSError) as error:
        raise click.ClickException(str(error)) from None


def _arguments_for_model(source: str, batch: int, length: int) -> dict[str, Any]:
    try:
        from monarch.cli.hugging_face_job import arguments_for
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}: install transformers") from None
    return arguments_for(source, batch, length)


def _arguments_from(script: Path, function: str) -> dict[str, Any]:
    sys.path.insert(0, str(script.resolve().parent))
    names = runpy.run_path(str(script), run_name="__monarch_plan__")
    if not callable(names.get(function)):
        raise click.ClickException(f"{script} has no function {function!r}")
    arguments = names[function]()
    if not isinstance(arguments, Mapping) or not {"build_model", "sample"} <= arguments.keys():
        raise click.ClickException(f"{function} must return a dict with build_model and sample")
    # The same dict may go to `parallelize`, whose other options change no plan.
    known = ["build_model", "sample", "optimizer", "loss", "compute_loss", "strategy", "device"]
    known.append("memory_per_proc")
    return {name: arguments[name] for name in known if name in arguments}


def _make_plan(
    arguments: dict[str, Any], cluster: str | None, count: int | None, memory: str | None
) -> "Plan":
    from monarch import parallel
    from monarch.actor import this_host

    if memory:
        arguments["memory_per_proc"] = memory
    if cluster:
        return parallel.plan(on=parallel.Cluster.of(cluster), **arguments)
    procs = this_host().spawn_procs({"procs": count or 1}, preload=["torch", "monarch.parallel"])
    return parallel.plan(on=procs, **arguments)
