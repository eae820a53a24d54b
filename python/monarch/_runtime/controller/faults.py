"""This module deals with each failure that reaches the controller, and ends the program for it."""

import _thread
import contextlib
import queue
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType

from monarch import _native
from monarch._runtime import failure_reports, hooks, process
from monarch._runtime.callbacks import run_to_completion
from monarch._runtime.errors import (
    ActorError,
    FaultHook,
    MeshFailure,
    SupervisionError,
    describe,
    is_ours,
)

# Nothing else uses it, and only a signal can end whatever the main thread is blocked in.
_FATAL_SIGNAL = signal.SIGRTMIN + 7
# The owner may hear of a failure this much later than a caller does.
_NOTICE_LAG_S = 0.3
# After a fatal failure, the program's `finally` blocks may go on using its actors for this long.
_UNWINDING_S = 30
# The exit waits this long for a hook that is still running.
_HOOK_TIMEOUT_S = 10


def exit_on_fault(failure: MeshFailure) -> None:
    """Ends the program. This is the default `unhandled_fault_hook`."""
    raise SystemExit(1)


def _exit_main_thread(number: int, frame: FrameType | None) -> None:
    if not process.exiting.is_set():
        raise SystemExit(1)


def is_interactive() -> bool:
    """Tells whether this is a notebook or a prompt, whose state a failure must not end."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or bool(ipython and ipython.get_ipython())


class FaultDispatcher:
    """The dispatcher gives each failure to its hook, in order, on a thread of its own."""

    def __init__(
        self,
        flush_output: Callable[[], None],
        stop_quickly: Callable[[], None],
        save_history: Callable[[], None],
    ) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(_FATAL_SIGNAL, _exit_main_thread)
        #: It is set when a hook has raised, which ends the program.
        self.fatal = threading.Event()
        self._reported = threading.Event()
        self._flush_output = flush_output
        self._stop_quickly = stop_quickly
        self._save_history = save_history
        # None ends the thread.
        self._queue: queue.SimpleQueue[tuple[MeshFailure, FaultHook | None] | None]
        self._queue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="monarch-faults", daemon=True)
        self._thread.start()

    def add(self, failure: MeshFailure, hook: FaultHook | None = None) -> None:
        """Queues a failure for `hook`, or without one, for `unhandled_fault_hook`."""
        self._queue.put((failure, hook))

    def close(self) -> None:
        self._queue.put(None)

    def join(self) -> None:
        self._thread.join(_HOOK_TIMEOUT_S)

    def explains(self, error: BaseException, frames: TracebackType | None) -> bool:
        """Tells whether an uncaught error came of a fatal failure, once that has been shown."""
        while isinstance(error, ActorError):
            error = error.exception
        if not isinstance(error, SupervisionError) or is_interactive():
            return False
        process.exiting.set()
        if not (self.fatal.wait(_NOTICE_LAG_S) and self._reported.wait(_HOOK_TIMEOUT_S)):
            return False
        users = [frame for frame in traceback.extract_tb(frames) if not is_ours(frame.filename)]
        sys.stderr.write("The controller was at:\n" + "".join(traceback.format_list(users[-3:])))
        return True

    def _run(self) -> None:
        while entry := self._queue.get():
            failure, hook = entry
            try:
                run_to_completion((hook or hooks.unhandled_fault.get())(failure))
            except BaseException as error:
                if is_interactive():
                    self._report(failure, error)
                else:
                    self._end_program(failure, error)
                    return

    def _next_failure(self, timeout: float) -> MeshFailure | None:
        with contextlib.suppress(queue.Empty):
            if entry := self._queue.get(timeout=timeout):
                return entry[0]
            self.close()  # this has taken the None that ends `_run`
        return None

    def _report(self, failure: MeshFailure, error: BaseException) -> None:
        later_failures = failure_reports.gather(self._next_failure)
        report = failure_reports.with_consequences(failure, later_failures)
        if not isinstance(error, SystemExit):
            report += f"\nThe hook that was given this failure then raised:\n{describe(error)}"
        self._flush_output()
        with contextlib.suppress(Exception):  # from a closed stderr
            print(
                f"Unhandled monarch error on the root actor: {report}", file=sys.stderr, flush=True
            )

    def _end_program(self, failure: MeshFailure, error: BaseException) -> None:
        self.fatal.set()
        _native.fail_exit()
        self._report(failure, error)
        self._save_history()
        self._reported.set()
        if signal.getsignal(_FATAL_SIGNAL) is _exit_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, _FATAL_SIGNAL)
        elif not process.exiting.is_set():
            _thread.interrupt_main()
        # Python waits for the program's other threads before it exits. They may wait for actors.
        deadline = time.monotonic() + _UNWINDING_S
        while time.monotonic() < deadline and not getattr(threading, "_SHUTTING_DOWN", False):
            if process.exiting.wait(0.05):
                break
        self._stop_quickly()
