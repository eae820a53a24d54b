"""This module declares the messages between the processes of a run.

Ranks call the endpoints of `SupervisorInterface`, and the supervisor answers with the `Order`s of
the native coordinator (cpp/monarch/quorum/messages.h). It tells the controller what has happened
through the methods of `MonitorInterface`. What is sent in each step has only built-in types,
which are the quickest to pickle.
"""

from dataclasses import dataclass
from typing import Any

from monarch._groups.store_actor import StoreActor
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Actor, Port, ProcMesh, endpoint
from monarch.ft._options import Options
from monarch.ft._results import Kind

#: The step of each call of `step.record`, and its pickled values.
Records = list[tuple[int, bytes]]
#: What `Order.pack` gives and `Order.unpack` takes.
PackedOrder = Any


@dataclass
class RankPorts:
    """`RankPorts` are the channels on which one rank hears from the supervisor."""

    #: For orders, which the rank carries out one after the other. A task comes with the first
    #: order that names it.
    orders: Port[tuple[list[PackedOrder], PickledValue | None]]
    #: For each scope that is abandoned, which must not wait behind the orders. None ends it.
    abandoned_scopes: Port[int | None]


class MonitorInterface(Actor):
    """A `MonitorInterface` has the methods by which the controller follows a run.

    `RunMonitor` implements them, and the supervisor calls them through a `MonitorFeed`. Times are
    those of `time.monotonic` in the supervisor.
    """

    @endpoint
    def receive(self, chunk: bytes) -> None:
        """Takes the next bytes from the `MonitorFeed`."""
        raise NotImplementedError

    def replica_started(self, index: int, procs: list[ProcMesh]) -> None:
        raise NotImplementedError

    def replica_removed(self, index: int) -> None:
        raise NotImplementedError

    def replica_unschedulable(self, index: int, may_get_a_host: bool) -> None:
        raise NotImplementedError

    @endpoint
    def replica_returned(self, replica_id: int, value: Any) -> None:
        """Takes what the user's function has returned. Unlike the others, a rank calls it."""
        raise NotImplementedError

    def recorded(self, index: int, rank: int, records: Records) -> None:
        """Takes what a rank has recorded after the commit of its step."""
        raise NotImplementedError

    def committed(
        self, until: int, members: list[int], records: list[tuple[int, int, Records]], when: float
    ) -> None:
        """Hears that the steps before `until` count. `records` are by replica index and rank."""
        raise NotImplementedError

    def failed(self, kind: Kind, index: int | None, step: int, cause: str, when: float) -> None:
        """Hears of a failure. If it has cost no replica, it has no `index`."""
        raise NotImplementedError

    def rewound(self, step: int) -> None:
        """Hears that the run goes on from the checkpoint of that step, or from 0."""
        raise NotImplementedError

    def ended(self, step: int, finished: list[tuple[int, int]], error: str) -> None:
        """Hears the last message. `finished` has the index and id of each replica that returned."""
        raise NotImplementedError


class SupervisorInterface(StoreActor):
    """A `SupervisorInterface` has the endpoints that ranks call, beside those of their store.

    `Supervisor` implements them. Most go on to the method of the native `Coordinator` that has the
    same name, without "rank_", and cpp/monarch/quorum explains their arguments.
    """

    @endpoint
    async def submit(
        self, number: int, task: PickledValue, trained_steps: int, needs_audit: bool
    ) -> None:
        """Takes a task for a run on demand. Unlike the others, the controller calls it."""
        raise NotImplementedError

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
        """Hears that the rank has called `steps`, and waits for orders."""
        raise NotImplementedError

    @endpoint
    async def rank_report(
        self,
        replica_id: int,
        rank: int,
        order_id: int,
        failed: bool,
        finite: bool,
        text: str,
        count: float,
        step: int,
        digest: tuple[str, float],
        is_last: bool,
        lost_peer: int | None,
        records: Records,
    ) -> None:
        """Takes the answer to an order. `digest` comes with the seconds that it took."""
        raise NotImplementedError

    @endpoint
    async def rank_heartbeat(
        self, replica_id: int, rank: int, progress: int, waiting: bool, paused: bool, grace: float
    ) -> None:
        raise NotImplementedError

    @endpoint
    async def rank_recorded(self, replica_id: int, rank: int, records: Records) -> None:
        """Takes what the rank has recorded after the commit of its step."""
        raise NotImplementedError

    @endpoint
    async def rank_saved(self, replica_id: int, error: str) -> None:
        """Hears that a checkpoint is whole, or else why not."""
        raise NotImplementedError

    @endpoint
    async def rank_left(self, replica_id: int, rank: int, step: int) -> None:
        """Hears that the rank has left its loop early, by a `break` or by an exception."""
        raise NotImplementedError

    @endpoint
    async def rank_broke(self, replica_id: int, rank: int) -> None:
        """Hears that it was a `break`."""
        raise NotImplementedError

    @endpoint
    async def rank_returned(self, replica_id: int, rank: int) -> None:
        raise NotImplementedError

    @endpoint
    async def rank_raised(self, replica_id: int, cause: str, may_be_secondary: bool) -> None:
        """Hears of an exception, which a secondary one is if another rank's death has caused it."""
        raise NotImplementedError

    @endpoint
    async def rank_refused(self, replica_id: int, reason: str) -> None:
        """Hears of a `UsageError`, which ends the run because a replacement would meet it too."""
        raise NotImplementedError


@dataclass
class RankConfig:
    """A `RankConfig` is what the procs of one replica on one host are started with."""

    options: Options
    supervisor: SupervisorInterface
    monitor: MonitorInterface
    #: Names this life of the replica. Its replacement has the same `index` and another id.
    replica_id: int
    index: int
    heartbeat_interval: float
    first_rank: int
    first_gpu: int
