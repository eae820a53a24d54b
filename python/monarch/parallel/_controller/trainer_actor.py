"""This module has the actor that runs a trainer's calls in order."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, ParamSpec, TypeVar

from monarch._base.local_value import LocalValue
from monarch._runtime.serialization.pickling import PickledValue
from monarch._training.checkpoint.paths import Location
from monarch._training.preemption import save_on_each_notice
from monarch.actor import Actor, MeshFailure, Port, ProcMesh, context, endpoint, this_proc
from monarch.parallel._cluster import Cluster
from monarch.parallel._controller.driver import CALL_ERRORS, Driver, Stats
from monarch.parallel._controller.fit import Fit, FitOptions
from monarch.parallel._controller.progress import StepRecord
from monarch.parallel._plan import Plan
from monarch.parallel._rank.commands import Command
from monarch.parallel._strategy import Strategy

_P = ParamSpec("_P")
_R = TypeVar("_R")

#: While a thread runs the callbacks of a fit, `trainer_id` here is that of their trainer.
callback_thread = threading.local()


@dataclass
class Raised:
    """`Raised` carries an error that the caller gets as itself, and not inside an `ActorError`."""

    error: Exception


def _returning_errors(method: Callable[_P, _R]) -> Callable[_P, _R | Raised]:
    @functools.wraps(method)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R | Raised:
        try:
            return method(*args, **kwargs)
        except CALL_ERRORS as error:
            return Raised(error)

    return call


@dataclass
class _Shared:
    """This is what a `TrainerActor` shares with its deputy."""

    driver: Driver
    #: It guards the other fields, and is notified when the driver has been closed.
    changed: threading.Condition = field(default_factory=threading.Condition)
    fit: Fit | None = None
    #: The ids of the fits that were stopped, perhaps before they began.
    stopped_fits: set[str] = field(default_factory=set)


class TrainerActor(Actor):
    """The `TrainerActor` gives a trainer's calls to its `Driver`, one at a time and in order.

    It lives in the controller's process, so that a call returns to the script at once. A `fit`
    keeps it busy, so it has a *deputy* of the same class, with the same driver. That takes the
    calls of the fit's callbacks, and those that any thread may make of a driver.
    """

    def __init__(self, source: Callable[[], Driver] | LocalValue[_Shared]) -> None:
        self._shared = source.take() if isinstance(source, LocalValue) else _Shared(source())
        self._driver = self._shared.driver

    @endpoint
    def spawn_deputy(self) -> "TrainerActor":
        self._deputy: TrainerActor = this_proc().spawn(
            "monarch.parallel.deputy", TrainerActor, LocalValue(self._shared)
        )
        return self._deputy

    @endpoint
    @_returning_errors
    def start(
        self, requested: Strategy | Plan, cluster: Cluster | None, own_handle: "TrainerActor"
    ) -> None:
        self._driver.start(requested, cluster)
        if checkpoints := self._driver.checkpoints:
            shared = self._shared

            def begin_save(done: Port[None]) -> None:
                checkpoints.request(done)
                if fit := shared.fit:
                    fit.pause()
                own_handle.between_steps.call_one()  # in case no step follows

            save_on_each_notice(begin_save, shared.changed, lambda: shared.driver.is_closed)

    @endpoint
    @_returning_errors
    def plan_only(self, requested: Strategy) -> Plan:
        return self._driver.plan_only(requested)

    @endpoint
    @_returning_errors
    def plan(self) -> Plan:
        return self._driver.layout.plan

    @endpoint
    @_returning_errors
    def stats(self) -> Stats:
        return self._driver.stats()

    @endpoint
    @_returning_errors
    def procs(self, replica: int) -> list[ProcMesh]:
        return self._driver.procs(replica)

    @endpoint
    @_returning_errors
    def step(self, batches: PickledValue | None) -> float:
        return self._driver.step(batches)

    @endpoint
    @_returning_errors
    def between_steps(self) -> None:
        self._driver.between_steps()

    @endpoint
    @_returning_errors
    def fit(self, options: FitOptions, trainer_id: str) -> list[StepRecord]:
        shared = self._shared
        fit = Fit(self._driver, options, functools.partial(self._lending_driver, trainer_id))
        with shared.changed:
            shared.fit = fit
            if options.id in shared.stopped_fits:
                fit.stop()
        try:
            return fit.run()
        finally:
            shared.fit = None

    @endpoint
    def stop_fits(self, ids: list[str]) -> None:
        """Stops the fit under way, and these too when their turn comes."""
        with self._shared.changed:
            self._shared.stopped_fits.update(ids)
            if fit := self._shared.fit:
                fit.stop()

    @endpoint
    def abort(self) -> None:
        self._driver.abort()

    @endpoint
    @_returning_errors
    def infer(self, command: Command[Any]) -> list[Any]:
        return self._driver.infer(command)

    @endpoint
    @_returning_errors
    def run(self, command: Command[Any]) -> list[Any]:
        return self._driver.call(command)

    @endpoint
    @_returning_errors
    def save(self, path: Location) -> None:
        self._driver.save(path)

    @endpoint
    @_returning_errors
    def load(self, path: Location, resume: bool) -> int:
        return self._driver.load(path, resume)

    @endpoint
    @_returning_errors
    def switch(self, requested: Strategy | Plan | None, procs: ProcMesh | None) -> Plan:
        return self._driver.switch(requested, procs)

    @endpoint
    @_returning_errors
    def close(self) -> None:
        self._close()

    @endpoint
    def close_and_stop(self) -> None:
        """Ends a trainer whose handle was dropped, for which nobody waits."""
        with contextlib.suppress(*CALL_ERRORS):  # a checkpoint's failure has been printed
            self._close()
        context().actor_instance.stop()

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._driver.on_failure(failure)
        return True  # the calls that need the failed actor raise

    def _close(self) -> None:
        try:
            self._driver.close()
        finally:
            with self._shared.changed:
                self._shared.changed.notify_all()

    @contextlib.contextmanager
    def _lending_driver(self, trainer_id: str) -> Iterator[None]:
        """In this block, this thread's calls of the trainer go to the deputy."""
        callback_thread.trainer_id = trainer_id
        try:
            yield
        finally:
            callback_thread.trainer_id = None
            self._deputy.stats.call_one().get()  # which follows the calls that were not awaited
