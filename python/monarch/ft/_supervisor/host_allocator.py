"""This module decides which hosts, and which of their GPUs, each replica gets."""

import asyncio
import contextlib
import itertools
import math
import time
from dataclasses import dataclass, field

from monarch.actor import HostMesh, SupervisionError
from monarch.ft._options import Options

_PROBE_ATTEMPTS_MAX = 8
_HOLD_OUT_POLL_S = 1


@dataclass(eq=False)
class HostState:
    """A `HostState` says whether one host is usable, and which of its slots are taken."""

    mesh: HostMesh
    is_spare: bool
    is_lost: bool = False
    #: Runs after a replica has ended here, until the host is known to be well, replaced or lost.
    probe: "asyncio.Task[None] | None" = None
    taken_slots: set[int] = field(default_factory=set)
    #: Until this time of `time.monotonic`, its probe does not end, so nothing starts here.
    held_out_until: float = 0.0

    async def run_probe(self) -> None:
        """Tries several times, because a call also fails with a host that is then replaced."""
        for _ in range(_PROBE_ATTEMPTS_MAX):
            with contextlib.suppress(SupervisionError):
                await self.mesh.initialized
                break
        else:
            self.is_lost = True
        while not self.is_lost and (left_s := self.held_out_until - time.monotonic()) > 0:
            await asyncio.sleep(min(left_s, _HOLD_OUT_POLL_S))
        self.probe = None


@dataclass
class Slot:
    """A `Slot` is the space for one replica's procs on a host. Number 0 has the first GPUs."""

    host: HostState
    number: int

    def release(self) -> None:
        """Frees the slot. Nothing more starts on its host until a probe has found that well."""
        if self.host.probe is None:
            self.host.probe = asyncio.create_task(self.host.run_probe())
        self.host.taken_slots.remove(self.number)


class HostAllocator:
    """The `HostAllocator` hands out slots, on the emptiest hosts first and on spares last."""

    def __init__(self, options: Options) -> None:
        regulars, spares = options.single_hosts()
        self._hosts = [HostState(mesh, is_spare=mesh in spares) for mesh in (*regulars, *spares)]
        self._regular_count = len(regulars)
        self._hosts_per_replica = options.hosts_per_replica
        self._slots_per_host = 0
        self.resize(options.replicas)

    def resize(self, replicas: int) -> None:
        """Replicas share a host only if they must. A lost host adds no slots to the others."""
        self.replicas = replicas
        needed = replicas * self._hosts_per_replica
        if needed > self._slots_per_host * len(self._hosts):
            self._slots_per_host = math.ceil(needed / max(self._regular_count, 1))

    def probes(self) -> "list[asyncio.Task[None]]":
        return [host.probe for host in self._hosts if host.probe]

    def end_hold_outs(self) -> None:
        for host in self._hosts:
            host.held_out_until = 0.0

    def allocate(self) -> list[Slot]:
        """Returns the slots for one replica, or none if there are too few."""
        usable = (host for host in self._hosts if not (host.is_lost or host.probe))
        free = [host for host in usable if len(host.taken_slots) < self._slots_per_host]
        if len(free) < self._hosts_per_replica:
            return []
        free.sort(key=lambda host: (host.is_spare, len(host.taken_slots)))
        slots = []
        for host in free[: self._hosts_per_replica]:
            number = next(n for n in itertools.count() if n not in host.taken_slots)
            host.taken_slots.add(number)
            slots.append(Slot(host, number))
        return slots
