"""This module keeps some state equal on all replicas, through their deaths and replacements.

It is the layer below `Replica.steps`, and `monarch.parallel` uses it directly. It knows nothing of
models or samples: its user does the work of each attempt, and says what a commit changes.
"""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.distributed as dist

from monarch._groups.store_actor import ScopeClosed
from monarch._native import Act, Order
from monarch.ft._rank.cross_replica_group import CrossReplicaGroup
from monarch.ft._rank.recovery import RecoveryTransport
from monarch.ft._rank.state.replicated import Snapshot
from monarch.ft._rank.supervisor_client import NO_DIGEST, Report, SupervisorClient
from monarch.rdma import RDMATransferError

_DECISIONS = Act.COMMIT, Act.RETRY, Act.SKIP
# These bound the committed sums that a member keeps for a replica that heals. Past either bound,
# the members wait for it.
_BACKLOG_STEPS_MAX = 64
_BACKLOG_BYTES_MAX = 4 << 30


class Replicated(Protocol):
    """A `Replicated` is one rank's part of the state. All ranks of a replica get the same calls."""

    def snapshot(self) -> Snapshot:
        """Copies the state, for a replica that heals."""

    def restore(self, snapshot: Snapshot, step: int) -> None:
        """Takes a member's `snapshot` of that step."""

    def digest(self) -> tuple[str, float]:
        """Returns what is equal on all members, and the seconds that it took to compute."""

    def originate(self, lost_step: int) -> int:
        """Becomes the run's state, at its start or after the loss of all. Returns its step."""

    def save(self, step: int, on_done: Callable[[str], None]) -> None:
        """Begins a checkpoint, at whose end one rank calls `on_done` with the error or with ""."""


class Replication:
    """A `Replication` carries out the coordinator's orders on one rank.

    `next_work` gives those to train and to replay. All others, such as those to save or to serve a
    replica that heals, it carries out by itself.
    """

    _state: Replicated  # from `join` on

    def __init__(self, client: SupervisorClient, device: torch.device) -> None:
        self.client = client
        self.cross_group = CrossReplicaGroup(client, device)
        self._recovery = RecoveryTransport(client)
        self.has_joined = False
        #: Whether the user has left the loop early, and whether the run has ended it.
        self.has_left = self.is_finished = False

    def join(
        self, state: Replicated, total: int, stride: int, gradient_bytes: int, description: str
    ) -> None:
        """Tells the coordinator that this rank is ready. All must give the same `description`."""
        self._state = state
        self.has_joined = True
        backlog = max(min(_BACKLOG_BYTES_MAX // max(gradient_bytes, 1), _BACKLOG_STEPS_MAX), 2)
        client = self.client
        client.supervisor.rank_ready.broadcast(
            client.replica_id, client.rank, client.ports, total, stride, backlog, description
        )

    def next_work(self) -> Order | None:
        """Waits for an order to train or to replay. Returns None when the run is over."""
        while not self.is_finished:
            order = self.client.next_order()
            if order.act in (Act.TRAIN, Act.REPLAY):
                return order
            self._obey(order)
        return None

    def begin_attempt(self, order: Order) -> Report:
        """Begins to meet the other members, and returns the report to fill in."""
        self.cross_group.enter(order)
        return Report(digest=self._digest_for(order))

    def conclude(self, order: Order, report: Report, exchange: Callable[[], None]) -> Order:
        """Runs the attempt's collectives between the members, reports, and returns the decision.

        `exchange` may still change the report.
        """
        with self.client.waiting():
            try:
                exchange()
                self.cross_group.group()  # NCCL's results are void if it was aborted
            except dist.DistBackendError as error:
                report.failed = True
                report.text = str(error)
                self.cross_group.abort()
            self.client.report(order, report)
            return self._next_decision()

    @property
    def is_serving(self) -> bool:
        """Whether a replica heals from this one, and so needs what `publish` is given."""
        return self._recovery.is_open

    def publish(self, order: Order, entry: Callable[[], Snapshot] = dict) -> None:
        """Keeps what an attempt has changed, if a replica heals. Call it unless it is retried."""
        if self.is_serving:
            self._recovery.publish(order.step, entry())

    def fetch_missed(self, order: Order) -> Snapshot | None:
        """Returns what a member has published for an order to replay, or None if that is void."""
        entry = self._fetch(order, order.step)
        if entry is not None:
            self.client.report(order, Report())
        return entry if self._next_decision().act is Act.COMMIT else None

    def _next_decision(self) -> Order:
        while True:
            order = self.client.next_order()
            if order.act in _DECISIONS:
                return order
            self._obey(order)

    def _obey(self, order: Order) -> None:
        """Carries out an order that makes no step. Those that a `break` has overtaken lapse."""
        match order.act:
            case Act.LOAD if not self.has_left:
                self.client.report(order, Report(step=self._state.originate(order.step)))
            case Act.FETCH if not self.has_left:
                snapshot = self._fetch(order)
                if snapshot is not None:
                    self._state.restore(snapshot, order.step)
                    self.client.report(order, Report())
            case Act.SERVE:
                self._recovery.open(order.scope, self._state.snapshot())
            case Act.RELEASE:
                self._recovery.release(order.step)
            case Act.AUDIT:
                self.client.report(order, Report(digest=self._digest_for(order)))
            case Act.SAVE:
                self._state.save(order.step, self._report_saved)
            case Act.FINISH:
                self.is_finished = True

    def _digest_for(self, order: Order) -> tuple[str, float]:
        return self._state.digest() if order.digest else NO_DIGEST

    def _report_saved(self, error: str) -> None:
        self.client.supervisor.rank_saved.broadcast(self.client.replica_id, error)

    def _fetch(self, order: Order, *step: int) -> Snapshot | None:
        """Returns the state or the sums of a step. If it cannot, it reports that and gives None."""
        try:
            return self._recovery.fetch(order.scope, *step)
        except (ScopeClosed, RDMATransferError) as error:
            self.client.report(order, Report(failed=True, text=str(error)))
            return None
