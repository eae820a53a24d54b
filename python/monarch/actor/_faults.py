"""What becomes of a failure that reaches the controller."""

import _thread
import queue
import signal
import sys
import threading
from types import FrameType

from monarch import _native
from monarch.actor._errors import MeshFailure, describe

# Nothing else uses it, and only a signal can end whatever the main thread is blocked in.
_FATAL_SIGNAL = signal.SIGRTMIN + 7

#: Set once the interpreter is exiting, when the main thread needs no more interrupting.
exiting = threading.Event()


def exit_on_fault(failure: MeshFailure) -> None:
    """The default `unhandled_fault_hook`."""
    raise SystemExit(1)


def _exit_main_thread(number: int, frame: FrameType | None) -> None:
    if not exiting.is_set():
        raise SystemExit(1)


class Faults:
    """Gives each failure to `unhandled_fault_hook`, in order, on a thread of its own."""

    def __init__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(_FATAL_SIGNAL, _exit_main_thread)
        self._queue: queue.SimpleQueue[MeshFailure | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="monarch-faults", daemon=True)
        self._thread.start()

    def add(self, failure: MeshFailure) -> None:
        self._queue.put(failure)

    def close(self) -> None:
        self._queue.put(None)

    def join(self, timeout: float) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        import monarch.actor

        while failure := self._queue.get():
            try:
                monarch.actor.unhandled_fault_hook(failure)
            except BaseException as error:
                _end_program(failure, error)
                return


def _end_program(failure: MeshFailure, error: BaseException) -> None:
    report = f"Unhandled monarch error on the root actor: {failure.report()}\n"
    if not isinstance(error, SystemExit):
        report += f"unhandled_fault_hook then raised:\n{describe(error)}\n"
    _native.fail_exit()
    try:
        sys.stderr.write(report)
        sys.stderr.flush()
    finally:
        if signal.getsignal(_FATAL_SIGNAL) is _exit_main_thread:
            signal.pthread_kill(threading.main_thread().ident or 0, _FATAL_SIGNAL)
        elif not exiting.is_set():
            _thread.interrupt_main()
