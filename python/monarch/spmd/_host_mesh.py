"""Makes the nodes of a torchrun job into a mesh of hosts."""

import json
import os
import socket
import threading
from typing import Protocol

from monarch._runtime.network import key as _key
from monarch.actor import HostMesh, _worker_loop, attach_to_workers
from monarch.spmd import _loopback


class Store(Protocol):
    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...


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
    """Every rank calls it. Rank 0 gets `{hosts: nodes}`, and the others None.

    Each local rank 0 starts a worker, which ends when that rank does.
    """
    rank, local_rank = _number("rank", rank), _number("local_rank", local_rank)
    world_size = _number("world_size", world_size)
    local_size = _number("local_world_size", local_world_size)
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
        card = _start_worker(monarch_port if transport == "tcp" else None)
        store.set(f"{prefix}/{rank // local_size}", json.dumps(card))
    if rank != 0:
        return None
    cards = [json.loads(store.get(f"{prefix}/{n}")) for n in range(world_size // local_size)]
    for node, card in enumerate(cards):
        if "error" in card:
            raise RuntimeError(f"node {node} could not start its worker: {card['error']}")
        if transport == "ipc" and card["machine"] != _loopback.identity():
            raise ValueError(
                f'node {node} is another machine: give transport="tcp" and monarch_port'
            )
    return attach_to_workers(workers=[card["address"] for card in cards])


def _number(name: str, given: int | None) -> int:
    if given is None and name.upper() not in os.environ:
        raise RuntimeError(f"{name.upper()} is not set: run this under torchrun, or give {name}=")
    return int(os.environ[name.upper()]) if given is None else given


def _start_worker(port: int | None) -> dict[str, str]:
    """An error goes to rank 0, which would otherwise wait for the store's timeout."""
    try:
        place = f"ipc://@monarch-worker-{os.urandom(8).hex()}" if port is None else _place(port)
        worker, address = _worker_loop.start(place, _key.load(None))
    except (OSError, ValueError, RuntimeError) as error:
        return {"error": str(error)}
    threading.Thread(target=worker.wait, name="monarch-worker", daemon=True).start()
    return {"address": address, "machine": _loopback.identity()}


def _place(port: int) -> str:
    """Only the address by which this node reaches the store's, if that is known."""
    if not (master := os.environ.get("MASTER_ADDR")):
        return f"tcp://0.0.0.0:{port}"
    family, *_, peer = socket.getaddrinfo(master, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(peer)  # which sends nothing
        own = probe.getsockname()[0]
    return f"tcp://[{own}]:{port}" if ":" in own else f"tcp://{own}:{port}"
