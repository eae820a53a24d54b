"""The actor in the controller that takes a trainer's calls in order, and sees each one through."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from monarch._base.errors import UsageError
from monarch._native import StragglerWatch
from monarch._runtime.future import Outcome
from monarch._runtime.serialization.pickling import Sealed
from monarch.actor import (
    Actor,
    ActorError,
    MeshFailure,
    ProcMesh,
    SupervisionError,
    context,
    endpoint,
    this_proc,
)
from monarch.ft._results import TrainingError
from monarch.parallel._cluster import Cluster
from monarch.parallel._controller.worker_group import Noticeboard, WorkerGroup, turn_on
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.checks.split_check import CoupledSamples
from monarch.parallel._rank.failures import values_of
from monarch.parallel._rank.worker import StepReport
from monarch.parallel._strategy import Strategy

_log = logging.getLogger("monarch.parallel")


@dataclass(frozen=True)
class Stats:
    """Of the last step. `stragglers` has the factor by which each lasting one has slowed."""

    steps: int = 0
    loss: float | None = None
    gradient_norm: float | None = None
    learning_rates: list[float] = field(default_factory=list)
    seconds: float | None = None
    stragglers: dict[int, float] = field(default_factory=dict)
    replicas: list[int] = field(default_factory=lambda: [0])


class TrainerActor(Actor):
    def __init__(self, driver: type["Driver"], *arguments: Any) -> None:
        self._driver = driver(*arguments)

    @endpoint
    def do(self, method: str, *arguments: Any) -> Outcome:
        try:
            return True, getattr(self._driver, method)(*arguments)
        except (UsageError, ActorError, SupervisionError, TrainingError) as error:
            return False, error

    @endpoint
    def leave(self) -> None:
        self._driver.close()
        context().actor_instance.stop()

    def __supervise__(self, failure: MeshFailure) -> bool:
        self._driver.lose(failure)
        return True  # the calls raise


class Driver:
    """What a trainer's calls do, whichever ranks carry them out."""

    layout: RankLayout

    def __init__(self) -> None:
        self._stats = Stats()
        self._samples = 0  # of `data`, so far
        self._inferences = 0

    def command(self, method: str, *arguments: Any) -> list[Any]:
        """Each rank's value from that method of its `Session`."""
        raise NotImplementedError

    def lose(self, failure: MeshFailure) -> None:
        """Any thread."""

    def close(self) -> None:
        pass

    def procs(self, replica: int) -> list[ProcMesh]:
        raise UsageError("only a trainer with replicas has procs of its own")

    def plan(self) -> Plan:
        return self.layout.plan

    def stats(self) -> Stats:
        return self._stats

    def infer(self, method: str, *arguments: Any) -> list[Any]:
        self._inferences += 1
        return self.command("infer", self._inferences, method, *arguments)

    def take_seed(self, seed: int) -> None:
        """After a checkpoint's may have become the ranks'."""

    def load(self, path: Any, resume: bool) -> int:
        steps, self._samples, seed = self.command("load", path, resume)[0]
        self.take_seed(seed)
        self._stats = Stats(steps)
        return self._stats.steps

    def save(self, path: Any) -> None:
        self.command("save", path, self._samples)

    def step_on_data(self, rows: int) -> float:
        """A batch that fails is not read again."""
        self._samples += rows
        return self.step(self._samples - rows)

    def step(self, batches: Any) -> float:
        began = time.perf_counter()
        reports: list[StepReport] = self.command("step", batches)
        own, seconds = reports[0], time.perf_counter() - began
        figures = own.steps, own.loss, own.gradient_norm, own.learning_rates, seconds
        self._stats = Stats(*figures, self._stats.stragglers)
        self.observe(reports, seconds)
        return own.loss

    def observe(self, reports: list[StepReport], seconds: float) -> None:
        pass


class MeshDriver(Driver):
    def __init__(self, config: Sealed, device: str, replan: bool) -> None:
        super().__init__()
        self._config, self._device, self._replan = config, device, replan
        self._board = this_proc().spawn("noticeboard", Noticeboard)
        self._scopes = itertools.count()
        self._scope, self._is_sound = -1, True
        self._workers: WorkerGroup | None = None
        self._cluster: Cluster | None = None

    def start(self, procs: ProcMesh, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        _unsplit_if_need_be(lambda each: self._start(procs, each, cluster), requested)

    def _start(self, procs: ProcMesh, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        workers, layout = self._recruit(procs, requested, cluster)
        try:
            self._run((workers, "start", layout))
        except UsageError:
            workers.stop()
            raise
        self._workers = workers
        self._adopt(layout, requested)

    def only_plan(self, procs: ProcMesh, requested: Strategy) -> Plan:
        return self._recruit(procs, requested, None)[1].plan

    def command(self, method: str, *arguments: Any) -> list[Any]:
        return self._recovering((self._workers, method, *arguments))

    def switch(self, requested: Strategy | Plan | None, procs: ProcMesh | None) -> Plan:
        """None stands for "auto", with the same precision."""
        present = self.layout.plan.strategy
        requested = requested or Strategy.auto(precision=present.precision, compile=present.compile)
        _unsplit_if_need_be(lambda each: self._switch(each, procs), requested)
        return self.layout.plan

    def _switch(self, requested: Strategy | Plan, procs: ProcMesh | None) -> None:
        layout: RankLayout
        if procs is None:
            layout, cluster = self.command("plan", requested, self._cluster)[0]
            self.command("switch", layout)
            self._cluster = cluster
        else:
            layout = self._move(requested, procs)
        self._adopt(layout, requested)

    def observe(self, reports: list[StepReport], seconds: float) -> None:
        factors = self._watch.observe([each.busy_seconds for each in reports], seconds)
        if factors is None:
            return
        known = self._stats.stragglers
        totals = {rank: factor * known.get(rank, 1) for rank, factor in enumerate(factors)}
        self._stats = replace(self._stats, stragglers={r: f for r, f in totals.items() if f > 1.25})
        changes = ", ".join(
            f"rank {r} takes {f:.2g} times as long" for r, f in enumerate(factors) if f != 1
        )
        self._cluster = self._cluster and self._cluster.slowed(factors)
        if not self._replan:
            _log.warning("monarch.parallel: %s as it did. replan=True would plan again", changes)
            return
        try:
            layout, self._cluster = self.command("plan", self._requested, self._cluster)[0]
            if _choices(layout.plan) != _choices(self.layout.plan):
                self.command("switch", layout)
                self._adopt(layout, self._requested)
            outcome = (
                f"The plan is {self.layout.plan.strategy}, with the rows {self.layout.plan.rows}"
            )
        except (UsageError, ActorError) as error:
            outcome = f"The plan stays, since a new one failed: {error}"
        _log.warning("monarch.parallel: %s as it did. %s", changes, outcome)

    def lose(self, failure: MeshFailure) -> None:
        self._board.close.broadcast(self._scope)

    def _adopt(self, layout: RankLayout, requested: Strategy | Plan) -> None:
        self.layout, self._watch = layout, StragglerWatch()
        self._requested = requested.strategy if isinstance(requested, Plan) else requested

    def _recruit(
        self, procs: ProcMesh, requested: Strategy | Plan, cluster: Cluster | None
    ) -> tuple[WorkerGroup, RankLayout]:
        workers = WorkerGroup(procs, self._config, self._board)
        try:
            workers.processes = self._run((workers, "join", self._device))
            layout, self._cluster = self._run((workers, "plan", requested, cluster))[0]
        except BaseException:
            workers.stop()
            raise
        return workers, layout

    def _move(self, requested: Strategy | Plan, procs: ProcMesh) -> RankLayout:
        """The old mesh keeps everything until the new one has it."""
        old = self._workers
        assert old
        catalog, cluster = self.command("catalog")[0], self._cluster
        workers, layout = self._recruit(procs, requested, None)
        try:
            self._recovering(
                (workers, "take_over", catalog, self.layout, layout, old.size),
                (old, "hand_over", catalog, layout, workers.size),
            )
        except BaseException:
            self._cluster = cluster
            workers.stop()
            raise
        self._workers, self._stats = workers, replace(self._stats, stragglers={})
        old.stop()
        return layout

    def _recovering(self, *calls: Any) -> list[Any]:
        if not self._is_sound:
            self._run((self._workers, "recover"))
            self._is_sound = True
        try:
            return self._run(*calls)
        except (UsageError, ActorError, SupervisionError):
            self._is_sound = False
            with contextlib.suppress(
                UsageError, ActorError, SupervisionError
            ):  # the first error tells
                self._run((self._workers, "recover"))
                self._is_sound = True
            raise

    def _run(self, *calls: Any) -> list[Any]:
        """Each call is a crew, a method and its arguments. They share a scope."""
        self._scope = scope = next(self._scopes)
        with turn_on({each for workers, *_ in calls for each in workers.processes}):
            futures = [workers.start(scope, *call) for workers, *call in calls]
            try:
                return values_of([each for future in futures for each in future.get().values()])
            except SupervisionError:
                self._board.close.broadcast(scope)
                raise


def _unsplit_if_need_be(
    attempt: Callable[[Strategy | Plan], None], requested: Strategy | Plan
) -> None:
    """A model that needs the whole batch gets a plan that keeps it whole, if the wish allows."""
    try:
        attempt(requested)
    except CoupledSamples as refusal:
        if isinstance(requested, Plan) or requested._splits_batches():
            raise
        try:
            attempt(replace(requested, data=1, shard=1, micro_batches=1))
        except UsageError:
            raise refusal from None


def _choices(plan: Plan) -> object:
    return plan.strategy, plan.rows, [stage.blocks for stage in plan.stages]
