"""This module keeps some state equal on all replicas, through their deaths and replacements.

It is the layer below `Replica.steps`, and `monarch.parallel` uses it directly. It knows nothing of
models or samples: its user does the work of each attempt, and says what a commit changes.
"""

import collections
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist

from monarch._groups.groups import any_rank
from monarch._native import Act, Order
from monarch.ft._rank.cross_replica_group import CrossReplicaGroup
from monarch.ft._rank.offer import Places
from monarch.ft._rank.recovery import STATE, Capture, FetchFailed, RecoveryTransport
from monarch.ft._rank.supervisor_client import NO_DIGEST, Report, SupervisorClient
from monarch.rdma import RDMATransferError

_DECISIONS = Act.COMMIT, Act.RETRY, Act.SKIP
# The members wait for a replica that heals if it is so many commits behind.
_BACKLOG_STEPS_MAX = 64
# A member's copies for that replica take at most so much memory. It lends what does not fit.
_COPIES_BYTES_MAX = 128 << 20
# Rounds are for slow links, over which a loan would last long.
_COPIES_BYTES_MAX_IN_ROUNDS = 4 << 30


class Replicated(Protocol):
    """A `Replicated` is one rank's part of the state. All ranks of a replica get the same calls."""

    def capture(self) -> tuple[Any, Places]:
        """Returns the state for a replica that heals, without copying it, and the weights."""

    def places(self) -> Places:
        """Returns the weights, into which a member's may be read before `restore`."""

    def restore(self, captured: Any, step: int) -> None:
        """Takes what a member has captured at that step. It may keep the tensors."""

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
        self._recovery = RecoveryTransport(client, device)
        #: The orders that came while this rank waited for a loan to end.
        self._deferred: collections.deque[Order] = collections.deque()
        #: Whether a fetch that failed has left a part of another replica's weights here.
        self._is_torn = False
        self.has_joined = False
        #: Whether the user has left the loop early, and whether the run has ended it.
        self.has_left = self.is_finished = False

    def join(self, state: Replicated, total: int, stride: int, description: str) -> None:
        """Tells the coordinator that this rank is ready. All must give the same `description`."""
        self._state = state
        self.has_joined = True
        self._room_bytes = _COPIES_BYTES_MAX if stride == 1 else _COPIES_BYTES_MAX_IN_ROUNDS
        client = self.client
        client.supervisor.rank_ready.broadcast(
            client.replica_id,
            client.rank,
            client.ports,
            total,
            stride,
            _BACKLOG_STEPS_MAX,
            description,
        )

    def next_work(self) -> Order | None:
        """Waits for an order to train or to replay. Returns None when the run is over."""
        while not self.is_finished:
            order = self._next_order()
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
                report.lost_peer = self.cross_group.lost_peer()
                self.cross_group.abort()
            self.client.report(order, report)
            return self._next_decision()

    @property
    def is_serving(self) -> bool:
        """Whether a replica heals from this one, and so needs what `publish` is given."""
        return self._recovery.is_open

    def publish(self, order: Order, capture: Capture = lambda: ({}, Places())) -> None:
        """Offers a dict of what an attempt has changed, if a replica heals.

        Call it unless the attempt is retried. Afterwards the dict's tensors may change.
        """
        if self.is_serving:
            self._offer(order.step, capture)

    def fetch_missed(self, order: Order, places: Places) -> dict[str, Any] | None:
        """Returns what a member has published for an order to replay, or None if that is void."""
        entry, report = self._fetch(order, order.step, places)
        self.client.report(order, report)
        return entry if self._next_decision().act is Act.COMMIT else None

    def _next_order(self) -> Order:
        return self._deferred.popleft() if self._deferred else self.client.next_order()

    def _next_decision(self) -> Order:
        while True:
            order = self._next_order()
            if order.act in _DECISIONS:
                return order
            self._obey(order)

    def _obey(self, order: Order) -> None:
        """Carries out an order that makes no step. Those that a `break` has overtaken lapse."""
        match order.act:
            case Act.LOAD if not self.has_left:
                if self._is_torn:
                    raise RuntimeError("the replica that it healed from was lost halfway")
                self.client.report(order, Report(step=self._state.originate(order.step)))
            case Act.FETCH if not self.has_left:
                self._fetch_state(order)
            case Act.SERVE:
                self._recovery.open(order.scope, self._room_bytes)
                self._offer(STATE, self._state.capture)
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

    def _offer(self, step: int, capture: Capture) -> None:
        """Publishes a value. If any rank has lent tensors, all wait until they are released.

        The coordinator does that once each reader has them, has failed or has been removed. A rank
        that went on alone would hang in a collective, and so make its replica seem stalled.
        """
        has_lent = self._recovery.publish(step, capture)
        with self.client.waiting():
            has_lent = any_rank(dist.group.WORLD, has_lent)
            while has_lent and self._recovery.is_published(step):
                order = self.client.next_order()
                if order.act is Act.RELEASE:
                    self._recovery.release(order.step)
                else:
                    self._deferred.append(order)

    def _fetch_state(self, order: Order) -> None:
        places = self._state.places()
        captured, report = self._fetch(order, STATE, places)
        self._is_torn |= places.were_written
        with self.client.waiting():
            has_failed = any_rank(dist.group.WORLD, report.failed)
        if not has_failed:  # all ranks restore or none, since that may be collective
            self._state.restore(captured, order.step)
            self._is_torn = False
        self.client.report(order, report)

    def _fetch(self, order: Order, step: int, places: Places) -> tuple[Any, Report]:
        try:
            return self._recovery.fetch(order.scope, step, places), Report()
        except FetchFailed as error:
            lost_peer = 0 if isinstance(error.args[0], RDMATransferError) else None
            return None, Report(failed=True, text=str(error), lost_peer=lost_peer)
