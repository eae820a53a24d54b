"""This module gets orders to the ranks: directly in a small run, and through relays in a large one.

The replicas are divided into *sections* of neighbouring indices, each with one relay. While that
starts, and after it has died or fallen silent, the section's messages take the direct route.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from monarch._native import DIRECT, Dispatch, Dispatcher
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import ActorError, HostMesh, Port, ProcMesh, SupervisionError
from monarch.ft._options import Options
from monarch.ft._protocol import RankPorts, Route, SupervisorInterface, deliver
from monarch.ft._relay.actor import Attach, Detach, RelayActor, RelayConfig, RelayMessage

_RESTART_DELAY_S = 1


@dataclass
class _Relay:
    """A `_Relay` is the supervisor's record of one that is at work."""

    id: int
    port: Port[RelayMessage]
    is_lost: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Section:
    """A `_Section` has a host of each of its replicas that is ready, by the replica's id."""

    hosts: dict[int, HostMesh] = field(default_factory=dict)
    relay: _Relay | None = None
    keeper: asyncio.Task[None] | None = None


class Routes:
    """`Routes` sends what the native `Dispatcher` packs, and keeps the relays running."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        options: Options,
        supervisor: SupervisorInterface,
        in_background: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._dispatcher = dispatcher
        self._options = options
        self._supervisor = supervisor
        self._in_background = in_background
        self._ports: dict[int, list[RankPorts]] = {}  # by the replica's id
        self._sections: dict[int, _Section] = {}
        self._section_of: dict[int, _Section] = {}  # by the replica's id
        self._relays: dict[int, _Relay] = {}
        self._numbers = itertools.count(1)  # of relays and routes alike
        self._replicas = options.replicas
        self._task: PickledValue | None = None  # the last that an order has named

    def add(self, replica_id: int, index: int, ports: list[RankPorts], host: HostMesh) -> None:
        """Takes a replica whose ranks are all ready."""
        self._ports[replica_id] = ports
        replicas_per_section = max(self._options.ranks_per_relay // self._options.ranks, 1)
        section = self._sections.setdefault(index // replicas_per_section, _Section())
        section.hosts[replica_id] = host
        self._section_of[replica_id] = section
        if section.relay:
            self._attach(replica_id, section.relay)
        self._tend(section)

    def remove(self, replica_id: int) -> None:
        self._dispatcher.forget(replica_id)
        if section := self._section_of.pop(replica_id, None):
            del self._ports[replica_id], section.hosts[replica_id]
            if section.relay:
                section.relay.port.send(Detach(replica_id))

    def resize(self, replicas: int) -> None:
        self._replicas = replicas
        for section in self._sections.values():
            self._tend(section)

    def send(self, dispatch: Dispatch, latest_task: PickledValue | None) -> None:
        if dispatch.names_a_new_task:
            self._task = latest_task
        deliver(dispatch.direct_parcels(), self._task, self._ports)
        for relay_id, parcels, brings_task in dispatch.relayed_parcels():
            # If the relay has been lost since, they are among those that were sent again.
            if relay := self._relays.get(relay_id):
                relay.port.send((parcels, self._task if brings_task else None))
        for relay_id in dispatch.silent_relays:
            self._relays[relay_id].is_lost.set()

    async def close(self) -> None:
        """Returns when the relays' procs are gone. No replica may be added after it."""
        keepers = [each.keeper for each in self._sections.values() if each.keeper]
        self._sections.clear()
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)

    def _tend(self, section: _Section) -> None:
        is_large = self._replicas * self._options.ranks > self._options.direct_ranks_max
        if is_large and not section.keeper:
            section.keeper = self._in_background(self._keep_relay(section))

    async def _keep_relay(self, section: _Section) -> None:
        """Runs one relay after another for the section, each on the next of its hosts."""
        tries = 0
        while section.hosts:
            hosts = list(section.hosts.values())
            await self._run_relay(section, hosts[tries % len(hosts)])
            tries += 1
            await asyncio.sleep(_RESTART_DELAY_S)
        section.keeper = None

    async def _run_relay(self, section: _Section, host: HostMesh) -> None:
        relay_id = next(self._numbers)
        intervals = self._dispatcher.heartbeat_interval, self._dispatcher.relay_interval
        config = RelayConfig(relay_id, self._options.ranks, *intervals)
        procs = None
        try:
            with contextlib.suppress(ActorError, SupervisionError, asyncio.TimeoutError):
                procs = host.spawn_procs(name=f"relay{relay_id}")
                actor = procs.spawn("relay", RelayActor, config, self._supervisor)
                opening = actor.port.call_one().as_asyncio()
                port = await asyncio.wait_for(opening, self._options.startup_timeout)
                await self._use(section, _Relay(relay_id, port), actor.run.call_one().as_asyncio())
        finally:
            if procs is not None:
                await self._stop(procs)

    async def _use(self, section: _Section, relay: _Relay, death: asyncio.Future[None]) -> None:
        """Routes the section through the relay, until that dies or falls silent."""
        section.relay = self._relays[relay.id] = relay
        self._dispatcher.open_relay(relay.id)
        for replica_id in section.hosts:
            self._attach(replica_id, relay)
        death.add_done_callback(lambda call: _notice_death(call, relay))
        try:
            await relay.is_lost.wait()
        finally:
            section.relay = None
            del self._relays[relay.id]
            self._dispatcher.close_relay(relay.id)
        for replica_id in section.hosts:
            route = Route(next(self._numbers), None)
            for ports in self._ports[replica_id]:
                ports.notices.send(route)
            self._reroute(replica_id, DIRECT)

    def _attach(self, replica_id: int, relay: _Relay) -> None:
        relay.port.send(Attach(replica_id, self._ports[replica_id], next(self._numbers)))
        self._reroute(replica_id, relay.id)

    def _reroute(self, replica_id: int, relay_id: int) -> None:
        self.send(self._dispatcher.route(replica_id, relay_id), self._task)

    async def _stop(self, procs: ProcMesh) -> None:
        procs._kill()
        with contextlib.suppress(ActorError, SupervisionError):
            await procs.stop()


def _notice_death(call: asyncio.Future[None], relay: _Relay) -> None:
    if not call.cancelled():
        call.exception()  # or asyncio would log it
    relay.is_lost.set()
