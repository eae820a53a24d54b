"""This module has the actor in the controller that owns a run's supervisor and follows the run."""

import contextlib
from collections.abc import Iterator
from typing import Any

from monarch._base.local_value import LocalValue
from monarch._base.say import say
from monarch._runtime import process
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import MeshFailure, Port, ProcMesh, context, endpoint, this_host
from monarch.ft._controller.run_state import RunState
from monarch.ft._monitor_feed import FeedReader
from monarch.ft._options import Options
from monarch.ft._protocol import MonitorInterface, Records, split_records
from monarch.ft._results import Failure, Kind
from monarch.ft._supervisor.supervisor import Supervisor


class RunMonitor(MonitorInterface):
    """A `RunMonitor` writes what the supervisor reports into the `RunState` that `Run` reads.

    The supervisor has a proc of its own, so that a busy or suspended controller delays no step.
    """

    def __init__(self, run_state: LocalValue[RunState]) -> None:
        self._run_state = run_state.take()
        self._feed = FeedReader()

    # From `Run`

    @endpoint
    def begin(self, train: PickledValue, options: Options, own_handle: MonitorInterface) -> None:
        self._procs = this_host().spawn_procs(name="supervisor")
        self._supervisor = self._procs.spawn("supervisor", Supervisor, train, options, own_handle)
        self._run_state.supervisor = self._supervisor
        self._supervisor.begin.call_one(self._supervisor).get()

    @endpoint
    def resize(self, replicas: int) -> None:
        self._supervisor.resize.call_one(replicas).get()

    @endpoint
    def stop_training(self) -> None:
        self._supervisor.stop_training.call_one().get()

    @endpoint
    def fail(self, reason: str) -> None:
        self._supervisor.fail.call_one(reason).get()

    @endpoint
    def save(self, done: Port[None]) -> None:
        self._supervisor.save.broadcast(done)

    # From the run

    @endpoint
    def receive(self, chunk: bytes) -> None:
        for method, args, kwargs in self._feed.reports(chunk):
            getattr(self, method)(*args, **kwargs)

    def replica_started(self, index: int, procs: list[ProcMesh]) -> None:
        with self._updating() as state:
            state.procs[index] = procs

    def replica_removed(self, index: int) -> None:
        with self._updating() as state:
            state.procs.pop(index, None)

    def replica_unschedulable(self, index: int, may_get_a_host: bool) -> None:
        lack = "waits for a host" if may_get_a_host else "has no host left"
        say(f"replica {index} {lack}, so the others take its samples", prefix="monarch.ft")

    @endpoint
    def replica_returned(self, replica_id: int, value: Any) -> None:
        with self._updating() as state:
            state.values[replica_id] = value

    def recorded(self, index: int, rank: int, records: Records) -> None:
        with self._updating() as state:
            state.add_records(index, rank, records)

    def committed(self, until: int, members: list[int], records: bytes, when: float) -> None:
        with self._updating() as state:
            for index, rank, own in split_records(records):
                state.add_records(index, rank, own)
            state.commit(until, members, when)

    def failed(self, kind: Kind, index: int | None, step: int, cause: str, when: float) -> None:
        with self._updating() as state:
            state.add_failure(Failure(kind, index, step, cause), when)

    def rewound(self, step: int) -> None:
        with self._updating() as state:
            state.rewind(step)

    def ended(self, step: int, finished: list[tuple[int, int]], error: str) -> None:
        self._procs.stop().get()
        context().actor_instance.stop()
        with self._updating() as state:
            state.end(step, finished, error)

    def __supervise__(self, failure: MeshFailure) -> bool:
        with self._updating() as state:
            state.end(state.step, [], f"its supervisor failed: {failure.report()}")
        context().actor_instance.stop()
        return True

    def __cleanup__(self, error: Exception | None) -> None:
        with self._updating() as state:
            state.end(state.step, [], f"the run was cut short: {error or 'stopped'}")

    def _handle_undeliverable_message(self, message: object) -> bool:
        return True  # the supervisor has ended

    @contextlib.contextmanager
    def _updating(self) -> Iterator[RunState]:
        with self._run_state.changed:
            yield self._run_state
            if self._run_state.outcome is not None and (own_process := process.started()):
                own_process.background_work.pop(self._run_state, None)
            self._run_state.changed.notify_all()
