"""This module has the actor that runs the replicas of one run, in a proc of its own."""

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

from monarch._base.malloc import keep_some_free_memory
from monarch._native import Act, Coordinator, Dispatcher, Order, QuorumCause
from monarch._runtime.errors import describe
from monarch._runtime.serialization.pickling import PickledValue
from monarch._training.checkpoint.destinations import run_directory
from monarch._training.checkpoint.paths import location_of
from monarch.actor import MeshFailure, Port, concurrent_endpoint, context, endpoint
from monarch.ft._monitor_feed import MonitorFeed
from monarch.ft._options import Options
from monarch.ft._protocol import (
    MonitorInterface,
    RankConfig,
    RankPorts,
    Records,
    SupervisorInterface,
)
from monarch.ft._results import Kind
from monarch.ft._supervisor.host_allocator import HostAllocator, Slot
from monarch.ft._supervisor.replica_handle import ReplicaHandle
from monarch.ft._supervisor.routes import Routes

_SAVE_POLL_S = 0.05
# A timer is not set again to gain less than this.
_TIMER_SLACK_S = 0.01
# How much later than the errors that it causes in other ranks a death may be known.
_DEATH_LAG_S = 0.3

_FAILURE_KINDS: dict[QuorumCause, Kind] = {
    QuorumCause.STALLED: "stalled",
    QuorumCause.DIVERGED: "diverged",
    QuorumCause.LINK: "link",
    QuorumCause.NON_FINITE: "non_finite",
    QuorumCause.CHECKPOINT: "checkpoint",
}


@dataclass
class _Loss:
    """A `_Loss` says why a replica is torn down as a failure."""

    kind: Kind
    cause: str
    #: Whether it may only be the result of another rank's death, which is not known yet.
    may_be_secondary: bool = False


class Supervisor(SupervisorInterface):
    """The `Supervisor` tells the native `Coordinator` what happens, and carries out its orders.

    The coordinator makes all decisions. This actor starts and kills replicas, has `Routes` take
    orders to their ranks, serves their store and keeps the monitor in the controller informed.
    Messages from a replica that has been torn down are ignored.
    """

    def __init__(self, function: PickledValue, options: Options, monitor: MonitorInterface) -> None:
        super().__init__("replica")
        assert options.startup_timeout is not None
        keep_some_free_memory()
        self._function = function
        self._options = options
        self._monitor = monitor
        self._feed = MonitorFeed(monitor)
        self._coordinator = Coordinator(
            replicas=options.replicas,
            ranks=options.ranks,
            progress_timeout=options.progress_timeout,
            startup_timeout=options.startup_timeout,
            max_restarts=options.max_restarts,
            skip_non_finite=options.non_finite == "skip",
            checkpoints=options.checkpoint_dir is not None,
            checkpoint_every=options.checkpoint_every or 0,
            on_demand=options.on_demand,
            tasks_restore=options.tasks_restore,
        )
        self._dispatcher = Dispatcher(self._coordinator)
        self._allocator = HostAllocator(options)
        self._handles: dict[int, ReplicaHandle] = {}  # by the replica's id
        self._teardowns: dict[int, asyncio.Task[None]] = {}  # the last one of each index
        self._background: set[asyncio.Task[None]] = set()
        self._task: PickledValue | None = None  # the latest
        self._is_due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    # From the controller

    @endpoint
    async def begin(self, own_handle: SupervisorInterface) -> None:
        self._own_handle = own_handle
        self._routes = Routes(self._dispatcher, self._options, own_handle, self._in_background)
        folder = self._options.checkpoint_dir
        directory = folder and run_directory(location_of(folder), self._options.run_id)
        if directory and not await asyncio.to_thread(directory.lock):
            self._coordinator.fail(f"another run is using the checkpoint_dir {folder}")
        self._in_background(self._tick())

    @endpoint
    async def resize(self, replicas: int) -> None:
        self._allocator.resize(replicas)
        self._routes.resize(replicas)
        self._coordinator.resize(replicas)
        self._advance()

    @endpoint
    async def stop_training(self) -> None:
        self._coordinator.stop()
        self._advance()

    @endpoint
    async def fail(self, reason: str) -> None:
        self._coordinator.fail(reason)
        self._advance()

    @endpoint
    async def submit(
        self, number: int, task: PickledValue, trained_steps: int, needs_audit: bool
    ) -> None:
        self._task = task
        self._coordinator.submit(number, trained_steps, needs_audit)
        self._advance()

    @concurrent_endpoint
    async def save(self, done: Port[None]) -> None:
        """Has a checkpoint made soon, and sends to `done` when that is whole or has failed."""
        self._coordinator.save_soon()
        while self._coordinator.is_saving_soon():
            await asyncio.sleep(_SAVE_POLL_S)
        done.return_undeliverable = False
        done.send(None)

    # From ranks

    @endpoint
    async def rank_ready(
        self,
        replica_id: int,
        rank: int,
        ports: RankPorts,
        total: int,
        stride: int,
        backlog_max: int,
        description: str,
    ) -> None:
        if handle := self._handles.get(replica_id):
            handle.ports[rank] = ports
            if len(handle.ports) == self._options.ranks:
                self._routes.add(
                    replica_id, handle.index, [*handle.ports.values()], handle.first_host
                )
            self._coordinator.ready(replica_id, rank, total, stride, backlog_max, description)
            self._advance()

    @endpoint
    async def feed_back(self, feedback: bytes) -> None:
        self._dispatcher.receive(feedback)
        self._advance()

    @endpoint
    async def rank_recorded(self, replica_id: int, rank: int, records: Records) -> None:
        if handle := self._handles.get(replica_id):
            self._feed.send(MonitorInterface.recorded, handle.index, rank, records)

    @endpoint
    async def rank_saved(self, replica_id: int, error: str) -> None:
        if replica_id in self._handles:
            self._coordinator.saved(replica_id, error)
            self._advance()

    @endpoint
    async def rank_left(self, replica_id: int, rank: int, step: int) -> None:
        if replica_id in self._handles:
            self._coordinator.left(replica_id, rank, step)
            self._advance()

    @endpoint
    async def rank_broke(self, replica_id: int, rank: int) -> None:
        if replica_id in self._handles:
            self._coordinator.broke(replica_id, rank)
            self._advance()

    @endpoint
    async def rank_returned(self, replica_id: int, rank: int) -> None:
        if replica_id in self._handles:
            self._coordinator.returned(replica_id, rank)
            self._advance()

    @endpoint
    async def rank_raised(self, replica_id: int, cause: str, may_be_secondary: bool) -> None:
        if replica_id in self._handles:
            self._coordinator.died(replica_id)
            self._tear_down(replica_id, _Loss("raised", cause, may_be_secondary))
            self._advance()

    @endpoint
    async def rank_refused(self, replica_id: int, reason: str) -> None:
        if handle := self._handles.get(replica_id):
            self._coordinator.fail(f"replica {handle.index}: {reason}")
            self._advance()

    def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # the call that runs the replica fails too, which `_run_replica` notices

    def _monarch_before_stopping(self) -> None:
        """Kills the replicas, whose one call would otherwise outlast `stop_actor_timeout`."""
        self._coordinator.fail("the run was cut short, since its owner has ended")
        self._advance()

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task, whose exception fails this actor."""

        def check(task: asyncio.Task[None]) -> None:
            self._background.discard(task)
            if not task.cancelled() and (error := task.exception()):
                context().actor_instance.abort(describe(error))

        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(check)
        return task

    async def _tick(self) -> None:
        while True:
            self._timer = None
            self._advance()
            await self._is_due.wait()
            self._is_due.clear()

    def _advance(self) -> None:
        """Carries out the coordinator's new orders, and has this called again when it is due."""
        if dispatch := self._dispatcher.advance():
            for order in dispatch.orders:
                self._carry_out(order)
            self._routes.send(dispatch, self._task)
            if commit := dispatch.commit():
                self._feed.send(MonitorInterface.committed, *commit, time.monotonic())
        due = time.monotonic() + self._coordinator.seconds_until_due()
        if self._timer is None or due < self._timer.when() - _TIMER_SLACK_S:
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(due, self._is_due.set)

    def _carry_out(self, order: Order) -> None:
        match order.act:
            case Act.START:
                handle = self._handles[order.replica] = ReplicaHandle(order.replica_index)
                self._in_background(self._run_replica(order.replica, handle))
            case Act.EVICT:
                self._handles[order.replica].hold_out_hosts(order.hold_out)
                self._tear_down(order.replica, _Loss(_FAILURE_KINDS[order.cause], order.text))
            case Act.DISMISS:
                self._tear_down(order.replica)
            case Act.CLOSE:
                self._close_scope(order.scope)
            case Act.REWOUND:
                self._feed.send(MonitorInterface.rewound, order.step)
            case Act.NOTE:
                kind = _FAILURE_KINDS[order.cause]
                self._feed.send(MonitorInterface.failed, kind, None, order.step, order.text, 0)
            case Act.END:
                self._in_background(self._end(order.step, order.text))

    async def _run_replica(self, replica_id: int, handle: ReplicaHandle) -> None:
        """Starts the replica as soon as there are slots for it, and then waits for its death."""
        if teardown := self._teardowns.get(handle.index):
            await teardown
        slots = await self._wait_for_slots(replica_id, handle)
        if not slots:
            return
        rank_config = RankConfig(
            options=self._options,
            supervisor=self._own_handle,
            monitor=self._monitor,
            replica_id=replica_id,
            index=handle.index,
            heartbeat_interval=self._dispatcher.heartbeat_interval,
            first_rank=0,
            first_gpu=0,
        )
        handle.start(slots, self._function, rank_config)
        self._feed.send(MonitorInterface.replica_started, handle.index, handle.procs)
        cause = await handle.death
        if replica_id in self._handles and replica_id not in self._coordinator.finished():
            self._coordinator.died(replica_id)
            self._tear_down(replica_id, _Loss("died", cause))
            self._advance()

    async def _wait_for_slots(self, replica_id: int, handle: ReplicaHandle) -> list[Slot]:
        """Returns no slots if the replica is torn down meanwhile, or turns out unschedulable."""
        while replica_id in self._handles:
            if slots := self._allocator.allocate():
                return slots
            teardowns = [each for each in self._teardowns.values() if not each.done()]
            probes = self._allocator.probes()
            # While others train, the run must be able to end without this one.
            must_await_probes = probes and not any(other.procs for other in self._handles.values())
            if must_await_probes:
                self._allocator.end_hold_outs()
            if teardowns or must_await_probes:
                await asyncio.wait(teardowns + probes, return_when=asyncio.FIRST_COMPLETED)
                continue
            self._coordinator.cannot_start(replica_id)
            self._tear_down(replica_id)
            self._feed.send(MonitorInterface.replica_unschedulable, handle.index, bool(probes))
            self._advance()
            if probes:
                await asyncio.wait(probes, return_when=asyncio.FIRST_COMPLETED)
                self._coordinator.resize(self._allocator.replicas)  # which makes it try again
                self._advance()
        return []

    def _tear_down(self, replica_id: int, loss: _Loss | None = None) -> None:
        """Forgets a replica, and kills it in the background. Without `loss`, it has not failed.

        If the loss may be secondary, the kill waits a moment for the death that is the real cause.
        """
        handle = self._handles.pop(replica_id)
        self._routes.remove(replica_id)
        earlier = self._teardowns.get(handle.index)
        step, when = self._coordinator.trained_steps, time.monotonic()

        def announce(loss: _Loss) -> None:
            self._feed.send(
                MonitorInterface.failed, loss.kind, handle.index, step, loss.cause, when
            )

        async def kill_and_release() -> None:
            if loss and loss.may_be_secondary:
                await asyncio.wait([handle.death], timeout=_DEATH_LAG_S)
                announce(_Loss("died", handle.death.result()) if handle.death.done() else loss)
            handle.kill()
            self._close_scope(replica_id)  # that of its default group
            await handle.release()
            if earlier:
                await earlier

        self._feed.send(MonitorInterface.replica_removed, handle.index)
        if loss and not loss.may_be_secondary:
            announce(loss)
        self._teardowns[handle.index] = self._in_background(kill_and_release())

    async def _end(self, step: int, error: str) -> None:
        finished_ids = self._coordinator.finished()
        finished = [(self._handles[each].index, each) for each in finished_ids]
        for replica_id in self._handles.keys() - finished_ids:
            self._tear_down(replica_id)
        releases = [handle.release() for handle in self._handles.values()]
        await asyncio.gather(*self._teardowns.values(), *releases, self._routes.close())
        self._feed.send(MonitorInterface.ended, step, finished, error)
