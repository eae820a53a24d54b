"""What becomes of a failure that reaches the controller."""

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
from monarch._runtime import failure_reports
from monarch._runtime.callbacks import completed
from monarch._runtime.errors import ActorError, MeshFailure, SupervisionError, describe, is_ours

# Nothing else uses it, and only a signal can end whatever the main thread is blocked in.
_FATAL_SIGNAL = signal.SIGRTMIN + 7
# How much later than a call's error the owner's notice of the same failure may come.
_NOTICE_LAG_S = 0.3
# How long the program's `finally` blocks may go on using its actors after a fatal failure.
_UNWINDING_S = 30
# How long exit waits for a hook that is still running.
_HOOK_TIMEOUT_S = 10

#: Set once the interpreter is exiting, when the main thread needs no more interrupting.
exiting = threading.Event()

Hook = Callable[[MeshFailure], object]


def exit_on_fault(failure: MeshFailure) -> None:
    """The default `unhandled_fault_hook`."""
    raise SystemExit(1)


def _exit_main_thread(number: int, frame: FrameType | None) -> None:
    if not exiting.is_set():
        raise SystemExit(1)


def is_interactive() -> bool:
    """In a notebook or at a prompt, where the user's state is worth more than an exit status."""
    ipython = sys.modules.get("IPython")
    return hasattr(sys, "ps1") or bool(ipython and ipython.get_ipython())


class Faults:
    """Gives each failure to its hook, in order, on a thread of its own."""

    def __init__(
        self,
        flush_output: Callable[[], None],
        stop_quickly: Callable[[], None],
        save_history: Callable[[], None],
    ) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(_FATAL_SIGNAL, _exit_main_thread)
        self.fatal = threading.Event()
        self._reported = threading.Event()
        self._flush_output = flush_output
        self._stop_quickly = stop_quickly
        self._save_history = save_history
        self._queue: queue.SimpleQueue[tuple[MeshFailure, Hook | None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="monarch-faults", daemon=True)
        self._thread.start()

    def add(self, failure: MeshFailure, hook: Hook | None = None) -> None:
        """Without a `hook`, it goes to `unhandled_fault_hook`."""
        self._queue.put((failure, hook))

    def close(self) -> None:
        self._queue.put(None)

    def join(self) -> None:
        self._thread.join(_HOOK_TIMEOUT_S)

    def explains(self, error: BaseException, frames: TracebackType | None) -> bool:
        """For an uncaught error. True if it came of a fatal failure, which has now been shown."""
        while isinstance(error, ActorError):
            error = error.exception
        if not isinstance(error, SupervisionError) or is_interactive():
            return False
        exiting.set()
        if not (self.fatal.wait(_NOTICE_LAG_S) and self._reported.wait(_HOOK_TIMEOUT_S)):
            return False
        own = [frame for frame in traceback.extract_tb(frames) if not is_ours(frame.filename)]
        sys.stderr.write("The controller was at:\n" + "".join(traceback.format_list(own[-3:])))
        return True

    def _run(self) -> None:
        import monarch.actor

        while entry := self._queue.get():
            failure, hook = entry
            try:
                completed((hook or monarch.actor.unhandled_fault_hook)(failure))
            except BaseException as error:
                if is_interactive():
                    self._report(failure, error)
                else:
                    return self._end_program(failure, error)
        return None

    def _next_failure(self, timeout: float) -> MeshFailure | None:
        with contextlib.suppress(queue.Empty):
            if entry := self._queue.get(timeout=timeout):
                return entry[0]
            self.close()
        return None

    def _report(self, failure: MeshFailure, error: BaseException) -> None:
        report = failure_reports.with_consequences(
            failure, failure_reports.gather(self._next_failure)
        )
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
        elif not exiting.is_set():
            _thread.interrupt_main()
        # Python waits for the program's other threads before it exits. They may wait for actors.
        deadline = time.monotonic() + _UNWINDING_S
        while time.monotonic() < deadline and not getattr(threading, "_SHUTTING_DOWN", False):
            if exiting.wait(0.05):
                break
        self._stop_quickly()
