"""This module has the controller's handle to the ranks of a trainer on one set of procs."""

import contextlib
import itertools
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

from monarch._groups.store_actor import StoreActor
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Future, ProcMesh, ValueMesh
from monarch.parallel._rank.actor import WorkerActor
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure
from monarch.parallel._rank.results import ProcessId

_R = TypeVar("_R")

_busy_processes: set[ProcessId] = set()
_busy_processes_changed = threading.Condition()


class WorkerGroup:
    """A `WorkerGroup` spawns a `WorkerActor` on each proc of some meshes, and sends them commands.

    The ranks are numbered through the meshes, in their order.
    """

    def __init__(self, meshes: Sequence[ProcMesh], config: PickledValue, store: StoreActor) -> None:
        *first_ranks, self.size = itertools.accumulate(map(len, meshes), initial=0)
        #: The processes of the ranks, which are known once they have joined.
        self.processes: Collection[ProcessId] = ()
        self._actors = [
            procs.spawn("trainer", WorkerActor, config, store, first_rank, self.size)
            for procs, first_rank in zip(meshes, first_ranks, strict=True)
        ]

    def send(self, command: Command[_R], scope: int) -> list[Future[ValueMesh[_R | RankFailure]]]:
        return [each.execute.call(command, scope) for each in self._actors]

    def begin_stop(self) -> list[Future[None]]:
        return [each.stop() for each in self._actors]


@contextlib.contextmanager
def exclusive_use(processes: Collection[ProcessId]) -> Iterator[None]:
    """Waits until no other trainer runs a command in these processes, and keeps them out.

    Trainers that share a proc share its random generators, so their commands must take turns.
    """
    with _busy_processes_changed:
        _busy_processes_changed.wait_for(lambda: _busy_processes.isdisjoint(processes))
        _busy_processes.update(processes)
    try:
        yield
    finally:
        with _busy_processes_changed:
            _busy_processes.difference_update(processes)
            _busy_processes_changed.notify_all()
