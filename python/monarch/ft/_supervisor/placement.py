"""Which host, and which of its GPUs, each replica gets."""

import asyncio
import contextlib
import itertools
import math
from dataclasses import dataclass, field

from monarch.actor import HostMesh, Point, SupervisionError, this_host
from monarch.ft._options import Options

_PROBES_MAX = 8


@dataclass(eq=False)
class Host:
    mesh: HostMesh
    is_spare: bool
    is_lost: bool = False
    #: After a replica has ended here: until it is known to be well, replaced or lost.
    probe: "asyncio.Task[None] | None" = None
    #: A seat is room for one replica's procs. The first takes the first GPUs, and so on.
    taken: set[int] = field(default_factory=set)

    async def check(self) -> None:
        """A probe also fails with a host that is then replaced, so one failure says little."""
        for _ in range(_PROBES_MAX):
            with contextlib.suppress(SupervisionError):
                await self.mesh.initialized
                break
        else:
            self.is_lost = True
        self.probe = None


Seats = list[tuple[Host, int]]


class Placement:
    def __init__(self, options: Options) -> None:
        meshes = _each(this_host() if options.hosts is None else options.hosts)
        if isinstance(options.spares, HostMesh):
            spares = _each(options.spares)
        else:
            spares = meshes[len(meshes) - options.spares :]
        self._hosts = [Host(mesh, False) for mesh in meshes if mesh not in spares]
        self._hosts_per_replica, self._regulars = options.hosts_per_replica, len(self._hosts)
        self._hosts += [Host(mesh, True) for mesh in spares]
        self._seats_per_host = 0
        self.resize(options.replicas)

    def resize(self, replicas: int) -> None:
        """Replicas share a host only if they must. A loss does not crowd the others."""
        self.replicas = replicas
        seats = replicas * self._hosts_per_replica
        if seats > self._seats_per_host * len(self._hosts):
            self._seats_per_host = math.ceil(seats / max(self._regulars, 1))

    def probes(self) -> "list[asyncio.Task[None]]":
        return [host.probe for host in self._hosts if host.probe]

    def take(self) -> Seats:
        """Empty if there is no room."""
        well = (host for host in self._hosts if not (host.is_lost or host.probe))
        free = [host for host in well if len(host.taken) < self._seats_per_host]
        if len(free) < self._hosts_per_replica:
            return []
        free.sort(key=lambda host: (host.is_spare, len(host.taken)))
        seats = []
        for host in free[: self._hosts_per_replica]:
            seats.append((host, next(n for n in itertools.count() if n not in host.taken)))
            host.taken.add(seats[-1][1])
        return seats


def _each(hosts: HostMesh) -> list[HostMesh]:
    points = (Point(rank, hosts.extent) for rank in range(len(hosts)))
    return [hosts.slice(**point) if point else hosts for point in points]
