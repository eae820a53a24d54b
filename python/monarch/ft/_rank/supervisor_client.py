"""This module has a rank's side of its exchange with the supervisor."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from monarch._base.frames import innermost, outwards
from monarch._native import Order
from monarch._runtime import output
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Channel, SupervisionError
from monarch.ft._protocol import PackedOrder, RankConfig, RankPorts, Records

_DEBUGGERS = {"bdb", "pdb", "pydevd", "_pydevd_bundle"}

#: Stands for a digest and its seconds, in the report on an order that asks for none.
NO_DIGEST = "", 0.0


@dataclass
class Report:
    """A `Report` is a rank's answer to an order. cpp/monarch/quorum/messages.h explains it."""

    failed: bool = False
    finite: bool = True
    text: str = ""
    count: float = 0.0
    step: int = 0
    digest: tuple[str, float] = NO_DIGEST
    is_last: bool = False
    lost_peer: int | None = None
    records: Records = field(default_factory=list)


class SupervisorClient:
    """A `SupervisorClient` receives one rank's orders, and sends its reports and heartbeats.

    It must be made on the thread that trains, whose stack the heartbeats look at. A thread of its
    own sends them, and hears of abandoned scopes.
    """

    def __init__(self, rank_config: RankConfig, rank: int) -> None:
        self.supervisor = rank_config.supervisor
        self.replica_id = rank_config.replica_id
        self.rank = rank
        self.last_abandoned_scope = 0
        #: In a run on demand: the latest task that an order has named.
        self.task: PickledValue | None = None
        #: Is called on the client's thread with each scope that is abandoned.
        self.on_abandon: Callable[[int], None] = lambda scope: None
        self._heartbeat_interval = rank_config.heartbeat_interval
        self._training_thread = threading.get_ident()
        orders, self._orders = Channel[tuple[list[PackedOrder], PickledValue | None]].open()
        abandoned_scopes, self._abandoned_scopes = Channel[int | None].open()
        self.ports = RankPorts(orders, abandoned_scopes)
        self._queue: collections.deque[Order] = collections.deque()
        self._progress = 0
        self._is_waiting = False
        self._grace_s = 0.0
        self._listener = threading.Thread(target=self._listen, name="monarch-ft", daemon=True)
        self._listener.start()

    def close(self) -> None:
        self.ports.abandoned_scopes.send(None)
        self._listener.join()

    def next_order(self) -> Order:
        if not self._queue:
            with self.waiting():
                orders, task = self._orders.recv().get()
            self._queue.extend(map(Order.unpack, orders))
            self.task = task or self.task
        return self._queue.popleft()

    def report(self, order: Order, report: Report) -> None:
        self.supervisor.rank_report.broadcast(
            self.replica_id,
            self.rank,
            order.id,
            report.failed,
            report.finite,
            report.text,
            report.count,
            report.step,
            report.digest,
            report.is_last,
            report.lost_peer,
            report.records,
        )

    def progress(self) -> None:
        """Has the next heartbeat show that the rank has not stalled."""
        self._progress += 1

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """In this block the rank waits for others, so a stall is not its fault."""
        was_waiting = self._is_waiting
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = was_waiting
            self.progress()

    @contextlib.contextmanager
    def busy(self, seconds: float) -> Iterator[None]:
        """In this block the rank may go without progress for so much longer."""
        outer_grace_s = self._grace_s
        self._grace_s = max(outer_grace_s, seconds)
        self.progress()
        self._send_heartbeat()  # at once, because what follows may hold the GIL
        try:
            yield
        finally:
            self._grace_s = outer_grace_s
            self.progress()

    def _send_heartbeat(self) -> None:
        progress = self._progress
        stack = outwards(innermost().get(self._training_thread))
        packages = {str(frame.f_globals.get("__name__")).partition(".")[0] for frame in stack}
        is_paused = bool(packages & _DEBUGGERS) or output.is_held_up()
        self.supervisor.rank_heartbeat.broadcast(
            self.replica_id, self.rank, progress, self._is_waiting, is_paused, self._grace_s
        )

    def _listen(self) -> None:
        next_scope = self._abandoned_scopes.recv()
        heartbeat_due = 0.0
        while True:
            try:
                scope = next_scope.get(timeout=max(heartbeat_due - time.monotonic(), 0))
            except TimeoutError:
                self._send_heartbeat()
                heartbeat_due = time.monotonic() + self._heartbeat_interval
                continue
            except SupervisionError:  # the proc is being stopped
                return
            if scope is None:
                return
            self.last_abandoned_scope = scope
            self.on_abandon(scope)
            next_scope = self._abandoned_scopes.recv()
