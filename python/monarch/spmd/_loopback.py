"""Keeps the ports that torch opens, which check no credentials, off the network.

Gloo and NCCL take an interface from the environment. The store has no such setting: it listens on
every interface whatever MASTER_ADDR says, unless it is handed a socket.
"""

import importlib.util
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

ADDRESS = "127.0.0.1"

_RENDEZVOUS = "torch.distributed.rendezvous"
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
    if _RENDEZVOUS in sys.modules:
        _patch(importlib.import_module(_RENDEZVOUS))  # waits if another thread is importing it
    elif _PatchOnImport not in sys.meta_path:
        sys.meta_path.insert(0, _PatchOnImport)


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


class _PatchOnImport:
    """An import hook that fires once, so that a proc can still set variables before torch loads."""

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != _RENDEZVOUS:
            return None
        sys.meta_path.remove(cls)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _RENDEZVOUS:
                _patch(module)

        spec.loader.exec_module = execute_and_patch
        found: ModuleSpec = spec
        return found
