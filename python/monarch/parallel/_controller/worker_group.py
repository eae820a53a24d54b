"""This module has the controller's handle to the ranks of a trainer on one mesh."""

import contextlib
import threading
from collections.abc import Collection, Iterator
from typing import TypeVar

from monarch._groups.store_actor import StoreActor
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import Future, ProcMesh, SupervisionError, ValueMesh
from monarch.parallel._rank.actor import WorkerActor
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure
from monarch.parallel._rank.results import ProcessId

_R = TypeVar("_R")

_busy_processes: set[ProcessId] = set()
_busy_processes_changed = threading.Condition()


class WorkerGroup:
    """A `WorkerGroup` spawns a `WorkerActor` on each proc of a mesh, and sends them commands."""

    def __init__(self, procs: ProcMesh, config: PickledValue, store: StoreActor) -> None:
        self.size = len(procs)
        #: The processes of the ranks, which are known once they have joined.
        self.processes: Collection[ProcessId] = ()
        self._actors = procs.spawn("trainer", WorkerActor, config, store)

    def send(self, command: Command[_R], scope: int) -> Future[ValueMesh[_R | RankFailure]]:
        return self._actors.execute.call(command, scope)

    def stop(self) -> None:
        with contextlib.suppress(SupervisionError):
            self._actors.stop().get()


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
