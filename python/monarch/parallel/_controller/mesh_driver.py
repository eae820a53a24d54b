"""This module drives a trainer whose ranks are the procs of one mesh."""

import contextlib
import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from monarch._base.errors import UsageError
from monarch._groups.store_actor import StoreActor
from monarch._native import StragglerWatch
from monarch.actor import ActorError, Future, MeshFailure, ProcMesh, SupervisionError, this_proc
from monarch.parallel._cluster import Cluster
from monarch.parallel._controller.driver import Driver, DriverOptions
from monarch.parallel._controller.worker_group import WorkerGroup, exclusive_use
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import commands
from monarch.parallel._rank.checks.split_check import retry_without_splitting
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import results_or_raise
from monarch.parallel._rank.results import Planned, StepReport
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")
_log = logging.getLogger("monarch.parallel")

_COMMAND_ERRORS = UsageError, ActorError, SupervisionError
# A rank counts as a straggler while it takes more than so many times as long as it first did.
_STRAGGLER_FACTOR = 1.25


class MeshDriver(Driver):
    """A `MeshDriver` sends commands to one `WorkerGroup`, and has it recover after each failure.

    The ranks form their groups through a store in the controller, with a new scope for each
    command. With `replan`, the driver makes a new plan when some ranks have become slow. A subclass
    that starts its own procs gives none.
    """

    _workers: WorkerGroup  # from `start` on

    def __init__(
        self, procs: ProcMesh | None, options: DriverOptions, replan: bool = False
    ) -> None:
        super().__init__(options)
        self._first_procs = procs
        self._replan = replan
        self._store = this_proc().spawn("store", StoreActor, "rank")
        self._scopes = itertools.count()
        self._scope = -1  # of the latest command
        self._needs_recovery = False
        self._cluster: Cluster | None = None
        #: The factors by which the ranks have slowed down, until `between_steps` has seen to it.
        self._slowdown: list[float] | None = None

    def plan_only(self, requested: Strategy) -> Plan:
        assert self._first_procs is not None
        _, layout = self._spawn_and_plan(self._first_procs, requested, None)
        return layout.plan

    def run(self, command: Command[_R]) -> list[_R]:
        return self._run_and_recover((self._workers, command))

    def procs(self, replica: int) -> list[ProcMesh]:
        raise UsageError("only a trainer that was given hosts has procs of its own")

    def on_failure(self, failure: MeshFailure) -> None:
        self._store.close_scope.broadcast(self._scope)

    def observe(self, report: StepReport) -> bool:
        super().observe(report)
        if self._slowdown is None:
            self._slowdown = self._straggler_watch.observe(report.busy_seconds, report.seconds)
        return self._slowdown is not None

    def between_steps(self, is_in_fit: bool = False) -> None:
        factors, self._slowdown = self._slowdown, None
        if factors is not None:
            self._report_stragglers(factors)
        super().between_steps(is_in_fit)

    def _start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        retry_without_splitting(lambda wanted: self._try_to_start(wanted, cluster), requested)

    def _try_to_start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        assert self._first_procs is not None
        workers, layout = self._spawn_and_plan(self._first_procs, requested, cluster)
        try:
            self._run_together((workers, commands.Start(layout)))
        except UsageError:
            self._stop(workers)
            raise
        self._workers = workers
        self._adopt(layout, requested)

    def _spawn_and_plan(
        self, procs: ProcMesh, requested: Strategy | Plan, cluster: Cluster | None
    ) -> tuple[WorkerGroup, RankLayout]:
        workers = self._spawn([procs])
        try:
            planned = self._run_together((workers, commands.MakePlan(requested, cluster)))[0]
        except BaseException:
            self._stop(workers)
            raise
        assert planned
        self._cluster = planned.cluster
        return workers, planned.layout

    def _spawn(self, meshes: Sequence[ProcMesh]) -> WorkerGroup:
        workers = WorkerGroup(meshes, self._options.config, self._store)
        try:
            workers.processes = self._run_together((workers, commands.Join(self._options.device)))
        except BaseException:
            self._stop(workers)
            raise
        return workers

    def _stop(self, workers: WorkerGroup) -> None:
        with contextlib.suppress(SupervisionError):
            for stopping in workers.begin_stop():
                stopping.get()

    def _plan_again(self, requested: Strategy | Plan) -> Planned:
        planned = self.run(commands.MakePlan(requested, self._cluster))[0]
        assert planned
        return planned

    def _adopt(self, layout: RankLayout, requested: Strategy | Plan) -> None:
        self.layout = layout
        self._straggler_watch = StragglerWatch()
        self._requested = requested.strategy if isinstance(requested, Plan) else requested

    def _switch(self, requested: Strategy | Plan, procs: ProcMesh | None) -> None:
        if procs is None:
            layout, cluster = self._plan_again(requested)
            self.run(commands.Switch(layout))
            self._cluster = cluster
        else:
            layout = self._move_to(procs, requested)
        self._adopt(layout, requested)

    def _move_to(self, procs: ProcMesh, requested: Strategy | Plan) -> RankLayout:
        """Moves the state to other procs. The old ones keep all of it until the new have it."""
        old_workers, old_cluster = self._workers, self._cluster
        if self.checkpoints:
            self.checkpoints.finish()
        metadata = self.run(commands.GetCatalog())[0]
        assert metadata is not None
        workers, layout = self._spawn_and_plan(procs, requested, None)
        try:
            self._run_and_recover(
                (workers, commands.TakeOver(metadata, self.layout, layout, old_workers.size)),
                (old_workers, commands.HandOver(metadata, layout, workers.size)),
            )
        except BaseException:
            self._cluster = old_cluster
            self._stop(workers)
            raise
        self._workers = workers
        self._stats = replace(self._stats, stragglers={})
        self._stop(old_workers)
        return layout

    def _report_stragglers(self, factors: list[float]) -> None:
        """Notes the ranks whose speed has changed, warns of them, and perhaps plans again."""
        stragglers = {}
        for rank, factor in enumerate(factors):
            total = factor * self._stats.stragglers.get(rank, 1)
            if total > _STRAGGLER_FACTOR:
                stragglers[rank] = total
        self._stats = replace(self._stats, stragglers=stragglers)
        if self._cluster:
            self._cluster = self._cluster.slowed(factors)
        changes = ", ".join(
            f"rank {rank} takes {factor:.2g} times as long"
            for rank, factor in enumerate(factors)
            if factor != 1
        )
        outcome = self._replan_for_stragglers() if self._replan else ""
        if not self._replan and self._first_procs is not None:
            outcome = "replan=True would plan again"
        _log.warning("monarch.parallel: %s as it did. %s", changes, outcome)

    def _replan_for_stragglers(self) -> str:
        """Switches if another plan is better now. Returns a sentence that says what came of it."""
        try:
            layout, self._cluster = self._plan_again(self._requested)
            if _choices(layout.plan) != _choices(self.layout.plan):
                self.run(commands.Switch(layout))
                self._adopt(layout, self._requested)
        except (UsageError, ActorError) as error:
            return f"The plan stays, since a new one failed: {error}"
        return f"The plan is {self.layout.plan.strategy}, with the rows {self.layout.plan.rows}"

    def _run_and_recover(self, *calls: tuple[WorkerGroup, Command[_R]]) -> list[_R]:
        """If the calls fail, the trainer's workers recover at once, or else before the next."""
        if self._needs_recovery:
            self._recover()
        try:
            return self._run_together(*calls)
        except _COMMAND_ERRORS:
            self._needs_recovery = True
            with contextlib.suppress(*_COMMAND_ERRORS):  # the user needs the first error
                self._recover()
            raise

    def _recover(self) -> None:
        self._run_together((self._workers, commands.Recover()))
        self._needs_recovery = False

    def _run_together(self, *calls: tuple[WorkerGroup, Command[_R]]) -> list[_R]:
        """Runs the commands at the same time and in one scope, so that their ranks can meet."""
        self._scope = scope = next(self._scopes)
        with exclusive_use({process for workers, _ in calls for process in workers.processes}):
            futures = [each for workers, command in calls for each in workers.send(command, scope)]
            try:
                answers = self._answers_of(futures)
            except SupervisionError:
                self._store.close_scope.broadcast(scope)
                raise
        return results_or_raise(answers)

    def _answers_of(self, futures: Sequence[Future[Any]]) -> list[Any]:
        return [answer for future in futures for answer in future.get().values()]


def _choices(plan: Plan) -> object:
    """Returns what the planner has decided, without its estimates."""
    return plan.strategy, plan.rows, [stage.blocks for stage in plan.stages]
