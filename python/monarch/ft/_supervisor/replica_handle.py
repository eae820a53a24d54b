"""The procs of one replica, from their start until they are gone."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import Callable
from typing import Any

from monarch._runtime import process
from monarch._runtime.code import record
from monarch._runtime.serialization.pickling import Sealed
from monarch.actor import Actor, ActorError, Port, ProcMesh, SupervisionError, endpoint
from monarch.ft._options import Options
from monarch.ft._protocol import RankConfig
from monarch.ft._supervisor.placement import Seats

_PRELOAD = ["torch", "monarch.ft._rank.main"]
# A host that answers by then is preferred to a spare. One that is being replaced takes longer.
_PROBE_WAIT_S = 1


class ReplicaRank(Actor):
    @endpoint
    def train(self, rank_config: RankConfig, function: Sealed) -> None:
        from monarch.ft._rank import main

        main.main(rank_config, function)


@functools.cache
def _code_of_the_run(preload: tuple[str, ...]) -> record.Code:
    """The supervisor's process serves one run, which begins with its first replica."""
    return record.keep(preload, is_for_replicas=True)


class ReplicaHandle:
    def __init__(self, index: int, ranks: int) -> None:
        self.index = index
        self.procs: list[ProcMesh] = []
        self.ports: dict[int, tuple[Port[Any], Port[Any]]] = {}  # by rank: orders, and alarms
        self.records: list[list[tuple[int, bytes]]] = [[] for _ in range(ranks)]  # not committed
        self.death: asyncio.Future[str] = asyncio.Future()
        self._seats: Seats = []
        self._calls: list[asyncio.Future[Any]] = []

    def start(
        self,
        seats: Seats,
        options: Options,
        function: Sealed,
        rank_config: Callable[..., RankConfig],
    ) -> None:
        self._seats = seats
        count = options.procs_per_host
        for number, (host, seat) in enumerate(seats):
            name = f"replica{self.index}" + (f".{number}" if len(seats) > 1 else "")
            per_host = {"ranks": count} if count > 1 else None
            procs = host.mesh._for_replicas(_code_of_the_run(tuple(options.preload))).spawn_procs(
                per_host, name=name, preload=[*_PRELOAD, *options.preload]
            )
            self.procs.append(procs)
            own = rank_config(first_rank=number * count, first_gpu=seat * count)
            self._calls.append(
                procs.spawn(name, ReplicaRank).train.call(own, function).as_asyncio()
            )
            self._calls[-1].add_done_callback(self._notice_death)

    def _notice_death(self, call: asyncio.Future[Any]) -> None:
        if not call.cancelled() and (error := call.exception()) and not self.death.done():
            self.death.set_result(str(error))

    def kill(self) -> None:
        for procs in self.procs:
            process.current().runtime.signal_procs(procs._members.procs(), signal.SIGKILL)

    async def clear_away(self) -> None:
        """Afterwards its GPUs are free."""
        for stopping in [procs.stop() for procs in self.procs]:
            with contextlib.suppress(ActorError, SupervisionError):
                await stopping
        for host, seat in self._seats:
            host.probe = host.probe or asyncio.create_task(host.check())
            host.taken.remove(seat)
        if probes := [host.probe for host, _ in self._seats if host.probe]:
            await asyncio.wait(probes, timeout=_PROBE_WAIT_S)
