"""Runs a script in this process as `python` would."""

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
    """On the main thread. Returns why the script failed, if it did."""
    failure: Exception | None = None
    pid = os.getpid()
    try:
        with _default_signals(), _plain_multiprocessing():
            _execute(*arguments)
    except SystemExit as exit:
        if not isinstance(exit.code, int | None):
            print(exit.code, file=sys.stderr)
        if status := exit.code % 256 if isinstance(exit.code, int) else int(exit.code is not None):
            failure = subprocess.CalledProcessError(status, arguments)
    except BaseException as error:
        # At once, since the caller hears only when all ranks have ended, and of the lowest.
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


def _execute(first: str, *rest: str) -> None:
    sys.argv = [*rest] if first == "-m" else [workspace.locate(first), *rest]
    own = os.path.dirname(os.path.realpath(sys.argv[0]))
    ahead = [*workspace.folders(), os.getcwd()] if first == "-m" else [own]
    sys.path[:] = ahead + [entry for entry in sys.path if entry not in ahead]
    if first == "-m":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        pinned_sources.run_script(sys.argv[0])


def _from_script(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in _OUR_MODULES:
        frames = frames.tb_next
    return frames


@contextlib.contextmanager
def _default_signals() -> Iterator[None]:
    """The script's handlers last as long as it does."""
    before = {number: signal.getsignal(number) for number in preemption.SIGNALS}
    for number, handler in before.items():
        if handler is preemption._on_signal:
            signal.signal(number, signal.SIG_DFL)
    try:
        yield
    finally:
        # After a notice, its signal may still be on its way, and the default would kill the proc.
        for number, handler in () if preemption.notice else before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextlib.contextmanager
def _plain_multiprocessing() -> Iterator[None]:
    """With a proc's `forkserver`, each worker of a DataLoader would run the script again."""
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
