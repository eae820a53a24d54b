"""`monarch demo` checks its input, and then starts the demo's controller."""

import importlib.util
import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from monarch.demo.text import BadText, Corpus, python_documentation, read_text

if TYPE_CHECKING:
    from monarch.actor import HostMesh


@click.command()
@click.argument("text_file", required=False, type=click.Path(path_type=Path))
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    help="Train for this many steps, however long they take.",
)
@click.option(
    "--seconds",
    type=click.IntRange(1, 24 * 3600),
    help="Train for at most this long.  [default: 60, without --steps]",
)
@click.option(
    "--trainers",
    type=click.IntRange(1, 64),
    help="The number of trainer processes.  [default: 2, or one for each of more workers]",
)
@click.option(
    "--worker",
    "workers",
    metavar="ADDRESS",
    multiple=True,
    help="Train on the `monarch worker` at this address. Repeat it for more hosts.",
)
@click.option("--job", metavar="MODULE.NAME", help="Train on the first mesh of this job.")
@click.option("--cpu", is_flag=True, help="Leave the GPUs alone.")
def demo(
    text_file: Path | None,
    steps: int | None,
    seconds: int | None,
    trainers: int | None,
    workers: tuple[str, ...],
    job: str | None,
    cpu: bool,
) -> None:
    """Split a small GPT over several trainers, train it, and kill one to see it recover.

    It learns from TEXT_FILE (UTF-8), or else from Python's own documentation.
    """
    if job and workers:
        raise click.UsageError("give --job or --worker, not both")
    if trainers and workers and trainers % len(workers):
        raise click.UsageError(
            f"--trainers {trainers} cannot be split evenly over {len(workers)} workers: "
            f"give a multiple of {len(workers)}"
        )
    try:
        corpus = Corpus(python_documentation() if text_file is None else read_text(text_file))
    except BadText as error:
        raise click.ClickException(str(error)) from None
    if importlib.util.find_spec("torch") is None:
        raise click.ClickException("the demo needs torch: run `pip install torch numpy`")

    hosts = _hosts_of(job) if job else _connect(workers)

    from monarch.demo.controller import run

    time_limit = seconds or (math.inf if steps else 60)
    run(corpus, hosts, trainers or max(2, len(hosts)), steps, time_limit, may_use_gpus=not cpu)


def _hosts_of(spec: str) -> "HostMesh":
    from monarch.cli._errors import reported
    from monarch.job import contexts, meshes_of

    with reported():
        return next(iter(meshes_of(contexts.import_job(spec).state()).values()))


def _connect(workers: tuple[str, ...]) -> "HostMesh":
    """Returns the workers once they all answer, or this machine if there are none."""
    from monarch.actor import SupervisionError, attach_to_workers, this_host

    if not workers:
        return this_host()
    try:
        hosts = attach_to_workers(workers=workers)
        click.echo(f"Connecting to {', '.join(workers)}")
        hosts.initialized.get()
    except (OSError, ValueError, NotImplementedError, SupervisionError) as error:
        raise click.ClickException(getattr(error, "strerror", None) or str(error)) from None
    return hosts
