"""Keeps the ports that torch opens, which check no credentials, off the network.

Gloo and NCCL take an interface from the environment. The store has no such setting: it listens on
every interface whatever MASTER_ADDR says, unless it is handed a socket.
"""

import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from monarch._base.on_import import when_imported

ADDRESS = "127.0.0.1"

_variables_we_set: set[str] = set()


def identity() -> str:
    """Equal in two processes if they have the same loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return boot + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def confine_torch() -> None:
    """Makes this process's later process groups listen on loopback. Does not import torch."""
    for name in {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"} - os.environ.keys():
        os.environ[name] = "lo"
        _variables_we_set.add(name)
    when_imported("torch.distributed.rendezvous", _patch)


def release_torch() -> None:
    """Undoes `confine_torch`. The patch can stay, because it affects only stores at ADDRESS."""
    while _variables_we_set:
        os.environ.pop(_variables_we_set.pop(), None)


def _patch(rendezvous: ModuleType) -> None:
    # A store started ahead of time would need no patch, but it would outlive
    # destroy_process_group, and the next group would read its stale keys.
    vars(rendezvous)["TCPStore"] = _open_store


def _open_store(*args: Any, **options: Any) -> Any:
    if options.get("is_master") and options.get("host_name") == ADDRESS:
        # If the port is taken, torch shares the store that has it, or reports the error.
        with suppress(OSError):
            listener = socket.create_server((ADDRESS, options["port"]))
            options["port"] = listener.getsockname()[1]
            options["master_listen_fd"] = listener.detach()
    return sys.modules["torch.distributed"].TCPStore(*args, **options)
