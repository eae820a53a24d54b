"""This module lets the actors of one process import modules only one at a time.

When two threads enter a package such as torch through different modules, each soon waits for a
module that the other is loading. Python ends that deadlock by handing out a half-loaded module, and
the package stays broken. Actors would do so all the time, since each loads its class and its
arguments on a thread of its own.
"""

import functools
import importlib
import os
import sys
import threading
from typing import Any

# An import may itself wait for another actor. So when no module has been loaded for this long, the
# next actor goes ahead, and waits only if it needs the same package.
_STALL_S = 2.0

_machinery: Any = importlib._bootstrap


class _ThreadState(threading.local):
    """This holds what the lock needs to know about the calling thread."""

    is_actor = False
    is_importing = False


class _StallingLock:
    """This lock can be passed by when its holder has stopped making progress."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._stalled_at: int | None = None  # how many modules there were at a stall

    def acquire(self) -> "threading.Lock | None":
        """Returns the lock to release later, or None if its holder has stalled."""
        while True:
            count = len(sys.modules)
            if self._lock.acquire(timeout=0 if count == self._stalled_at else _STALL_S):
                self._stalled_at = None
                return self._lock
            if count == len(sys.modules):
                self._stalled_at = count
                return None


_thread = _ThreadState()
_import_lock = _StallingLock()


class _ModuleLock(_machinery._ModuleLockManager):  # type: ignore[misc]
    """Python holds one of these while it loads a module, whatever asked for it.

    A finder would come too late, since it is asked with that module's lock already taken.
    """

    _is_outermost = False
    _held: "threading.Lock | None" = None

    def __enter__(self) -> None:
        try:
            if _thread.is_actor and not _thread.is_importing:
                self._is_outermost = True
                _thread.is_importing = True
                self._held = _import_lock.acquire()
                _machinery._lock_unlock_module(self._name.partition(".")[0])
            super().__enter__()
        except BaseException:
            self._release()
            raise

    def __exit__(self, *error: object) -> None:
        try:
            super().__exit__(*error)
        finally:
            self._release()

    def _release(self) -> None:
        if self._is_outermost:
            _thread.is_importing = False
        if self._held:
            self._held.release()


def enable_for_this_thread() -> None:
    """Makes the calling thread, which is an actor's, take the lock for each import."""
    _install()
    _thread.is_actor = True


@functools.cache
def _install() -> None:
    _machinery._ModuleLockManager = _ModuleLock
    os.register_at_fork(after_in_child=_import_lock.reset)
