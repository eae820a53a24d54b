"""This module runs a script inside this proc, as `python` would run it."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from monarch._base import pinned_sources
from monarch._runtime import preemption
from monarch._runtime.code import workspace

_OUR_MODULES = __name__, pinned_sources.__name__, "runpy"


def check(arguments: list[str]) -> None:
    if isinstance(arguments, str) or not all(isinstance(word, str) for word in arguments):
        raise TypeError(f'script_args takes a list of words, as ["train.py"], not {arguments!r}')
    if list(arguments) in ([], ["-m"]):
        raise ValueError('script_args names no script: give ["train.py", ...] or ["-m", "train"]')


def run(arguments: list[str]) -> Exception | None:
    """Runs the script, and returns why it failed, if it did. Call it on the main thread."""
    failure: Exception | None = None
    pid = os.getpid()
    try:
        with _default_signals(), _plain_multiprocessing():
            _execute(*arguments)
    except SystemExit as exit:
        if status := _exit_status(exit):
            failure = subprocess.CalledProcessError(status, arguments)
    except BaseException as error:
        # The caller hears only when all ranks have ended, and only of the lowest that failed.
        traceback.print_exception(error.with_traceback(_from_script(error)))
        failure = error if isinstance(error, Exception) else RuntimeError(f"it raised {error!r}")
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(Exception):  # the script may have closed it
            stream.flush()
    if os.getpid() != pid:  # a child that the script has forked
        os._exit(getattr(failure, "returncode", 1) if failure else 0)
    if failure and (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        # The others may be waiting for this rank, whose process does not end as torchrun's would.
        threading.Thread(target=dist.destroy_process_group, daemon=True).start()
    return failure


def _exit_status(exit: SystemExit) -> int:
    """Returns the status that Python would exit with, and prints a message as Python does."""
    if exit.code is None:
        return 0
    if isinstance(exit.code, int):
        return exit.code % 256
    print(exit.code, file=sys.stderr)
    return 1


def _execute(first: str, *rest: str) -> None:
    if first == "-m":
        sys.argv = [*rest]
        _put_first_in_path([*workspace.folders(), os.getcwd()])
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [workspace.locate(first), *rest]
        _put_first_in_path([os.path.dirname(os.path.realpath(sys.argv[0]))])
        pinned_sources.run_script(sys.argv[0])


def _put_first_in_path(folders: list[str]) -> None:
    sys.path[:] = folders + [entry for entry in sys.path if entry not in folders]


def _from_script(error: BaseException) -> TracebackType | None:
    """Returns the error's traceback without the frames that lead up to the script."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in _OUR_MODULES:
        frames = frames.tb_next
    return frames


@contextlib.contextmanager
def _default_signals() -> Iterator[None]:
    """Gives the script default signal handlers, and restores the proc's when it has ended."""
    before = {number: signal.getsignal(number) for number in preemption.SIGNALS}
    for number, handler in before.items():
        if preemption.is_our_handler(handler):
            signal.signal(number, signal.SIG_DFL)
    try:
        yield
    finally:
        # After a notice, its signal may still be on its way, and the default would kill the proc.
        if not preemption.notice:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def _plain_multiprocessing() -> Iterator[None]:
    """Gives the script the start method and the pickler that Python has by default.

    With a proc's `forkserver`, each worker of a DataLoader would run the script again.
    """
    from multiprocessing import context, get_context, reduction

    default: Any = context._default_context
    method, by_value = default._default_context, reduction.ForkingPickler.reducer_override
    default._default_context = get_context("fork" if sys.version_info < (3, 14) else "forkserver")
    del reduction.ForkingPickler.reducer_override
    try:
        yield
    finally:
        default._default_context = method
        reduction.ForkingPickler.reducer_override = by_value  # type: ignore[method-assign]
