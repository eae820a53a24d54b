"""This module holds the state of the runtime in this process, be it a proc or the controller."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from monarch._native import Failure, Key, Limits, Members, Point, Runtime, keep_history
from monarch._runtime import hooks
from monarch._runtime.callbacks import run_to_completion
from monarch._runtime.errors import ActorError, FaultHook, MeshFailure, describe
from monarch._runtime.instance import Context, Instance
from monarch._runtime.proc_setup import ProcSetup
from monarch._settings import store

# The runtime raises it in a copy of a process whose GIL is held, to have its stacks written.
_STACKS_SIGNAL = signal.SIGRTMIN + 8

#: It is set once the controller is exiting, when its main thread needs no more interrupting.
exiting = threading.Event()


class Startup:
    """A startup tells whether a proc's `bootstrap` has returned, and what it raised. Any thread."""

    def __init__(self) -> None:
        self.finished = threading.Event()
        self.error: ActorError | None = None
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] = []

    def finish(self, error: ActorError | None) -> None:
        with self._lock:
            self.error = error
            self.finished.set()
        while self._callbacks:
            self._callbacks.pop()()

    def when_finished(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self.finished.is_set():
                self._callbacks.append(callback)
                return
        callback()


class Process:
    """A process has the native runtime, and a root actor that stands for all code outside actors.

    This class serves a proc. The controller has a subclass, in `controller/lifecycle.py`.
    """

    def __init__(self, runtime: Runtime, setup: ProcSetup) -> None:
        self.runtime = runtime
        self.setup = setup
        self.pid = os.getpid()
        self.startup = Startup()
        #: These are called, the last first, just before the runtime closes.
        self.before_closing: list[Callable[[], None]] = []
        #: Work that would not end by itself, such as a run, each with the call that ends it. The
        #: controller makes those calls at its exit.
        self.background_work: dict[object, Callable[[], None]] = {}
        #: By its inbox, who hears in place of the fault hook that an actor of the root has failed.
        self.failure_handlers: dict[int, Callable[[Failure], None]] = {}
        #: The host that dials workers for this process, if it does not dial them itself.
        self.relay: Members | None = None
        #: The key of the first workers that this process attached.
        self.workers_key: Key | None = None
        #: The pids of the commands that follow the job, and so want its last lines or events.
        self.followers: set[int] = set()
        self._on_restart_lock = threading.Lock()

        keep_history(store.effective()["keep_history"])
        faulthandler.register(_STACKS_SIGNAL, runtime.introduce_program(_STACKS_SIGNAL))
        mailbox = runtime.root()
        address = mailbox.address
        #: The controller's root actor.
        self.controller = setup.controller or address
        point = Point(address.view.ndslice.offset, setup.extent)
        root = Instance("root", None, point, None, address, address, mailbox, setup.name)
        #: The root actor's context.
        self.context = Context(root, point)

    @property
    def is_controller(self) -> bool:
        return self.setup.controller is None

    @property
    def has_failed(self) -> bool:
        """Whether a failure that nobody handled is ending the program."""
        return False

    def flush_output(self) -> None:
        """Shows what the procs have written so far. Only the controller shows output."""

    def handle_fault(self, failure: MeshFailure, on_restart: FaultHook | None = None) -> None:
        """Takes the failure of a mesh that the root actor owns, or with a hook, its restart."""
        if on_restart is None:
            _exit_proc(failure.report())
        # The hook may wait for a replacement, which needs the root actor's thread.
        arguments = on_restart, failure
        threading.Thread(target=self._run_on_restart, args=arguments, daemon=True).start()

    def _run_on_restart(self, on_restart: FaultHook, failure: MeshFailure) -> None:
        try:
            with self._on_restart_lock:
                run_to_completion(on_restart(failure))
        except BaseException as error:
            _exit_proc(f"{failure.report()}\n  Then on_restart raised:\n{describe(error)}")

    def close(self, reason: str) -> None:
        """The root actor's thread calls this when nothing is left to stop."""
        while self.before_closing:
            self.before_closing.pop()()
        self.runtime.close(reason)


def _exit_proc(report: str) -> NoReturn:
    """No fault hook runs in a proc. Its death is what tells its owner."""
    print(f"A mesh owned by this proc failed: {report}", file=sys.stderr, flush=True)
    os._exit(1)


_current: Process | None = None
_starting_lock = threading.Lock()


def started() -> Process | None:
    """Returns the process if its runtime has started, even in a child that was forked from it."""
    return _current


def own() -> Process | None:
    """Returns what `started` does, but None in a forked child, which cannot use the runtime."""
    return _current if _current and _current.pid == os.getpid() else None


def current() -> Process:
    """Returns the process. If it has no runtime yet, this makes it a controller."""
    return _current or _become_controller()


def set_current(process: Process | None) -> None:
    global _current
    _current = process


def _become_controller() -> Process:
    start_controller = hooks.start_controller.get()
    with _starting_lock:
        return _current or start_controller()


def _apply_config() -> None:
    if process := own():
        process.runtime.set_limits(Limits(store.effective()))
        keep_history(store.effective()["keep_history"])


store.subscribe(_apply_config)
