"""Tells the native coordinator what happens, and carries out its orders."""

import asyncio
import contextlib
import fcntl
import functools
import os
import time
from collections.abc import Coroutine
from typing import Any

from monarch._groups.scoped_store import ScopeClosed, ScopedStore
from monarch._native import Coordinator
from monarch._runtime.errors import describe
from monarch._runtime.serialization.pickling import Sealed
from monarch.actor import Actor, MeshFailure, Port, concurrent_endpoint, context, endpoint
from monarch.ft._options import Options
from monarch.ft._protocol import Order, RankConfig
from monarch.ft._supervisor.placement import Placement
from monarch.ft._supervisor.replica_handle import ReplicaHandle

_TICK_S_MAX = 0.05
# How much later than the errors that it causes in other ranks a death may be known.
_DEATH_LAG_S = 0.3
# How long the supervisor of a controller that was killed may still hold the folder.
_LOCK_WAIT_S = 5


class Supervisor(Actor):
    def __init__(self, function: Sealed, options: Options, monitor: Any) -> None:
        assert options.startup_timeout is not None
        self._function, self._options, self._monitor = function, options, monitor
        self._coordinator = Coordinator(
            replicas=options.replicas,
            ranks=options.ranks,
            progress_timeout=options.progress_timeout,
            startup_timeout=options.startup_timeout,
            max_restarts=options.max_restarts,
            skip_non_finite=options.non_finite == "skip",
            checkpoints=options.checkpoint_dir is not None,
            checkpoint_every=options.checkpoint_every or 0,
        )
        self._store, self._placement = ScopedStore(), Placement(options)
        self._handles: dict[int, ReplicaHandle] = {}
        self._burials: dict[int, asyncio.Task[None]] = {}  # the last of each index
        self._tasks: set[asyncio.Task[None]] = set()
        self._news: list[tuple[Any, ...]] = []

    @endpoint
    async def begin(self, itself: "Supervisor") -> None:
        self._rank_config = functools.partial(RankConfig, self._options, itself, self._monitor)
        if (folder := self._options.checkpoint_dir) and not await _lock(folder):
            self._coordinator.fail(f"another run is using the checkpoint_dir {folder}")
        self._in_background(self._tick())

    @endpoint
    async def command(self, name: str, *arguments: Any) -> None:
        if name == "resize":
            self._placement.resize(*arguments)
        getattr(self._coordinator, name)(*arguments)
        self._advance()

    @endpoint
    async def hear(self, replica_id: int, rank: int, name: str, *arguments: Any) -> None:
        """From a rank. Most messages are methods of the coordinator."""
        if (handle := self._handles.get(replica_id)) is None:
            return
        if name == "ready":
            ports: tuple[Port[Any], Port[Any]] = arguments[0]
            ports[0].return_undeliverable = ports[1].return_undeliverable = False
            handle.ports[rank] = ports
            self._coordinator.ready(replica_id, rank, *arguments[1:])
        elif name == "report":
            handle.records[rank] = arguments[0]
            self._coordinator.report(replica_id, rank, *arguments[1:])
        elif name == "recorded":
            self._news.append(("recorded", handle.index, rank, *arguments))
        elif name == "saved":
            self._coordinator.saved(replica_id, *arguments)
        elif name == "raised":
            self._coordinator.died(replica_id)
            self._bury(replica_id, "raised", *arguments)
        elif name == "refused":
            self._coordinator.fail(f"replica {handle.index}: {arguments[0]}")
        else:
            getattr(self._coordinator, name)(replica_id, rank, *arguments)
        if name != "pulse":
            self._advance()

    @concurrent_endpoint
    async def save(self, port: Port[None]) -> None:
        self._coordinator.save_soon()
        while self._coordinator.is_saving_soon():
            await asyncio.sleep(_TICK_S_MAX)
        port.return_undeliverable = False
        port.send(None)

    @concurrent_endpoint
    async def store(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._store, method)(*arguments)
        except ScopeClosed as closed:
            return closed

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # the call that runs the replica fails too

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def check(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                context().actor_instance.abort(describe(error))

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(check)
        return task

    async def _tick(self) -> None:
        while True:
            self._advance()
            await asyncio.sleep(min(self._coordinator.pulse_interval, _TICK_S_MAX))

    def _advance(self) -> None:
        mail: dict[int, list[dict[str, Any]]] = {}
        members, until = [], 0
        for fields in self._coordinator.advance():
            order = Order(**fields)
            handle = self._handles.get(order.replica)
            if order.act == "committed" and handle:
                members.append(handle.index)
                until = order.until
                self._news += (
                    ("recorded", handle.index, *r) for r in enumerate(handle.records) if r[1]
                )
            elif order.act == "abandon" and handle:
                for _, alarms in handle.ports.values():
                    alarms.send(order.scope)
            elif not self._carry_out(order):
                mail.setdefault(order.replica, []).append(fields)
        for replica_id, batch in mail.items():
            for orders, _ in (
                self._handles[replica_id].ports.values() if replica_id in self._handles else ()
            ):
                orders.send(batch)
        if members:
            self._news.append(("committed", until, members, time.monotonic()))
        if self._news:
            self._monitor.hear.broadcast(self._news)
            self._news = []

    def _carry_out(self, order: Order) -> bool:
        """False if it is for the ranks."""
        if order.act == "start":
            self._handles[order.replica] = ReplicaHandle(order.replica_index, self._options.ranks)
            self._in_background(self._live(order.replica, self._handles[order.replica]))
        elif order.act in ("evict", "dismiss"):
            self._bury(order.replica, order.cause, order.text)
        elif order.act == "close":
            self._store.close(order.scope)
        elif order.act == "rewound":
            self._news.append(("rewound", order.step))
        elif order.act == "note":
            self._news.append(("failed", order.cause, None, order.step, order.text, 0))
        elif order.act == "end":
            self._in_background(self._end(order.step, order.text))
        else:
            return False
        return True

    async def _live(self, replica_id: int, handle: ReplicaHandle) -> None:
        if burial := self._burials.get(handle.index):
            await burial
        while replica_id in self._handles and not (seats := self._placement.take()):
            burials = [each for each in self._burials.values() if not each.done()]
            probes = self._placement.probes()
            # While others train, the run must be able to end without this one.
            is_needed = probes and not any(other.procs for other in self._handles.values())
            if not (burials or is_needed):
                self._coordinator.cannot_start(replica_id)
                self._bury(replica_id, "", "")
                self._news.append(("homeless", handle.index, bool(probes)))
                if probes:
                    await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)
                    self._coordinator.resize(self._placement.replicas)  # which tries again
                return
            await asyncio.wait(burials + probes, return_when=asyncio.FIRST_COMPLETED)
        if replica_id not in self._handles:
            return
        rank_config = functools.partial(
            self._rank_config, replica_id, handle.index, self._coordinator.pulse_interval
        )
        handle.start(seats, self._options, self._function, rank_config)
        self._news.append(("started", handle.index, handle.procs))
        cause = await handle.death
        if replica_id in self._handles and replica_id not in self._coordinator.finished():
            self._coordinator.died(replica_id)
            self._bury(replica_id, "died", cause)
            self._advance()

    def _bury(self, replica_id: int, kind: str, cause: str, may_be_echo: bool = False) -> None:
        """Without a `kind`, it has not failed. An echo is what another rank's death causes."""
        handle = self._handles.pop(replica_id)
        failure = [kind, handle.index, self._coordinator.step, cause, time.monotonic()]
        earlier = self._burials.get(handle.index)
        self._news.append(("gone", handle.index))
        if kind and not may_be_echo:
            self._news.append(("failed", *failure))

        async def bury() -> None:
            if may_be_echo:
                await asyncio.wait([handle.death], timeout=_DEATH_LAG_S)
                if handle.death.done():
                    failure[0], failure[3] = "died", handle.death.result()
                self._news.append(("failed", *failure))
            handle.kill()
            self._store.close(replica_id)
            await handle.clear_away()
            if earlier:
                await earlier

        self._burials[handle.index] = self._in_background(bury())

    async def _end(self, step: int, error: str) -> None:
        finished = [(self._handles[each].index, each) for each in self._coordinator.finished()]
        for replica_id in self._handles.keys() - self._coordinator.finished():
            self._bury(replica_id, "", "")
        await asyncio.gather(
            *self._burials.values(), *map(ReplicaHandle.clear_away, self._handles.values())
        )
        self._news.append(("ended", step, finished, error))
        self._advance()


async def _lock(folder: str | os.PathLike[str]) -> bool:
    """Until this process ends. If only the hosts have the folder, then it is theirs to guard."""
    with contextlib.suppress(OSError):
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(os.path.join(folder, ".lock"), os.O_RDWR | os.O_CREAT, 0o666)
        deadline = time.monotonic() + _LOCK_WAIT_S
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            await asyncio.sleep(_TICK_S_MAX)
        return False
    return True
