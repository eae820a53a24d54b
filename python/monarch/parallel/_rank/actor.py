"""This module has the actor through which a trainer without replicas reaches one rank."""

from typing import Any

from monarch._groups.store_actor import StoreActor
from monarch._groups.store_client import ActorStore
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Actor, current_rank, endpoint
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure
from monarch.parallel._rank.worker import TrainerWorker


class WorkerActor(Actor):
    """A `WorkerActor` carries out commands on the `TrainerWorker` of its rank.

    The first command makes the worker, so that an error in the sealed `TrainerConfig` is that
    command's answer and does not fail the actor.
    """

    def __init__(self, config: PickledValue, store: StoreActor, first_rank: int, size: int) -> None:
        self._config = config
        self._store = store
        self._first_rank = first_rank
        self._size = size
        self._worker: TrainerWorker | None = None

    @endpoint
    def execute(self, command: Command[Any], scope: int) -> Any:
        """Returns its result or a `RankFailure`. Its groups meet in that scope of the store."""
        rank = self._first_rank + current_rank().rank
        try:
            if self._worker is None:
                config = self._config.open()
                self._worker = TrainerWorker(config, rank, self._size)
            return command.execute(self._worker, ActorStore(self._store, scope))
        except Exception as error:
            self._store.close_scope.broadcast(scope)  # for ranks that are still forming a group
            group_failures = self._worker.groups.failures() if self._worker else []
            failure = RankFailure.of(error, rank, group_failures)
            failure.lost_ranks = self._worker.groups.lost_ranks() if self._worker else ()
            return failure

    def __cleanup__(self, error: Exception | None) -> None:
        if self._worker:
            self._worker.close()
