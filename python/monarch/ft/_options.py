"""This module has the options of a run, and checks them."""

import math
import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from monarch._base.checks import check_int, check_positive
from monarch._base.errors import UsageError
from monarch.actor import HostMesh, Point, this_host

REPLICAS_MAX = 4096


@dataclass(frozen=True)
class DiLoCo:
    """With `DiLoCo`, replicas train alone for `every` steps.

    Nesterov SGD then applies their average change.
    """

    every: int
    lr: float = 0.7
    momentum: float = 0.9

    def __post_init__(self) -> None:
        check_int("every", self.every)
        check_positive("lr", self.lr)
        if not 0 <= self.momentum < 1:
            raise UsageError(f"momentum must be from 0 to below 1, not {self.momentum!r}")


class LocalSGD(DiLoCo):
    """With `LocalSGD`, replicas train alone for `every` steps and then average their weights."""

    def __init__(self, every: int) -> None:
        super().__init__(every, lr=1.0, momentum=0.0)


@dataclass
class Options:
    """`Options` holds the arguments of `run` and `start`."""

    replicas: int
    _: KW_ONLY
    hosts: HostMesh | None = None
    hosts_per_replica: int = 1
    per_host: Mapping[str, int] | None = None
    spares: HostMesh | int = 0
    device: Literal["auto", "cpu"] = "auto"
    preload: Sequence[str] = ()
    progress_timeout: float = 60
    startup_timeout: float | None = None
    max_restarts: int = 5
    non_finite: Literal["raise", "skip"] = "raise"
    checkpoint_dir: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    keep: int = 3
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex, init=False)
    #: Seeds the global generators of every rank, until `train` seeds them.
    seed: int = field(default=0, init=False)
    #: `monarch.parallel` sets these two. The native `Policy` explains them.
    on_demand: bool = field(default=False, init=False)
    tasks_restore: bool = field(default=False, init=False)
    #: A run with more ranks than the first has a relay for as many as the second.
    direct_ranks_max: int = field(default=64, init=False)
    ranks_per_relay: int = field(default=512, init=False)

    def __post_init__(self) -> None:
        check_int("replicas", self.replicas, most=REPLICAS_MAX)
        check_int("max_restarts", self.max_restarts, 0, 2**31)
        check_int("keep", self.keep)
        check_positive("progress_timeout", self.progress_timeout, 0.1)
        if self.startup_timeout is None:
            self.startup_timeout = 10 * self.progress_timeout
        check_positive("startup_timeout", self.startup_timeout, self.progress_timeout)
        if self.non_finite not in ("raise", "skip"):
            raise UsageError(f'non_finite must be "raise" or "skip", not {self.non_finite!r}')
        if self.device not in ("auto", "cpu"):
            raise UsageError(f'device must be "auto" or "cpu", not {self.device!r}')
        if isinstance(self.preload, str):
            raise UsageError(f"preload takes a list of modules, such as [{self.preload!r}]")
        if self.checkpoint_dir is not None and not os.fspath(self.checkpoint_dir):
            raise UsageError("checkpoint_dir is empty: give a folder, or None")
        if self.checkpoint_every is not None:
            check_int("checkpoint_every", self.checkpoint_every)
            if self.checkpoint_dir is None:
                raise UsageError("checkpoint_every needs a checkpoint_dir")
        self._check_hosts()

    def _check_hosts(self) -> None:
        if not isinstance(self.hosts, HostMesh | None):
            raise UsageError(f"hosts must be a HostMesh, not {self.hosts!r}")
        if not isinstance(self.per_host, Mapping | None):
            raise UsageError(
                f'per_host maps labels to sizes, like {{"gpus": 8}}: {self.per_host!r}'
            )
        for label, size in (self.per_host or {}).items():
            check_int(f"per_host[{label!r}]", size)
        check_int("the number of procs on a host", self.procs_per_host, most=1024)
        count = 1 if self.hosts is None else len(self.hosts)
        if not isinstance(self.spares, HostMesh):
            count -= check_int("spares, as a part of hosts,", self.spares, 0, count - 1)
        if check_int("hosts_per_replica", self.hosts_per_replica) > count:
            raise UsageError(
                f"hosts_per_replica is {self.hosts_per_replica}, of {count} that are not spares"
            )

    def single_hosts(self) -> tuple[list[HostMesh], list[HostMesh]]:
        """Returns a mesh for each host that is no spare, and one for each spare."""
        meshes = _single_hosts(this_host() if self.hosts is None else self.hosts)
        if isinstance(self.spares, HostMesh):
            spares = _single_hosts(self.spares)
        else:
            spares = meshes[len(meshes) - self.spares :]
        return [mesh for mesh in meshes if mesh not in spares], spares

    @property
    def procs_per_host(self) -> int:
        return math.prod((self.per_host or {}).values())

    @property
    def ranks(self) -> int:
        return self.hosts_per_replica * self.procs_per_host


def _single_hosts(hosts: HostMesh) -> list[HostMesh]:
    points = (Point(rank, hosts.extent) for rank in range(len(hosts)))
    return [hosts.slice(**point) if point else hosts for point in points]
