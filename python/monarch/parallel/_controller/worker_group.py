"""The actors on a mesh that run a trainer's commands, and the controller's hold on them."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import Any

from monarch._groups.actor_store import ActorStore
from monarch._groups.scoped_store import ScopeClosed, ScopedStore
from monarch._runtime.serialization.pickling import Sealed
from monarch.actor import (
    Actor,
    Future,
    ProcMesh,
    SupervisionError,
    concurrent_endpoint,
    current_rank,
    endpoint,
)
from monarch.parallel._rank.failures import Failed
from monarch.parallel._rank.worker import TrainerWorker


class Noticeboard(Actor):
    """In the controller. Ranks form their groups through it, with a scope for each command."""

    def __init__(self) -> None:
        self._board = ScopedStore()

    @concurrent_endpoint
    async def do(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._board, method)(*arguments)
        except ScopeClosed as error:
            return error

    @concurrent_endpoint
    async def close(self, scope: int) -> None:
        self._board.close(scope)


class Rank(Actor):
    def __init__(self, config: Sealed, board: Noticeboard) -> None:
        self._config, self._board = config, board
        self._worker: TrainerWorker | None = None

    @endpoint
    def do(self, scope: int, method: str, *arguments: Any) -> Any:
        point = current_rank()
        try:
            if self._worker is None:
                self._worker = TrainerWorker(
                    self._config.open(), point.rank, point.extent.nelements
                )
            return self._worker.run(ActorStore(self._ask, scope), method, *arguments)
        except Exception as error:
            self._board.close.broadcast(scope)
            return Failed.of(error, point.rank)

    def _ask(self, *call: Any) -> Any:
        if isinstance(answer := self._board.do.call_one(*call).get(), ScopeClosed):
            raise answer
        return answer

    def __cleanup__(self, error: Exception | None) -> None:
        if self._worker:
            self._worker.close()


class WorkerGroup:
    def __init__(self, procs: ProcMesh, config: Sealed, board: Noticeboard) -> None:
        self.size = len(procs)
        self.processes: Collection[Any] = ()
        self._ranks: Any = procs.spawn("trainer", Rank, config, board)

    def start(self, scope: int, method: str, *arguments: Any) -> Future[Any]:
        return self._ranks.do.call(scope, method, *arguments)  # type: ignore[no-any-return]

    def stop(self) -> None:
        with contextlib.suppress(SupervisionError):
            self._ranks.stop().get()


_busy: set[Any] = set()
_turns = threading.Condition()


@contextlib.contextmanager
def turn_on(processes: Collection[Any]) -> Iterator[None]:
    """Trainers that share a proc share its random generators, so their commands take turns."""
    with _turns:
        _turns.wait_for(lambda: _busy.isdisjoint(processes))
        _busy.update(processes)
    try:
        yield
    finally:
        with _turns:
            _busy.difference_update(processes)
            _turns.notify_all()
