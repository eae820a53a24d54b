"""Starts and ends this process's runtime."""

import atexit
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import TYPE_CHECKING, Any

from monarch._native import Cause, Extent, Limits, Members, Point, Runtime, Ticket, keep_history
from monarch._runtime import command, output
from monarch._runtime.callbacks import completed
from monarch._runtime.controller import faults
from monarch._runtime.errors import MeshFailure, describe
from monarch._runtime.future import Future, Outcome, future_of
from monarch._runtime.network.host_replacement import Vacancies
from monarch._settings import store

if TYPE_CHECKING:
    from monarch._runtime.code.record import Code
    from monarch._runtime.code.workspace import Copy
    from monarch._runtime.network.key import Key
    from monarch._runtime.serialization.pickling import Sealed

# After Ctrl-C or a fatal failure, a busy actor gets this long in place of `stop_actor_timeout`.
_QUICK_STOP_S = 1.0
# Twice the time between two looks of `monarch logs --follow`.
_LAST_LOOK_S = 0.5
# The runtime raises it in a copy of a process whose GIL is held, to have its stacks written.
_STACKS_SIGNAL = signal.SIGRTMIN + 8


@dataclass
class Setup:
    """What a proc is told by its owner."""

    name: str
    extent: Extent
    secret: bytes = field(repr=False)  # the same in a whole job, for the links between its procs
    controller: Members | None = None  # its root actor; None in the controller itself
    config: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] | None = None  # for the procs that it starts in turn
    bootstrap: "Sealed | None" = None
    sharing_cores: int = 1  # how many procs do, unless its command has said that
    copies: "Sequence[Copy]" = ()  # that its host must have been synced
    code: "Code | None" = None  # what it has to run, if procs can be replaced
    preload: Sequence[str] = ()


class Process:
    """The runtime, and the root actor that stands for all code outside other actors."""

    def __init__(self, runtime: Runtime, setup: Setup) -> None:
        from monarch._runtime import context
        from monarch._runtime.execution import root as _root

        self.runtime = runtime
        self.setup = setup
        self.pid = os.getpid()
        self._hook_lock = threading.Lock()
        self.before_closing: list[Callable[[], None]] = []
        self.vacancies = Vacancies(runtime)
        self.relay: Members | None = None  # the host that dials workers, if this one does not
        self.followers: set[int] = set()  # commands that want the job's last lines or events
        self.key: Key | None = None  # of the first workers that it attached
        keep_history(store.effective()["keep_history"])
        faulthandler.register(_STACKS_SIGNAL, runtime.introduce_program(_STACKS_SIGNAL))
        mailbox = runtime.root()
        address = mailbox.address
        self.controller = setup.controller or address
        point = Point(address.view.ndslice.offset, setup.extent)
        root = context.Instance("root", None, point, None, address, address, mailbox, setup.name)
        self.context = context.Context(root, point)
        self.root = _root.Root(self)
        output.prefix_log_records(context.running_actor)

    @property
    def is_controller(self) -> bool:
        return self.setup.controller is None

    @property
    def has_failed(self) -> bool:
        """Whether a failure that nobody handled is ending the program."""
        return False

    def start(self) -> None:
        global _current
        _current = self
        self.root.start()

    def flush_output(self) -> None:
        """Only the controller shows output."""

    def unhandled(self, failure: MeshFailure, hook: faults.Hook | None = None) -> None:
        """Takes a failure for the root actor, or a restart for its `hook`."""
        if hook:
            # Not on the root's thread: the hook may wait for a replacement, which needs the root.
            threading.Thread(None, self._run_hook, None, (hook, failure), daemon=True).start()
        else:
            _exit_for(failure.report())

    def _run_hook(self, hook: faults.Hook, failure: MeshFailure) -> None:
        try:
            with self._hook_lock:
                completed(hook(failure))
        except BaseException as error:
            _exit_for(f"{failure.report()}\n  Then on_restart raised:\n{describe(error)}")

    def stopped(self, reason: str) -> None:
        """Called on the root's thread, when nothing is left to stop."""
        while self.before_closing:
            self.before_closing.pop()()
        self.runtime.close(reason)


def _exit_for(report: str) -> None:
    """No fault hook runs in a proc. Its death is what tells its owner."""
    print(f"A mesh owned by this proc failed: {report}", file=sys.stderr, flush=True)
    os._exit(1)


class Controller(Process):
    def __init__(self) -> None:
        from monarch._runtime import preemption

        runtime = Runtime.start(os.fsencode(command.HOST_PROGRAM), Limits(store.effective()))
        super().__init__(runtime, Setup("controller", Extent([], []), os.urandom(32)))
        self._has_saved = False
        self.printer = output.Printer(runtime)
        self.faults = faults.Faults(self.printer.flush, self.stop_quickly, self.save_history)
        self.root.bootstrapped(None)
        _join_interpreter()
        if os.environ.get(preemption.BATCH_VARIABLE):
            preemption.catch_signals()

    @property
    def has_failed(self) -> bool:
        return self.faults.fatal.is_set()

    def flush_output(self) -> None:
        self.printer.flush()

    def unhandled(self, failure: MeshFailure, hook: faults.Hook | None = None) -> None:
        from monarch._runtime import preemption

        # Hosts that are pre-empted together with this process are no news.
        if not (preemption.notice and failure._failure.cause is Cause.DIED):
            self.faults.add(failure, hook)

    def save_history(self) -> None:
        """Once, for a job that has failed."""
        if not self._has_saved and _current is self and store.effective()["keep_history"]:
            from monarch._inspection.controller.post_mortem import save

            self._has_saved = True
            save(self.runtime, store.effective()["log_dir"])

    def stop_quickly(self) -> None:
        self.runtime.stop("the controller is exiting", _QUICK_STOP_S)

    def stopped(self, reason: str) -> None:
        global _current
        _current = None
        self.faults.close()
        if any(os.path.exists(f"/proc/{pid}") for pid in self.followers):
            time.sleep(_LAST_LOOK_S)
        super().stopped(reason)

    def read_closed(self, ticket: Ticket) -> Outcome:
        self.printer.join()
        return True, None

    def exit(self) -> None:
        from monarch._runtime import preemption

        interrupted = getattr(sys, "last_type", None) is KeyboardInterrupt
        if self.faults.fatal.is_set() or (interrupted and not faults.is_interactive()):
            self.stop_quickly()
        else:
            preemption.await_procs()
        self.runtime.stop("the controller is exiting")
        try:
            self.runtime.closed().wait(None)
            self.printer.join()
            self.faults.join()
        except KeyboardInterrupt:  # the agent ends what is left
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.raise_signal(signal.SIGINT)


_current: Process | None = None
_controller: Controller | None = None  # the latest, even if it has shut down
_lock = threading.Lock()


def started() -> Process | None:
    return _current


def own() -> Process | None:
    """Not the one that a forked child has inherited."""
    return _current if _current and _current.pid == os.getpid() else None


def current() -> Process:
    return _current or _start()


def _start() -> Process:
    global _controller
    with _lock:
        if _current is not None:
            return _current
        _controller = Controller()
        _controller.start()
        return _controller


def shutdown_context() -> Future[None]:
    """Stops everything that the controller has created. It also runs at exit.

    A later use of the package starts a new runtime, in which old handles raise SupervisionError.
    """
    process = _controller or current()
    if not isinstance(process, Controller):
        raise RuntimeError("only the controller can shut down; in a proc, stop a mesh instead")
    process.runtime.stop("the controller shut down")
    return future_of(process.runtime.closed(), process.read_closed, "shutdown_context()")


def _own_controller() -> Controller | None:
    """Not the one that a forked child has inherited."""
    return _controller if _controller and _controller.pid == os.getpid() else None


def _is_the_jobs(error: BaseException) -> bool:
    """A mistake in the script alone is explained by its traceback."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return bool(kinds & {"ActorError", "SupervisionError", "TimeoutError", "TrainingError"})


@functools.cache
def _join_interpreter() -> None:
    previous = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, at: TracebackType | None
    ) -> None:
        controller = _own_controller()
        if not (controller and controller.faults.explains(error, at)):
            previous(kind, error, at)
        if controller and _is_the_jobs(error) and not faults.is_interactive():
            controller.save_history()

    def flush_after_cell() -> None:
        if controller := _own_controller():
            controller.flush_output()

    sys.excepthook = excepthook
    if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
        shell.events.register("post_execute", flush_after_cell)


def _exit() -> None:
    faults.exiting.set()
    if controller := _own_controller():
        controller.exit()


def _apply_config() -> None:
    if process := own():
        process.runtime.set_limits(Limits(store.effective()))
        keep_history(store.effective()["keep_history"])


store.subscribe(_apply_config)
# At import, so that it runs after the handlers of the program, which may still use its actors.
atexit.register(_exit)
