"""This module reports a command's error to the user in one line."""

import contextlib
import os
import traceback
from collections.abc import Iterator

import click


def one_line(error: BaseException) -> str:
    from monarch.actor import ActorError

    while isinstance(error, ActorError):
        error = error.exception
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, OSError | ValueError | RuntimeError | TypeError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Turns any error into one line and a status.

    A lost host only fails the calls that need it, and does not end the process.
    """
    import monarch.actor

    monarch.actor.unhandled_fault_hook = lambda failure: None
    try:
        yield
    except (click.ClickException, click.exceptions.Exit):
        raise
    except KeyboardInterrupt:
        raise click.exceptions.Exit(130) from None
    except BrokenPipeError:  # which click passes over in silence
        raise
    except Exception as error:
        raise click.ClickException(_place_in_users_module(error) + one_line(error)) from None


def _place_in_users_module(error: BaseException) -> str:
    """Returns a prefix with the file and line, if the import of a user's module has raised."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.name == "<module>" and frame.filename.startswith(os.getcwd()):
            return f"{os.path.relpath(frame.filename)}, line {frame.lineno}: "
    return ""
