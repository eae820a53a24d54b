"""Which host, and which of its GPUs, each replica gets."""

import itertools
import math
from dataclasses import dataclass, field

from monarch.actor import HostMesh, Point, this_host
from monarch.ft._options import Options


@dataclass(eq=False)
class Host:
    mesh: HostMesh
    is_spare: bool
    is_lost: bool = False
    #: A seat is room for one replica's procs. The first takes the first GPUs, and so on.
    taken: set[int] = field(default_factory=set)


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
        seats = replicas * self._hosts_per_replica
        if seats > self._seats_per_host * len(self._hosts):
            self._seats_per_host = math.ceil(seats / max(self._regulars, 1))

    def take(self) -> Seats:
        """Empty if there is no room."""
        free = [h for h in self._hosts if not h.is_lost and len(h.taken) < self._seats_per_host]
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
