"""This module makes the nodes of a torchrun job into a mesh of hosts."""

import json
import os
import socket
import threading
from typing import NamedTuple, Protocol

from monarch._runtime import worker_process
from monarch._runtime.network import key
from monarch._torchrun import loopback
from monarch.actor import HostMesh, attach_to_workers


class Store(Protocol):
    """This is the part of `torch.distributed.Store` that is needed here."""

    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...


class _WorkerRecord(NamedTuple):
    """Each node leaves this record in the store, to tell rank 0 about its worker."""

    address: str = ""
    loopback_id: str = ""
    #: Why the worker could not start, if it could not.
    error: str | None = None


def host_mesh_from_store(
    store: Store,
    *,
    monarch_port: int = 0,
    name: str = "monarch_worker",
    transport: str = "ipc",
    rank: int | None = None,
    local_rank: int | None = None,
    world_size: int | None = None,
    local_world_size: int | None = None,
) -> HostMesh | None:
    """Returns `{hosts: nodes}` on rank 0, and None on the others. Every rank must call it.

    Each local rank 0 starts a worker, which ends when that rank does.
    """
    rank = _given_or_variable("rank", rank)
    local_rank = _given_or_variable("local_rank", local_rank)
    world_size = _given_or_variable("world_size", world_size)
    local_size = _given_or_variable("local_world_size", local_world_size)
    if local_size < 1 or world_size % local_size:
        raise ValueError(
            f"world_size {world_size} is not divisible by local_world_size {local_size}"
        )
    if transport not in ("ipc", "tcp"):
        raise ValueError(f'unsupported transport {transport!r}: give "ipc" or "tcp"')
    if transport == "tcp" and not monarch_port:
        raise ValueError('monarch_port must be an explicit port with transport="tcp"')
    # The store may still hold the addresses from before a restart.
    prefix = f"{name}/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if local_rank == 0:
        record = _start_worker(monarch_port if transport == "tcp" else None)
        store.set(f"{prefix}/{rank // local_size}", json.dumps(record))
    if rank != 0:
        return None
    nodes = range(world_size // local_size)
    records = [_WorkerRecord(*json.loads(store.get(f"{prefix}/{node}"))) for node in nodes]
    for node, record in enumerate(records):
        if record.error is not None:
            raise RuntimeError(f"node {node} could not start its worker: {record.error}")
        if transport == "ipc" and record.loopback_id != loopback.interface_id():
            raise ValueError(
                f'node {node} is another machine: give transport="tcp" and monarch_port'
            )
    return attach_to_workers(workers=[record.address for record in records])


def _given_or_variable(name: str, given: int | None) -> int:
    if given is None and name.upper() not in os.environ:
        raise RuntimeError(f"{name.upper()} is not set: run this under torchrun, or give {name}=")
    return int(os.environ[name.upper()]) if given is None else given


def _start_worker(port: int | None) -> _WorkerRecord:
    """Records an error too, since rank 0 would otherwise wait for the store's timeout."""
    try:
        if port is None:
            wanted = f"ipc://@monarch-worker-{os.urandom(8).hex()}"
        else:
            wanted = _tcp_address(port)
        worker, address = worker_process.start(wanted, key.load(None))
    except (OSError, ValueError, RuntimeError) as error:
        return _WorkerRecord(error=str(error))
    threading.Thread(target=worker.wait, name="monarch-worker", daemon=True).start()
    return _WorkerRecord(address, loopback.interface_id())


def _tcp_address(port: int) -> str:
    """Returns the address by which this node reaches MASTER_ADDR, or else every address."""
    if not (master := os.environ.get("MASTER_ADDR")):
        return f"tcp://0.0.0.0:{port}"
    family, *_, peer = socket.getaddrinfo(master, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)  # which sends nothing
        own = probe.getsockname()[0]
    return f"tcp://[{own}]:{port}" if ":" in own else f"tcp://{own}:{port}"
