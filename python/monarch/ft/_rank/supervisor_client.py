"""This module has a rank's side of its exchange with the supervisor."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from monarch._base.frames import innermost, outwards
from monarch._native import Order, encode_heartbeat, encode_report
from monarch._runtime import output
from monarch._runtime.serialization.pickling import PickledValue
from monarch._training.checkpoint.watch import WriteWatch
from monarch.actor import Channel, SupervisionError
from monarch.ft._protocol import RankConfig, RankPorts, Records, Route, join_records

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
    own sends them, and hears of abandoned scopes and of new routes.
    """

    def __init__(self, rank_config: RankConfig, rank: int) -> None:
        self.supervisor = rank_config.supervisor
        self.replica_id = rank_config.replica_id
        self.rank = rank
        self.last_abandoned_scope = 0
        #: In a run on demand: the latest task that an order has named.
        self.task: PickledValue | None = None
        #: Follows this rank's checkpoints, so that heartbeats show when one hangs.
        self.write_watch = WriteWatch()
        #: Is called on the client's thread with each scope that is abandoned.
        self.on_abandon: Callable[[int], None] = lambda scope: None
        self._heartbeat_interval = rank_config.heartbeat_interval
        self._training_thread = threading.get_ident()
        self._index = rank_config.index
        orders, self._orders = Channel[tuple[int, bytes, PickledValue | None]].open()
        notices, self._notices = Channel[int | Route | None].open()
        # Their senders do not fail when this rank has gone.
        orders.return_undeliverable = notices.return_undeliverable = False
        self.ports = RankPorts(orders, notices)
        self._parcels = 0
        self._route = Route(0, None)
        self._last_report = b""
        self._route_lock = threading.Lock()
        self._queue: collections.deque[Order] = collections.deque()
        self._progress = 0
        self._is_waiting = False
        self._grace_s = 0.0
        self._listener = threading.Thread(target=self._listen, name="monarch-ft", daemon=True)
        self._listener.start()

    def close(self) -> None:
        self.ports.notices.send(None)
        self._listener.join()

    def next_order(self) -> Order:
        while not self._queue:
            with self.waiting():
                number, orders, task = self._orders.recv().get()
            if number > self._parcels:  # else it has come on an earlier route too
                self._parcels = number
                self._queue.extend(Order.decode(orders))
                self.task = task or self.task
        return self._queue.popleft()

    def report(self, order: Order, report: Report) -> None:
        feedback = encode_report(
            self.replica_id,
            self.rank,
            order.id,
            report.failed,
            report.finite,
            report.text,
            report.count,
            report.step,
            *report.digest,
            report.is_last,
            report.lost_peer,
            join_records(self._index, self.rank, report.records),
        )
        with self._route_lock:
            self._last_report = feedback
            self._feed_back(feedback)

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
        state = self._is_waiting, is_paused, self._grace_s, self._parcels, self.write_watch.progress
        self._feed_back(encode_heartbeat(self.replica_id, self.rank, progress, *state))

    def _feed_back(self, feedback: bytes) -> None:
        if relay := self._route.relay:
            relay.send(feedback)
        else:
            self.supervisor.feed_back.broadcast(feedback)

    def _take_route(self, route: Route) -> None:
        """Sends the last report again, since the old route may have lost it."""
        with self._route_lock:
            if route.number > self._route.number:
                self._route = route
                if self._last_report:
                    self._feed_back(self._last_report)
        self._send_heartbeat()

    def _listen(self) -> None:
        next_notice = self._notices.recv()
        heartbeat_due = 0.0
        while True:
            try:
                notice = next_notice.get(timeout=max(heartbeat_due - time.monotonic(), 0))
            except TimeoutError:
                self._send_heartbeat()
                heartbeat_due = time.monotonic() + self._heartbeat_interval
                continue
            except SupervisionError:  # the proc is being stopped
                return
            if notice is None:
                return
            if isinstance(notice, Route):
                self._take_route(notice)
            elif notice > self.last_abandoned_scope:
                self.last_abandoned_scope = notice
                self.on_abandon(notice)
            next_notice = self._notices.recv()
