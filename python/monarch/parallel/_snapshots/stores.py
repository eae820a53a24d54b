"""This module keeps a store running on each host, and tells the coordinator how they are."""

import contextlib
from typing import Any

from monarch import ft
from monarch._base.say import say
from monarch._native import ElasticCoordinator, Health, Instruction
from monarch._training.snapshot_store import SnapshotStore, StoreMemory
from monarch.actor import Future, HostMesh, ProcMesh, SupervisionError
from monarch.parallel._snapshots.liveness import Liveness
from monarch.parallel._snapshots.rank_procs import kill

# A probe also fails with a host that is then replaced, so a host is gone only after so many.
_FAILURES_MAX = 8


class Host:
    """A `Host` probes one host, starts a store there, and does both again when that store fails."""

    store: SnapshotStore  # while its health is `STARTING` or `UP`

    def __init__(self, index: int, mesh: HostMesh, options: ft.Options) -> None:
        self.index = index
        self.mesh = mesh
        self._options = options
        self.health = Health.UNKNOWN
        self.procs: ProcMesh | None = None
        self._probe = mesh.initialized
        self._failures = 0  # in a row

    @property
    def memory(self) -> StoreMemory:
        return self.liveness.answer or StoreMemory()

    def has(self, store: SnapshotStore) -> bool:
        return self.health is Health.UP and self.store is store

    def poll(self) -> None:
        try:
            if self.health is Health.UNKNOWN:
                self._start_if_probed()
            elif self.health is not Health.GONE:
                self._check_store()
        except SupervisionError as error:
            if self.health is Health.UP:
                cause = str(error).partition("\n")[0]
                say(f"the snapshots on host {self.index} were lost: {cause}", "monarch.parallel")
            self.end()
            self._failures += 1
            self.health = Health.GONE if self._failures == _FAILURES_MAX else Health.UNKNOWN
            self._probe = self.mesh.initialized

    def end(self) -> Future[None] | None:
        procs, self.procs = self.procs, None
        return None if procs is None else kill(procs)

    def _start_if_probed(self) -> None:
        if not self._probe.done():
            return
        self._probe.get()
        self.procs = self.mesh.spawn_procs(name="snapshots")
        self.store = store = self.procs.spawn("snapshots", SnapshotStore)
        self._death = store.watch.call_one()
        self.liveness = Liveness(lambda: store.ping.call_one())
        self.health = Health.STARTING

    def _check_store(self) -> None:
        if self._death.done():
            self._death.get()
        is_up = self.health is Health.UP
        limit = self._options.progress_timeout if is_up else self._options.startup_timeout
        if limit and self.liveness.poll() > limit:
            raise SupervisionError(f"their proc did not answer for {limit:g} s")
        if self.liveness.answer:
            self.health = Health.UP
            self._failures = 0


class Stores:
    """`Stores` has a `Host` for each of the trainer's, and carries out the copies between them."""

    def __init__(self, options: ft.Options, coordinator: ElasticCoordinator, patience: float):
        regulars, spares = options.single_hosts()
        self.hosts = [Host(n, mesh, options) for n, mesh in enumerate([*regulars, *spares])]
        self._procs_per_host = options.procs_per_host
        self._coordinator = coordinator
        self._patience = patience
        self._copies: list[tuple[Instruction, Future[float]]] = []
        #: How many machines share the work of copying. Hosts may be on one machine.
        self.machines = 1

    def poll(self) -> None:
        for host in self.hosts:
            before = host.health
            host.poll()
            if host.health is not before:
                self._coordinator.set_health(host.index, host.health)
                self._copies = [each for each in self._copies if each[0].receiver != host.index]
        for copy in [each for each in self._copies if each[1].done()]:
            self._copies.remove(copy)
            order, future = copy
            succeeded = future.exception() is None
            self._coordinator.copied(
                order, succeeded, future.get() / self.machines if succeeded else 0
            )

    def up(self) -> list[Host]:
        return [host for host in self.hosts if host.health is Health.UP]

    def ranks_of(self, part: int) -> range:
        return range(part * self._procs_per_host, (part + 1) * self._procs_per_host)

    def copy(self, order: Instruction) -> None:
        source, target = self.hosts[order.sender].store, self.hosts[order.receiver].store
        ranks = self.ranks_of(order.part)
        try:
            future = target.fetch.call_one(order.snapshot, ranks, source, self._patience)
        except SupervisionError:
            self._coordinator.copied(order, False, 0)
        else:
            self._copies.append((order, future))

    def drop(self, snapshot: int, kept: list[int]) -> None:
        for host in self.up():
            with contextlib.suppress(SupervisionError):  # the next poll will see that
                host.store.drop.call_one(snapshot, kept)

    def end(self) -> list[Future[Any]]:
        return [*filter(None, (host.end() for host in self.hosts))]
