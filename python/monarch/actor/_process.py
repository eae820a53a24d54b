"""Starts and ends this process's runtime."""

import atexit
import os
import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from monarch import _native
from monarch._native import Extent, Limits, Members, Point, Runtime
from monarch.actor import _faults
from monarch.actor._future import Future, future_of, reads_as
from monarch.config import _store

if TYPE_CHECKING:
    from monarch.actor._context import Context
    from monarch.actor._pickling import Sealed


@dataclass
class Setup:
    """What a proc is told by its owner."""

    name: str
    extent: Extent
    controller: Members | None = None  # its root actor; None in the controller itself
    config: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] | None = None  # for the procs that it starts in turn
    bootstrap: "Sealed | None" = None


class Process:
    """The runtime, and the root actor that stands for all code outside other actors."""

    def __init__(self, runtime: Runtime, setup: Setup) -> None:
        from monarch.actor import _context, _root

        self.runtime = runtime
        self.setup = setup
        self.pid = os.getpid()
        mailbox = runtime.root()
        address = mailbox.address
        self.controller = setup.controller or address
        point = Point(address.view.ndslice.offset, setup.extent)
        root = _context.Instance("root", None, point, None, address, address, mailbox, setup.name)
        self.context: Context = _context.Context(root, point)
        self.root = _root.Root(self)


_current: Process | None = None
_last: Process | None = None  # the one that was shut down
_lock = threading.Lock()


def started() -> bool:
    return _current is not None


def current() -> Process:
    return _current or _start()


def _start() -> Process:
    with _lock:
        if _current is not None:
            return _current
        agent = os.path.join(os.path.dirname(_native.__file__), "monarch-host")
        runtime = Runtime.start(os.fsencode(agent), Limits(_store.effective()))
        process = adopt(runtime, Setup("controller", Extent([], [])))
        process.root.bootstrapped(None)
        return process


def adopt(runtime: Runtime, setup: Setup) -> Process:
    global _current
    _current = process = Process(runtime, setup)
    process.root.start()
    return process


def shutdown_context() -> Future[None]:
    """Stops everything that the controller has created. It also runs at exit.

    A later use of the package starts a new runtime, in which old handles raise SupervisionError.
    """
    process = _current or _last or current()
    if process.setup.controller is not None:
        raise RuntimeError("only the controller can shut down; in a proc, stop a mesh instead")
    process.runtime.stop("the controller shut down")
    return future_of(process.runtime.closed(), reads_as(None), "shutdown_context()")


def forget(process: Process) -> None:
    """Called when the controller's runtime has nothing left to stop."""
    global _current, _last
    with _lock:
        _current, _last = None, process


def _exit() -> None:
    _faults.exiting.set()
    process = _current or _last
    if process is None or process.pid != os.getpid() or process.setup.controller is not None:
        return
    process.runtime.stop("the controller is exiting")
    process.runtime.closed().wait(None)
    process.root.await_faults()


def _apply_config() -> None:
    if _current is not None and _current.pid == os.getpid():
        _current.runtime.set_limits(Limits(_store.effective()))


_store.subscribe(_apply_config)
# At import, so that it runs after the handlers of the program, which may still use its actors.
atexit.register(_exit)
