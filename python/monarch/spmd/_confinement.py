"""This module keeps the ports that torch opens, which check no credentials, off the network.

Gloo and NCCL take an interface from the environment. `TCPStore` has no such setting: it listens on
every interface whatever its host name says, unless it is handed a socket. `init_process_group` has
no way to pass one, so the store's constructor is wrapped.
"""

import contextlib
import functools
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

from monarch._torch import patches
from monarch._torchrun.loopback import LOOPBACK

_INTERFACE_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_POSITIONAL_PARAMETERS = "host_name", "port", "world_size", "is_master"

_is_confined = False
_variables_we_set: set[str] = set()


def confine_torch() -> None:
    """Makes this process's later process groups listen on loopback. It does not import torch."""
    global _is_confined
    _is_confined = True
    for name in _INTERFACE_VARIABLES:
        if name not in os.environ:
            os.environ[name] = "lo"
            _variables_we_set.add(name)
    _wrap_store_when_imported()


def release_torch() -> None:
    """Undoes `confine_torch`."""
    global _is_confined
    _is_confined = False
    while _variables_we_set:
        os.environ.pop(_variables_we_set.pop(), None)


@functools.cache
def _wrap_store_when_imported() -> None:
    patches.wrap_tcp_store_constructor(_on_loopback)


def _on_loopback(construct: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(construct)
    def construct_on_loopback(store: Any, *args: Any, **options: Any) -> None:
        given = dict(zip(_POSITIONAL_PARAMETERS, args, strict=False)) | options
        listener = _listen(given["port"]) if _needs_listener(given) else None
        if listener is None:
            construct(store, *args, **options)
            return
        port = listener.getsockname()[1]  # which differs if the caller gave 0
        if len(args) > 1:
            args = (args[0], port, *args[2:])
        else:
            options["port"] = port
        with _handed_over(listener) as descriptor:
            construct(store, *args, **options | {"master_listen_fd": descriptor})

    return construct_on_loopback


def _needs_listener(arguments: dict[str, Any]) -> bool:
    is_server = bool(arguments.get("is_master")) and "port" in arguments
    has_listener = arguments.get("master_listen_fd") is not None
    is_at_loopback = arguments.get("host_name") == LOOPBACK
    return _is_confined and is_server and is_at_loopback and not has_listener


def _listen(port: int) -> socket.socket | None:
    """Returns None if the port is taken or invalid. Torch then shares a store, or reports that."""
    with contextlib.suppress(OSError, OverflowError, TypeError):
        return socket.create_server((LOOPBACK, port))
    return None


@contextlib.contextmanager
def _handed_over(listener: socket.socket) -> Iterator[int]:
    """Gives a descriptor for torch to own, and closes it if torch raises before it has taken it."""
    status = os.fstat(listener.fileno())
    descriptor = listener.detach()
    try:
        yield descriptor
    except Exception:
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), status):
                os.close(descriptor)
        raise
