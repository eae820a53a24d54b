"""This module starts, kills and stops the procs of one replica."""

import asyncio
import contextlib
import dataclasses
import functools
import time
from typing import Any

from monarch._runtime.code import record
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import ActorError, HostMesh, ProcMesh, SupervisionError
from monarch.ft._protocol import RankConfig, RankPorts
from monarch.ft._rank.actor import RankActor
from monarch.ft._supervisor.host_allocator import Slot

_PRELOAD = ["torch", "monarch.ft._rank.main"]
# A host that answers a probe within this time is preferred to a spare. One that is being replaced
# takes longer.
_PROBE_WAIT_S = 1


@functools.cache
def _code_of_the_run(preload: tuple[str, ...]) -> record.Code:
    """Pins the code once, since the supervisor's process serves only one run."""
    return record.begin_record(preload, is_for_replicas=True)


class ReplicaHandle:
    """A `ReplicaHandle` holds the procs of one replica, from their start until they are gone."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.procs: list[ProcMesh] = []
        self.ports: dict[int, RankPorts] = {}  # by rank
        #: Gets the cause when one of its procs dies.
        self.death: asyncio.Future[str] = asyncio.Future()
        self._slots: list[Slot] = []
        self._calls: list[asyncio.Future[Any]] = []  # asyncio does not keep them alive

    def start(self, slots: list[Slot], function: PickledValue, rank_config: RankConfig) -> None:
        """Spawns procs in each slot. Each gets `rank_config` with its own first rank and GPU."""
        self._slots = slots
        options = rank_config.options
        count = options.procs_per_host
        per_host = {"ranks": count} if count > 1 else None
        for number, slot in enumerate(slots):
            name = f"replica{self.index}.{number}" if len(slots) > 1 else f"replica{self.index}"
            host = slot.host.mesh._for_replicas(_code_of_the_run(tuple(options.preload)))
            procs = host.spawn_procs(per_host, name=name, preload=[*_PRELOAD, *options.preload])
            self.procs.append(procs)
            config = dataclasses.replace(
                rank_config, first_rank=number * count, first_gpu=slot.number * count
            )
            call = procs.spawn(name, RankActor).train.call(config, function).as_asyncio()
            call.add_done_callback(self._notice_death)
            self._calls.append(call)

    def _notice_death(self, call: asyncio.Future[Any]) -> None:
        if call.cancelled():
            return
        error = call.exception()
        if error and not self.death.done():
            self.death.set_result(str(error))

    @property
    def first_host(self) -> HostMesh:
        return self._slots[0].host.mesh

    def hold_out_hosts(self, seconds: float) -> None:
        """Keeps replicas from starting on its hosts for so long, once it has been released."""
        for slot in self._slots:
            slot.host.held_out_until = max(slot.host.held_out_until, time.monotonic() + seconds)

    def kill(self) -> None:
        for procs in self.procs:
            procs._kill()

    async def release(self) -> None:
        """Stops the procs, and frees their slots once their GPUs are free."""
        for stopping in [procs.stop() for procs in self.procs]:
            with contextlib.suppress(ActorError, SupervisionError):
                await stopping
        for slot in self._slots:
            slot.release()
        if probes := [slot.host.probe for slot in self._slots if slot.host.probe]:
            await asyncio.wait(probes, timeout=_PROBE_WAIT_S)
