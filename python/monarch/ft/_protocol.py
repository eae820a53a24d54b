"""This module declares the messages between the processes of a run.

Ranks call the endpoints of `SupervisorInterface`, and the supervisor answers with the `Order`s of
the native coordinator (cpp/monarch/quorum/messages.h). What is sent in each step is encoded
natively, and in a large run passes a relay. The supervisor tells the controller what has happened
through the methods of `MonitorInterface`.
"""

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from monarch._groups.store_actor import StoreActor
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Actor, Port, ProcMesh, endpoint
from monarch.ft._options import Options
from monarch.ft._results import Kind

#: The step of each call of `step.record`, and its pickled values.
Records = list[tuple[int, bytes]]
#: The fields of a native `Parcel`: the replica's id, its number, its encoded orders, the scope that
#: is abandoned, and whether it brings the task.
Parcel = tuple[int, int, bytes, int, bool]


def join_records(index: int, rank: int, records: Records) -> bytes:
    """Returns what a report carries. The supervisor joins those of all ranks end to end."""
    return pickle.dumps((index, rank, records)) if records else b""


def split_records(joined: bytes) -> Iterator[tuple[int, int, Records]]:
    """Yields the replica's index, the rank and the records of each rank that has any."""
    stream = io.BytesIO(joined)
    while stream.tell() < len(joined):
        yield pickle.load(stream)


@dataclass
class Route:
    """A `Route` says where a rank is to send its reports and heartbeats."""

    #: Routes may arrive out of order, and the one with the highest number holds.
    number: int
    #: Without one, they go to the supervisor.
    relay: Port[Any] | None


@dataclass
class RankPorts:
    """`RankPorts` are the channels on which one rank hears from the supervisor or from a relay."""

    #: For each parcel's number and orders, which the rank carries out one after the other. A task
    #: comes with the first order that names it.
    orders: Port[tuple[int, bytes, PickledValue | None]]
    #: For what must not wait behind the orders: an abandoned scope, or a route. None ends it.
    notices: Port[int | Route | None]


def deliver(
    parcels: list[Parcel], task: PickledValue | None, ports: Mapping[int, list[RankPorts]]
) -> None:
    """Sends each parcel to the ranks of its replica, if `ports` has that replica's id."""
    for replica_id, number, orders, abandoned_scope, brings_task in parcels:
        for each in ports.get(replica_id, ()):
            if abandoned_scope:
                each.notices.send(abandoned_scope)
            else:
                each.orders.send((number, orders, task if brings_task else None))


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

    def committed(self, until: int, members: list[int], records: bytes, when: float) -> None:
        """Hears that the steps before `until` count. `records` are for `split_records`."""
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
    async def feed_back(self, feedback: bytes) -> None:
        """Takes reports and heartbeats, from a rank or from a relay, as a native `Feedback`."""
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
