"""This module calls back when a ticket is signalled, on an event loop or on a shared thread."""

import contextlib
import functools
import select
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from monarch._native import Ticket, Watcher

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop


class Wakeups:
    """This object runs each callback once, when its ticket may have become ready. Any thread."""

    def __init__(self) -> None:
        self.watcher = Watcher()
        self.waiting: dict[int, list[Callable[[], object]]] = {}
        self._lock = threading.Lock()

    def add(self, ticket: Ticket, callback: Callable[[], object]) -> None:
        """Adds a callback. The caller must then look at the ticket, which may be ready already."""
        with self._lock:
            self.waiting.setdefault(ticket.signal, []).append(callback)
        ticket.watch(self.watcher)

    def remove(self, ticket: Ticket, callback: Callable[[], object]) -> bool:
        """Removes a callback, or returns False if it has already been taken to run."""
        with self._lock, contextlib.suppress(KeyError, ValueError):
            callbacks = self.waiting[ticket.signal]
            callbacks.remove(callback)
            if not callbacks:
                del self.waiting[ticket.signal]
            return True
        return False

    def run_due(self) -> None:
        for signal in self.watcher.take():
            with self._lock:
                callbacks = self.waiting.pop(signal, [])
            for callback in callbacks:
                callback()


# The loop holds the only strong reference, so closing it closes the watcher.
_by_loop: "weakref.WeakKeyDictionary[AbstractEventLoop, weakref.ref[Wakeups]]"
_by_loop = weakref.WeakKeyDictionary()


def on_loop(loop: "AbstractEventLoop") -> Wakeups:
    known = _by_loop.get(loop)
    wakeups = known() if known else None
    if wakeups is None:
        wakeups = Wakeups()
        loop.add_reader(wakeups.watcher.fileno(), wakeups.run_due)
        _by_loop[loop] = weakref.ref(wakeups)
    return wakeups


@functools.cache
def on_thread() -> Wakeups:
    wakeups = Wakeups()

    def run() -> None:
        poller = select.poll()
        poller.register(wakeups.watcher, select.POLLIN)
        while poller.poll():
            wakeups.run_due()

    threading.Thread(target=run, name="monarch-callbacks", daemon=True).start()
    return wakeups
