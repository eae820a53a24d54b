"""This module runs scripts on a proc's main thread, the only one that may handle signals."""

import os
import queue
import select
import signal
import threading
from collections.abc import Callable

from monarch._native import Ticket, Watcher

# Each actor waits for its task, so this holds at most one for each.
_tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
_wakeup_fd: int | None = None
_is_running_task = False


def prepare() -> None:
    global _wakeup_fd
    _wakeup_fd = os.eventfd(0)


def submit(task: Callable[[], None]) -> None:
    """Has the main thread call `task`, which must not raise."""
    if _wakeup_fd is None:
        raise RuntimeError("a script cannot run in the controller's process: use spawn_procs")
    _tasks.put(task)
    os.eventfd_write(_wakeup_fd, 1)


def serve(closed: Ticket, exit_now: Callable[[], None]) -> None:
    """Runs tasks until the runtime has closed. If it closes during one, `exit_now` is called."""
    global _is_running_task
    assert _wakeup_fd is not None
    watcher = Watcher()
    poller = select.poll()
    poller.register(watcher, select.POLLIN)
    poller.register(_wakeup_fd, select.POLLIN)

    def exit_if_closed_during_task() -> None:
        closed.wait(None)
        if _is_running_task:
            exit_now()

    exit_thread = threading.Thread(
        target=exit_if_closed_during_task, name="monarch-guard", daemon=True
    )
    while True:
        closed.watch(watcher)
        if closed.ready():
            return
        if not _tasks.empty():
            _is_running_task = True
            if exit_thread.ident is None:
                exit_thread.start()
            task = _tasks.get()
            task()
            _is_running_task = False
        elif _wakeup_fd in dict(poller.poll()):
            os.eventfd_read(_wakeup_fd)
        watcher.take()


def die_unless_handled(number: int) -> None:
    """Lets a script without a handler die of a scheduler's signal, as it does under torchrun.

    This must come before a handler is called, which may restore the default for a second signal.
    """
    if _is_running_task and signal.getsignal(number) == signal.SIG_DFL:
        os.kill(os.getpid(), number)
