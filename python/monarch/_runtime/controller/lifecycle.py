"""This module starts the controller's runtime on first use, and stops it when the script ends."""

import atexit
import functools
import os
import signal
import sys
import time
from collections.abc import Callable
from types import TracebackType

from monarch._base import say
from monarch._base.errors import JobError
from monarch._native import Cause, Extent, Limits, Runtime, Ticket
from monarch._runtime import command, hooks, output, preemption, process
from monarch._runtime.controller.faults import FaultDispatcher, is_interactive
from monarch._runtime.errors import FaultHook, MeshFailure
from monarch._runtime.execution.root import RootRunner
from monarch._runtime.future import Future, Outcome, future_of
from monarch._runtime.proc_setup import ProcSetup
from monarch._settings import store

# After Ctrl-C or a fatal failure, a busy actor gets this long in place of `stop_actor_timeout`.
_QUICK_STOP_S = 1.0
# This is twice the time between two polls of `monarch logs --follow`.
_LAST_POLL_S = 0.5


class Controller(process.Process):
    """The controller is the process of the user's script. It shows the job's output and faults."""

    def __init__(self) -> None:
        runtime = Runtime.start(os.fsencode(command.HOST_PROGRAM), Limits(store.effective()))
        super().__init__(runtime, ProcSetup("controller", Extent([], []), os.urandom(32)))
        self._has_saved_history = False
        #: Shows the error that has ended the script, and `say.writes` when it was last shown.
        self._last_error: tuple[Callable[[], None], int] | None = None
        self._printer = output.Printer(runtime)
        self.faults = FaultDispatcher(self.flush_output, self._stop_quickly, self.save_history)
        self.startup.finish(None)
        _install_interpreter_hooks()
        if os.environ.get(preemption.BATCH_VARIABLE):
            preemption.catch_signals()

    @property
    def has_failed(self) -> bool:
        return self.faults.fatal.is_set()

    def flush_output(self) -> None:
        self._printer.flush()

    def handle_fault(self, failure: MeshFailure, on_restart: FaultHook | None = None) -> None:
        # Hosts are expected to die when they are pre-empted together with this process.
        if not (preemption.notice and failure._failure.cause is Cause.DIED):
            self.faults.add(failure, on_restart)

    def save_history(self) -> None:
        """Saves the last events of a job that has failed. Only the first call does anything."""
        if self._has_saved_history or process.started() is not self:
            return
        settings = store.effective()
        if settings["keep_history"]:
            self._has_saved_history = True
            hooks.save_history.get()(self.runtime, settings["log_dir"])

    def keep_last(self, show_error: Callable[[], None]) -> None:
        """Has `exit` show an error again, if background work has written anything below it."""
        if self.background_work:
            self._last_error = show_error, say.writes

    def close(self, reason: str) -> None:
        process.set_current(None)
        self.faults.close()
        if any(os.path.exists(f"/proc/{pid}") for pid in self.followers):
            time.sleep(_LAST_POLL_S)
        super().close(reason)

    def shut_down(self) -> Future[None]:
        def read_closed(ticket: Ticket) -> Outcome:
            self._printer.join()
            return True, None

        self.runtime.stop("the controller shut down")
        return future_of(self.runtime.closed(), read_closed, "shutdown_context()")

    def exit(self) -> None:
        """Stops the job and waits for that, as the interpreter exits."""
        was_interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt
        is_in_a_hurry = self.has_failed or (was_interrupted and not is_interactive())
        try:
            if not is_in_a_hurry:
                preemption.wait_for_procs()
            for end in [*self.background_work.values()]:
                end()
            if is_in_a_hurry:
                self._stop_quickly()
            self.runtime.stop("the controller is exiting")
            self.runtime.closed().wait(None)
            self._printer.join()
            self.faults.join()
        except KeyboardInterrupt:  # the agent ends what is left
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)
        if self._last_error and self._last_error[1] != say.writes:
            say.say("the script has ended with this error, which is also shown above")
            self._last_error[0]()

    def _stop_quickly(self) -> None:
        self.runtime.stop("the controller is exiting", _QUICK_STOP_S)


_latest: Controller | None = None  # even if it has shut down


def start_controller() -> Controller:
    """Only `process.current` calls this, under its lock."""
    global _latest
    _latest = Controller()
    RootRunner(_latest).start()
    return _latest


def shutdown_context() -> Future[None]:
    """Stops everything that the controller has created. It also runs at exit.

    A later use of the package starts a new runtime, in which old handles raise SupervisionError.
    """
    controller = _latest or process.current()
    if not isinstance(controller, Controller):
        raise RuntimeError("only the controller can shut down; in a proc, stop a mesh instead")
    return controller.shut_down()


def _own_controller() -> Controller | None:
    """Returns None in a forked child, which has only inherited the object."""
    return _latest if _latest and _latest.pid == os.getpid() else None


def _needs_history(error: BaseException) -> bool:
    """An error of the script alone needs none, because its traceback explains it."""
    if isinstance(error, JobError | TimeoutError):
        return True
    # Before Python 3.11, each of these has a TimeoutError of its own.
    modules = filter(None, map(sys.modules.get, ["asyncio", "concurrent.futures"]))
    return any(isinstance(error, module.TimeoutError) for module in modules)


def _has_ended_script(frames: TracebackType | None) -> bool:
    """Some frameworks call `sys.excepthook` for an error that they have caught, and go on."""
    return bool(frames and frames.tb_frame.f_back is None and not sys.flags.inspect)


@functools.cache
def _install_interpreter_hooks() -> None:
    previous_excepthook = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, frames: TracebackType | None
    ) -> None:
        controller = _own_controller()
        if not (controller and controller.faults.explains(error, frames)):
            previous_excepthook(kind, error, frames)
            if controller and not is_interactive() and _has_ended_script(frames):
                controller.keep_last(functools.partial(sys.__excepthook__, kind, error, frames))
        if controller and _needs_history(error) and not is_interactive():
            controller.save_history()

    def flush_after_cell() -> None:
        if controller := _own_controller():
            controller.flush_output()

    sys.excepthook = excepthook
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.events.register("post_execute", flush_after_cell)


def _exit() -> None:
    process.exiting.set()
    if controller := _own_controller():
        controller.exit()


# It is registered on import, so that it runs after the program's handlers, which may use actors.
atexit.register(_exit)
