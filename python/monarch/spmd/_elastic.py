"""Gives the procs of a mesh the environment variables that torchrun would."""

import socket
from collections.abc import Iterable
from contextlib import suppress

from monarch._native import PREPARER
from monarch._torchrun import env
from monarch.actor import (
    Actor,
    Point,
    ProcMesh,
    SupervisionError,
    context,
    current_rank,
    endpoint,
    this_proc,
)
from monarch.spmd import _loopback, _master_port
from monarch.tools.network import AddrType, own_address


def setup_torch_elastic_env(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """Blocks until every proc can call `torch.distributed.init_process_group`.

    Give both `master_addr` and `master_port`, or neither. With neither, rank 0 picks a free port
    and an address: one of the kind `use_ipaddr` if that is given; else 127.0.0.1 if the caller and
    all procs share a machine; else its host name. With 127.0.0.1, torch listens on loopback only.
    Rank 0 keeps the port that it picked from other processes, until it ends or is set up again.
    """
    check(master_addr, master_port, use_ipaddr)
    helpers = proc_mesh.spawn("torch_elastic_env", _Helper)
    try:
        master: str | _Master | None = master_addr
        picked = master_port is None
        if master is None or master_port is None:
            local = _all_here(helpers.loopback_id.call().get().values())
            first = helpers.slice(**dict.fromkeys(helpers.sizes, 0))
            master, master_port = first.pick_master.call_one(use_ipaddr, local).get()
            master = _follow_rank_0(proc_mesh, master, use_ipaddr, local)
        proc_mesh.spawn(PREPARER, _Variables, master, master_port, picked).confirm.call().get()
    finally:
        helpers.stop().get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """`setup_torch_elastic_env` for callers on an event loop."""
    check(master_addr, master_port, use_ipaddr)
    helpers = proc_mesh.spawn("torch_elastic_env", _Helper)
    try:
        master: str | _Master | None = master_addr
        picked = master_port is None
        if master is None or master_port is None:
            local = _all_here((await helpers.loopback_id.call()).values())
            first = helpers.slice(**dict.fromkeys(helpers.sizes, 0))
            master, master_port = await first.pick_master.call_one(use_ipaddr, local)
            master = _follow_rank_0(proc_mesh, master, use_ipaddr, local)
        await proc_mesh.spawn(PREPARER, _Variables, master, master_port, picked).confirm.call()
    finally:
        await helpers.stop()


class _Helper(Actor):
    @endpoint
    def loopback_id(self) -> str:
        return _loopback.identity()

    @endpoint
    def pick_master(self, use_ipaddr: AddrType | None, local: bool) -> tuple[str, int]:
        address = master_address(use_ipaddr, local)
        return address, _master_port.hold(address)


class _Master(Actor):
    """Lives on rank 0, so that replacements find it if a spare takes its host's place."""

    def __init__(self, use_ipaddr: AddrType | None) -> None:
        self._address = master_address(use_ipaddr, local=False)

    @endpoint
    def address(self) -> str:
        return self._address


def master_address(use_ipaddr: AddrType | None, local: bool) -> str:
    if use_ipaddr is not None:
        return own_address(use_ipaddr)
    return _loopback.ADDRESS if local else socket.gethostname()


def _follow_rank_0(
    procs: ProcMesh, address: str, use_ipaddr: AddrType | None, local: bool
) -> str | _Master:
    if local or not procs._members.restartable:
        return address
    return procs.slice(**dict.fromkeys(procs.sizes, 0)).spawn(PREPARER, _Master, use_ipaddr)


def _ask(master: _Master) -> str:
    # The news of the old rank 0's death can still be on its way here, and would fail one call.
    with suppress(SupervisionError):
        return master.address.call_one().get()
    return master.address.call_one().get()


class _Variables(Actor):
    """Where procs restart it stays, so that a replacement gets its variables again."""

    @endpoint
    def confirm(self) -> None:
        if not this_proc()._members.restartable:
            context().actor_instance.stop()

    def __init__(self, master: str | _Master, master_port: int, picked: bool) -> None:
        master_addr = master if isinstance(master, str) else _ask(master)
        set_variables(current_rank(), master_addr, master_port, picked)


def set_variables(point: Point, master_addr: str, master_port: int, picked: bool) -> None:
    """If rank 0 has `picked` the port, it goes on holding it."""
    env.export_mesh_rank(
        rank=point.rank,
        world_size=point.extent.nelements,
        local_world_size=point.extent.sizes[-1] if point.extent.sizes else 1,
        master_address=master_addr,
        master_port=master_port,
    )
    if master_addr == _loopback.ADDRESS:
        _loopback.confine_torch()
    else:
        _loopback.release_torch()
    if picked and point.rank == 0:
        # A replacement may find the port taken. Torch reports that, if it still is by then.
        with suppress(OSError):
            _master_port.hold(master_addr, master_port)
    else:
        _master_port.release()


def _all_here(loopback_ids: Iterable[str]) -> bool:
    return set(loopback_ids) == {_loopback.identity()}


def check(master_addr: str | None, master_port: int | None, use_ipaddr: AddrType | None) -> None:
    if (master_addr is None) != (master_port is None):
        raise AssertionError("give both master_addr and master_port, or neither")
    if master_addr is not None and not (isinstance(master_addr, str) and master_addr):
        raise ValueError(f"master_addr must be a host name or an address, not {master_addr!r}")
    port = str(master_port)
    if master_port is not None and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"master_port must be from 1 to 65535, not {master_port!r}")
    if use_ipaddr is not None and not isinstance(use_ipaddr, AddrType):
        raise TypeError(f"use_ipaddr must be a monarch.tools.network.AddrType, not {use_ipaddr!r}")
