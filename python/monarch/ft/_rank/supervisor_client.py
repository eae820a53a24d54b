"""A rank's line to the supervisor: its orders, its reports and the pulses that show how it is."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from monarch._base.frames import innermost, outwards
from monarch._groups.scoped_store import ScopeClosed
from monarch.actor import Channel, SupervisionError
from monarch.ft._protocol import Order, RankConfig

_DEBUGGERS = {"bdb", "pdb", "pydevd", "_pydevd_bundle"}

#: The step of each call of `step.record`, and its pickled values.
Records = list[tuple[int, bytes]]


class SupervisorClient:
    """Made on the thread that trains."""

    def __init__(self, rank_config: RankConfig, rank: int) -> None:
        self.rank = rank
        self.abandoned = 0  # the highest scope that has been
        self.on_abandon: Callable[[int], None] = lambda scope: None
        self._rank_config = rank_config
        self._thread = threading.get_ident()
        orders, self._orders = Channel[list[dict[str, Any]]].open()
        alarms, self._alarms = Channel[int | None].open()
        self.ports = orders, alarms
        self._queue: collections.deque[Order] = collections.deque()
        self._progress, self._waiting, self._grace = 0, False, 0.0
        self._listener = threading.Thread(target=self._listen, name="monarch-ft", daemon=True)
        self._listener.start()

    def close(self) -> None:
        self.ports[1].send(None)
        self._listener.join()

    def tell(self, name: str, *arguments: Any) -> None:
        self._rank_config.supervisor.hear.broadcast(
            self._rank_config.replica_id, self.rank, name, *arguments
        )

    def report(
        self,
        order: Order,
        *,
        records: Records | None = None,
        failed: bool = False,
        finite: bool = True,
        text: str = "",
        count: float = 0.0,
        step: int = 0,
        digest: tuple[str, float] = ("", 0.0),
    ) -> None:
        self.tell("report", records or [], order.ticket, failed, finite, text, count, step, *digest)

    def next_order(self) -> Order:
        if not self._queue:
            with self.waiting():
                self._queue.extend(Order(**fields) for fields in self._orders.recv().get())
        return self._queue.popleft()

    def store(self, method: str, *arguments: Any) -> Any:
        """Calls a method of the supervisor's `Board`. Any thread."""
        answer = self._rank_config.supervisor.store.call_one(method, *arguments).get()
        if isinstance(answer, ScopeClosed):
            raise answer
        return answer

    def post(self, scope: int, key: str, value: Any) -> None:
        """Sets it on the board, without waiting."""
        self._rank_config.supervisor.store.broadcast("set", scope, key, value)

    def progress(self) -> None:
        self._progress += 1

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        was, self._waiting = self._waiting, True
        try:
            yield
        finally:
            self._waiting = was
            self.progress()

    @contextlib.contextmanager
    def busy(self, seconds: float) -> Iterator[None]:
        was, self._grace = self._grace, max(self._grace, seconds)
        self.progress()
        self._pulse()  # now, because what follows may hold the GIL
        try:
            yield
        finally:
            self._grace = was
            self.progress()

    def _pulse(self) -> None:
        progress, stack = self._progress, outwards(innermost().get(self._thread))
        packages = {str(each.f_globals.get("__name__")).partition(".")[0] for each in stack}
        self.tell("pulse", progress, self._waiting, bool(packages & _DEBUGGERS), self._grace)

    def _listen(self) -> None:
        alarm, due = self._alarms.recv(), 0.0
        while True:
            try:
                scope = alarm.get(timeout=max(due - time.monotonic(), 0))
            except TimeoutError:
                self._pulse()
                due = time.monotonic() + self._rank_config.pulse_interval
                continue
            except SupervisionError:  # the proc is being stopped
                return
            if scope is None:
                return
            self.abandoned = scope
            self.on_abandon(scope)
            alarm = self._alarms.recv()
