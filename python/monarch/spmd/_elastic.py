"""This module gives the procs of a mesh the environment variables that torchrun would."""

import socket
from collections.abc import Iterable
from contextlib import suppress

from monarch._native import PREPARER
from monarch._torchrun import env, loopback
from monarch._torchrun import master_port as port_reservation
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
from monarch.spmd import _confinement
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
    Rank 0 reserves the port that it picked, until it ends or is set up again.
    """
    check_arguments(master_addr, master_port, use_ipaddr)
    pickers = proc_mesh.spawn("torch_elastic_env", _MasterPicker)
    try:
        master: str | _MasterAddress | None = master_addr
        is_reserved = master_port is None
        if master is None or master_port is None:
            is_local = _share_our_loopback(pickers.loopback_id.call().get().values())
            first = pickers.slice(**dict.fromkeys(pickers.sizes, 0))
            master, master_port = first.pick_master.call_one(use_ipaddr, is_local).get()
            master = _follow_rank_0(proc_mesh, master, use_ipaddr, is_local)
        setters = proc_mesh.spawn(PREPARER, _VariableSetter, master, master_port, is_reserved)
        setters.confirm.call().get()
    finally:
        pickers.stop().get()


async def setup_torch_elastic_env_async(
    proc_mesh: ProcMesh,
    master_addr: str | None = None,
    master_port: int | None = None,
    use_ipaddr: AddrType | None = None,
) -> None:
    """`setup_torch_elastic_env` for callers on an event loop."""
    check_arguments(master_addr, master_port, use_ipaddr)
    pickers = proc_mesh.spawn("torch_elastic_env", _MasterPicker)
    try:
        master: str | _MasterAddress | None = master_addr
        is_reserved = master_port is None
        if master is None or master_port is None:
            is_local = _share_our_loopback((await pickers.loopback_id.call()).values())
            first = pickers.slice(**dict.fromkeys(pickers.sizes, 0))
            master, master_port = await first.pick_master.call_one(use_ipaddr, is_local)
            master = _follow_rank_0(proc_mesh, master, use_ipaddr, is_local)
        setters = proc_mesh.spawn(PREPARER, _VariableSetter, master, master_port, is_reserved)
        await setters.confirm.call()
    finally:
        await pickers.stop()


class _MasterPicker(Actor):
    """This actor finds out where each proc is, and picks the store's address on rank 0."""

    @endpoint
    def loopback_id(self) -> str:
        return loopback.interface_id()

    @endpoint
    def pick_master(self, use_ipaddr: AddrType | None, is_local: bool) -> tuple[str, int]:
        address = master_address(use_ipaddr, is_local)
        return address, port_reservation.reserve()


class _MasterAddress(Actor):
    """This actor tells restarted procs the address of rank 0.

    It lives on rank 0, so it moves with that rank if a spare takes its host's place.
    """

    def __init__(self, use_ipaddr: AddrType | None) -> None:
        self._address = master_address(use_ipaddr, is_local=False)

    @endpoint
    def address(self) -> str:
        return self._address


def master_address(use_ipaddr: AddrType | None, is_local: bool) -> str:
    if use_ipaddr is not None:
        return own_address(use_ipaddr)
    return loopback.LOOPBACK if is_local else socket.gethostname()


def _follow_rank_0(
    procs: ProcMesh, address: str, use_ipaddr: AddrType | None, is_local: bool
) -> str | _MasterAddress:
    """Returns `address`, or an actor to ask for it if rank 0 can move to another host."""
    if is_local or not procs._members.restartable:
        return address
    return procs.slice(**dict.fromkeys(procs.sizes, 0)).spawn(PREPARER, _MasterAddress, use_ipaddr)


def _current_address(master: _MasterAddress) -> str:
    # The report of the old rank 0's death can still be on its way here, and would fail one call.
    with suppress(SupervisionError):
        return master.address.call_one().get()
    return master.address.call_one().get()


class _VariableSetter(Actor):
    """This actor sets torchrun's variables in its proc.

    In a mesh whose procs restart it stays alive, so that a restarted proc gets them again.
    """

    def __init__(self, master: str | _MasterAddress, master_port: int, is_reserved: bool) -> None:
        master_addr = master if isinstance(master, str) else _current_address(master)
        set_variables(current_rank(), master_addr, master_port, is_reserved)

    @endpoint
    def confirm(self) -> None:
        if not this_proc()._members.restartable:
            context().actor_instance.stop()


def set_variables(point: Point, master_addr: str, master_port: int, is_reserved: bool) -> None:
    """Sets up this process. If `is_reserved`, rank 0 picked the port, and keeps it reserved."""
    env.export_mesh_rank(
        rank=point.rank,
        world_size=point.extent.nelements,
        local_world_size=point.extent.sizes[-1] if point.extent.sizes else 1,
        master_address=master_addr,
        master_port=master_port,
    )
    if master_addr == loopback.LOOPBACK:
        _confinement.confine_torch()
    else:
        _confinement.release_torch()
    if is_reserved and point.rank == 0:
        # A restarted rank 0 may find the port taken. Torch reports that, if it still is by then.
        with suppress(OSError):
            port_reservation.reserve(master_port)
    else:
        port_reservation.release()


def _share_our_loopback(loopback_ids: Iterable[str]) -> bool:
    return set(loopback_ids) == {loopback.interface_id()}


def check_arguments(
    master_addr: str | None, master_port: int | None, use_ipaddr: AddrType | None
) -> None:
    if (master_addr is None) != (master_port is None):
        raise AssertionError("give both master_addr and master_port, or neither")
    if master_addr is not None and not (isinstance(master_addr, str) and master_addr):
        raise ValueError(f"master_addr must be a host name or an address, not {master_addr!r}")
    port = str(master_port)
    if master_port is not None and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"master_port must be from 1 to 65535, not {master_port!r}")
    if use_ipaddr is not None and not isinstance(use_ipaddr, AddrType):
        raise TypeError(f"use_ipaddr must be a monarch.tools.network.AddrType, not {use_ipaddr!r}")
