"""This module is `monarch kill` and `monarch context`, which go by saved jobs alone."""

import os
import shlex

import click

from monarch.cli._errors import one_line, reported
from monarch.job import contexts, has_ended


@click.command()
@click.argument("target", required=False, metavar="[CONTEXT | FILE]")
@reported()
def kill(target: str | None) -> None:
    """End a job: that of the active context, of another, or in a saved file."""
    if target is not None and target not in contexts.names():
        file = (
            target if os.path.isfile(target) else contexts.moved_to_default(os.path.relpath(target))
        )
        if not os.path.isfile(file):
            raise ValueError(f"{target} is no context and no saved job: see `monarch context ls`")
        _end(file)
        return
    name = target or contexts.active()
    file = contexts.state_file(name)
    if os.path.exists(file):
        _end(file)
    else:
        click.echo(f"The context {name} has no job")
    for file in contexts.files_set_aside(name):
        click.echo(f"Another job is left alone: end it with `monarch kill {shlex.quote(file)}`")


def _end(file: str) -> None:
    job = contexts.saved_job(file)
    if job is None:
        click.echo(f"The job in {file} was not running")
        contexts.forget(file)
        return
    try:
        job.kill()
    except NotImplementedError as error:
        contexts.forget(file)
        click.echo(f"Forgot the {type(job).__name__}, whose hosts go on: {error}")
    else:
        click.echo(f"Killed the {type(job).__name__}")


@click.group()
def context() -> None:
    """Keep several jobs in one folder. Commands and scripts use the active one."""


@context.command()
@click.argument("name")
@reported()
def create(name: str) -> None:
    """Make a context."""
    contexts.create(name)


@context.command()
@click.argument("name")
@reported()
def use(name: str) -> None:
    """Make a context the active one."""
    contexts.use(name)


@context.command()
@click.argument("name")
@reported()
def rm(name: str) -> None:
    """Kill a context's job, and remove the context."""
    own = contexts.state_file(name)
    aside = contexts.files_set_aside(name)
    for file in aside:
        job = contexts.saved_job(file)
        if job and not has_ended(job):
            raise RuntimeError(
                f"the context {name} also has a {type(job).__name__} that was left running: "
                f"first end it with `monarch kill {shlex.quote(file)}`"
            )
    for file in filter(os.path.exists, [own, *aside]):
        _end(file)
    contexts.remove(name)


@context.command()
@reported()
def ls() -> None:
    """List the contexts, with their jobs. A star marks the active one."""
    for name in contexts.names():
        star = "*" if name == contexts.active() else " "
        spec = contexts.spec_of(name)
        label = f"{name} ({spec})" if spec else name
        click.echo(f"{star} {label}: {_describe(contexts.state_file(name))}")
        for file in contexts.files_set_aside(name):
            click.echo(f"    set aside in {file}: {_describe(file)}")


def _describe(file: str) -> str:
    try:
        job = contexts.saved_job(file)
        if job is None:
            return "no job"
        return f"{type(job).__name__}, {'ended' if has_ended(job) else 'active'}"
    except Exception as error:
        return f"unknown, since {one_line(error)}"
