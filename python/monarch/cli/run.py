"""This module is `monarch run`, which checks torchrun's flags and then starts the launcher."""

from typing import Any

import click

from monarch._torchrun import flags
from monarch._torchrun.errors import LaunchError

# It repeats `monarch.job.DEFAULT_JOB_PATH`, whose import would slow down every run.
_DEFAULT_JOB = ".monarch/job_state.pkl"


def _parameters() -> list[click.Parameter]:
    return run.params


@click.command(params=[*flags.parameters()], context_settings=flags.context_settings(_parameters))
@click.option("--no-fork", is_flag=True, help="Start every rank as a fresh interpreter.")
@click.option("--job", is_flag=True, help=f"Run on every host of the job in {_DEFAULT_JOB}.")
@click.option("--job-file", metavar="FILE", help="Likewise, for the job that is saved there.")
@click.option("--mesh", help="Which of the job's meshes, if it has several.")
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(job: bool, job_file: str | None, mesh: str | None, **values: Any) -> None:
    """Run SCRIPT on several ranks, as torchrun does."""
    if job and not job_file:
        job_file = _DEFAULT_JOB
    if mesh and not job_file:
        raise click.UsageError("--mesh needs --job")
    given = flags.given_on_command_line(click.get_current_context())
    try:
        options = flags.to_options(values, given, on_job=bool(job_file))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        if job_file:
            from monarch._launch.job import run_on_job

            run_on_job(options, job_file, mesh)
        else:
            from monarch._launch.node import run_node

            run_node(options)
    except (LaunchError, OSError) as error:
        raise click.ClickException(str(error)) from None
