"""Lends a proc's main thread, the only one that may handle signals, to a script."""

import os
import queue
import select
import signal
import threading
from collections.abc import Callable

from monarch._native import Ticket, Watcher

# Each actor waits for its task, so this holds at most one for each.
_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_doorbell: int | None = None
_is_lent = False


def prepare() -> None:
    global _doorbell
    _doorbell = os.eventfd(0)


def submit(task: Callable[[], None]) -> None:
    """`task` must not raise."""
    if _doorbell is None:
        raise RuntimeError("a script cannot run in the controller's process: use spawn_procs")
    _tasks.put(task)
    os.eventfd_write(_doorbell, 1)


def serve(closed: Ticket, exit_now: Callable[[], None]) -> None:
    """Returns once the runtime has closed. If that finds a task running, it calls `exit_now`."""
    global _is_lent
    assert _doorbell is not None
    watcher, poller = Watcher(), select.poll()
    poller.register(watcher, select.POLLIN)
    poller.register(_doorbell, select.POLLIN)

    def guard() -> None:
        closed.wait(None)
        if _is_lent:
            exit_now()

    guardian = threading.Thread(target=guard, name="monarch-guard", daemon=True)
    while True:
        closed.watch(watcher)
        if closed.ready():
            return
        if not _tasks.empty():
            _is_lent = True
            if guardian.ident is None:
                guardian.start()
            _tasks.get()()
            _is_lent = False
        elif _doorbell in dict(poller.poll()):
            os.eventfd_read(_doorbell)
        watcher.take()


def end_unless_handled(number: int) -> None:
    """A script without a handler dies of a scheduler's signal, as it does under torchrun.

    This must come before a handler is called, which may restore the default for a second signal.
    """
    if _is_lent and signal.getsignal(number) == signal.SIG_DFL:
        os.kill(os.getpid(), number)
