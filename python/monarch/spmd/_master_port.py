"""Keeps the port that rank 0 has announced from being taken before, or between, torch's stores.

A socket stays bound to the port. It never listens, so early clients are refused and try again.
Stores in this process get a listener that binds beside it with SO_REUSEPORT, which leaves no gap.
A store in a child binds for itself, just as a stranger would, so starting a child loosens the hold.
"""

import functools
import os
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from monarch._base.on_import import when_imported
from monarch.spmd import _loopback

_STORE_PARAMETERS = ("host_name", "port", "world_size", "is_master")


class _Hold:
    def __init__(self, port: int) -> None:
        # A replacement has to bind among the closed connections of the proc before it.
        self._socket = _bind("", port, [socket.SO_REUSEADDR] if port else [])
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        self.confined = False
        self._lent: tuple[int, os.stat_result] | None = None
        self.port: int = self._socket.getsockname()[1]

    def close(self) -> None:
        self._socket.close()

    def loosen(self) -> None:
        """Lets in those who name the port and set SO_REUSEADDR. The kernel still skips it."""
        with suppress(OSError):  # closed by another thread
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)

    def lend(self, host_name: str) -> int | None:
        """A listener for a store to own, or None if torch must bind, share or fail by itself."""
        if self.is_lent() or self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR):
            return None
        address = host_name if self.confined and host_name == _loopback.ADDRESS else ""
        listener = _bind(address, self.port, [socket.SO_REUSEADDR, socket.SO_REUSEPORT])
        self._lent = listener.fileno(), os.fstat(listener.fileno())
        return listener.detach()

    def is_lent(self) -> bool:
        # A store outlives its Python object, so only its descriptor tells that it has ended.
        if self._lent is not None:
            descriptor, status = self._lent
            with suppress(OSError):
                return os.path.samestat(os.fstat(descriptor), status)
        return False


_held: _Hold | None = None


def hold(master_addr: str, port: int = 0) -> int:
    """Holds `port`, or a free one, in place of any other. OSError if it is taken."""
    global _held
    if _held is None or _held.port != port:
        release()
        _watch_for_stores_and_children()
        _held = _Hold(port)
    _held.confined = master_addr == _loopback.ADDRESS
    return _held.port


def release() -> None:
    """Lets go of the port, if one is held. A store that is running keeps its listener."""
    global _held
    held, _held = _held, None
    if held is not None:
        held.close()


def _bind(address: str, port: int, options: list[int]) -> socket.socket:
    """An empty `address` is every address of both families, as it is for torch."""
    both = not address and socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    try:
        if both:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        for option in options:
            bound.setsockopt(socket.SOL_SOCKET, option, True)
        bound.bind((address, port))
    except OSError:
        bound.close()
        raise
    return bound


@functools.cache
def _watch_for_stores_and_children() -> None:
    when_imported("torch.distributed.rendezvous", _patch_store)
    # An audit hook would miss multiprocessing, and slow every id() and unpickling.
    os.register_at_fork(before=_loosen)
    for owner, name in [
        (subprocess.Popen, "__init__"),
        (BaseProcess, "start"),
        (os, "system"),
        (os, "posix_spawn"),
        (os, "posix_spawnp"),
    ]:
        _loosen_before(owner, name)


def _loosen() -> None:
    if held := _held:
        held.loosen()


def _loosen_before(owner: object, name: str) -> None:
    start_child = getattr(owner, name)

    @functools.wraps(start_child)
    def loosen_and_start(*args: Any, **options: Any) -> Any:
        _loosen()
        return start_child(*args, **options)

    if owner is os:
        loosen_and_start.__module__ = "os"  # pickle would look for it in posix
    setattr(owner, name, loosen_and_start)


def _patch_store(_: ModuleType) -> None:
    # The class itself, because the user may have imported its name already.
    store_type = sys.modules["torch.distributed"].TCPStore
    construct = store_type.__init__

    @functools.wraps(construct)
    def construct_on_held_port(store: Any, *args: Any, **options: Any) -> None:
        held, listener = _held, None
        given = dict(zip(_STORE_PARAMETERS, args, strict=False)) | options
        needs_listener = given.get("is_master") and given.get("master_listen_fd") is None
        if held and needs_listener and given.get("port") == held.port:
            listener = held.lend(given.get("host_name", ""))
        if held is None or listener is None:
            construct(store, *args, **options)
            return
        try:
            construct(store, *args, **options | {"master_listen_fd": listener})
        except Exception:
            if held.is_lent():  # torch refused the arguments before it took the listener
                os.close(listener)
            raise

    store_type.__init__ = construct_on_held_port
