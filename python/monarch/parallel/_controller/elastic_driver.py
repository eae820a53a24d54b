"""This module drives a trainer that has one sharded copy of the model, on procs of its own."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from monarch import ft
from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._base.say import say
from monarch._native import Action, ElasticCoordinator, Instruction, StateSource
from monarch._runtime import process
from monarch._settings import store
from monarch._training.snapshot_store import SnapshotStore
from monarch.actor import ActorError, Future, HostMesh, MeshFailure, ProcMesh, SupervisionError
from monarch.parallel._cluster import Cluster
from monarch.parallel._controller.checkpoints import CheckpointError
from monarch.parallel._controller.driver import DriverOptions
from monarch.parallel._controller.mesh_driver import MeshDriver
from monarch.parallel._controller.redo_log import RedoLog
from monarch.parallel._controller.worker_group import WorkerGroup
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import commands
from monarch.parallel._rank.checks.split_check import retry_without_splitting
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure
from monarch.parallel._rank.results import Planned, StepReport
from monarch.parallel._rank.state.snapshots import SnapshotSource
from monarch.parallel._snapshots.history import SnapshotHistory
from monarch.parallel._snapshots.planning import (
    HostPlan,
    first_devices,
    plan_with_room,
    strategies_for_another_size,
)
from monarch.parallel._snapshots.rank_procs import RankProcs, RanksLost
from monarch.parallel._snapshots.stores import Stores
from monarch.parallel._strategy import DIMENSIONS, Strategy
from monarch.rdma import RDMATransferError

_R = TypeVar("_R")

_POLL_INTERVAL_S = 0.05
_SHORTEST_WAIT_S = 0.001
_FAILURES_SHOWN_MAX = 64
_say = functools.partial(say, prefix="monarch.parallel")


class _Resized(Exception):
    """The number of ranks has changed since a plan was made for them."""


class ElasticDriver(MeshDriver):
    """An `ElasticDriver` carries out the orders of the native `ElasticCoordinator`.

    Before each command it *settles*: it takes a snapshot if one is due, and after a loss it starts
    new ranks, gives them the newest snapshot and repeats the commands since then. It has no thread
    of its own, and looks after the stores whenever it waits.
    """

    def __init__(self, run_options: ft.Options, options: DriverOptions) -> None:
        super().__init__(None, options)
        self._run_options = run_options
        for hosts in run_options.hosts, run_options.spares:
            if isinstance(hosts, HostMesh):
                process.current().runtime.keep_hosts(hosts._members)
        self._patience = patience_of(run_options)
        self._coordinator = ElasticCoordinator(
            hosts=sum(map(len, run_options.single_hosts())),
            hosts_wanted=run_options.hosts_per_replica,
            max_restarts=run_options.max_restarts,
            has_checkpoints=self.checkpoints is not None,
            patience=self._patience,
        )
        self._stores = Stores(run_options, self._coordinator, self._patience)
        self._ranks = RankProcs(run_options)
        self._history = SnapshotHistory()
        self._redo_log = RedoLog() if self.checkpoints else None
        #: The plans that have worked, by their numbers of hosts, and the present ranks' hosts.
        self._plans: dict[int, HostPlan] = {}
        self._hosts: list[int] = []
        #: What new ranks must repeat, or None if they are to go back to the checkpoint.
        self._to_repeat: list[Command[Any]] | None = None
        self._is_settling = self._is_starting = self._is_aborted = self._must_pause = False
        #: The last step of the present call that the script has been told about.
        self._reported = 0
        self._snapshot_due_at = math.inf
        self._snapshot_obstacle = ""
        self._failures: list[dict[str, Any]] = []
        self._began = time.monotonic()
        self._lost_seconds = 0.0

    # The user's commands

    def run(self, command: Command[_R]) -> list[_R]:
        if self._is_settling:  # for a checkpoint that the coordinator has ordered
            return super().run(command)
        self._reported = self.steps
        while True:
            self._settle()
            try:
                return self._run_and_log(command)
            except RanksLost as loss:
                self._note_loss(loss)

    def _run_and_log(self, command: Command[Any]) -> list[Any]:
        sent = command
        if isinstance(command, commands.Train):
            sent = dataclasses.replace(command, reported=self._reported)
        elif isinstance(command, commands.Infer):
            sent = commands.Watch(command)
        if isinstance(command, commands.Switch) and not self._is_for_ranks(command.layout):
            raise _Resized
        is_change = command.changes_state or isinstance(command, commands.Stepping)
        try:
            results = super().run(sent)
        except (UsageError, ActorError):
            self._coordinator.completed(is_change, is_repeatable=False)  # it may have got halfway
            raise
        if isinstance(command, commands.Train):
            until = results[0].steps
            command = dataclasses.replace(command, until=until, seconds=math.inf, progress=None)
        elif isinstance(command, commands.Infer):
            is_change = any(has_changed for _, has_changed in results)
            results = [result for result, _ in results]
        is_repeatable = command.is_replayable and not isinstance(command, commands.Switch)
        if is_change and not isinstance(command, commands.Switch):
            is_repeatable &= self._history.log(command)
        self._coordinator.completed(is_change, is_repeatable)
        return results

    def _is_for_ranks(self, layout: RankLayout) -> bool:
        return layout.size(*DIMENSIONS) == self._workers.size

    def _note_change(self, steps_before: int, redo: Command[Any] | None) -> None:
        super()._note_change(steps_before, redo)
        self._poll_stores()
        if self._must_pause:  # the call must not return while a single fault could undo it
            self._settle()

    def observe(self, report: StepReport) -> bool:
        """The ranks pause only when asked, so they go on while the script is suspended."""
        self._reported = max(self._reported, report.steps)
        is_due_after_next = time.monotonic() + report.seconds >= self._snapshot_due_at
        return super().observe(report) or self._must_pause or is_due_after_next

    def procs(self, replica: int) -> list[ProcMesh]:
        check_int("replica", replica, 0, 0)
        return self._ranks.meshes

    def describe(self) -> dict[str, Any]:
        goodput = 1 - self._lost_seconds / (time.monotonic() - self._began)
        return super().describe() | {"failures": self._failures, "goodput": goodput}

    def on_failure(self, failure: MeshFailure) -> None:
        """The calls that need the failed proc raise, and no other may be disturbed."""

    def abort(self) -> None:
        self._is_aborted = True
        self._ranks.abort()

    def _start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        self._wanted, self._declared_cluster = requested, cluster
        self._settle()

    def _switch(self, requested: Strategy | Plan, procs: ProcMesh | None) -> None:
        if procs is not None:
            raise UsageError(
                "a trainer that was given hosts keeps them: save, and load into another"
            )
        while True:
            with contextlib.suppress(_Resized):
                self._settle()
                plan = self._plan_with_room(requested, self._cluster, self.run)
                self.run(commands.Switch(plan.layout))
                break
        self._wanted, self._plans = requested, {}
        self._coordinator.forget_plans()
        self._take_plan(plan)
        self._settle()

    def _close(self) -> None:
        with contextlib.suppress(RanksLost, SupervisionError, ft.TrainingError):
            if self._ranks.meshes and self._plans:
                self._wait_for(self._workers.begin_stop())  # for their `DataLoader`s' sake
        for ending in [*self._ranks.end(), *self._stores.end()]:
            ending.exception()
        self._ranks.close()

    # The coordinator's orders

    def _settle(self) -> None:
        """Returns once a command may run."""
        self._is_settling = True
        wait_s = _SHORTEST_WAIT_S
        try:
            while True:
                self._poll_stores()
                order = self._coordinator.next()
                if order.action is Action.PROCEED:
                    self._must_pause = False
                    self._snapshot_due_at = time.monotonic() + order.snapshot_due
                    return
                if order.action is Action.WAIT:
                    time.sleep(wait_s)
                    wait_s = min(1.2 * wait_s, _POLL_INTERVAL_S)
                    continue
                wait_s = _SHORTEST_WAIT_S
                self._obey(order)
        finally:
            self._is_settling = False

    def _obey(self, order: Instruction) -> None:
        began = time.monotonic()
        try:
            match order.action:
                case Action.START:
                    self._start_ranks(order)
                case Action.REDO:
                    self._redo()
                case Action.CAPTURE:
                    self._capture(order.snapshot)
                case Action.SAVE:
                    self._save_to_grow()
                case _:
                    self._end_ranks()
                    raise ft.TrainingError(self._explain(order.text))
        except RanksLost as loss:
            self._note_loss(loss)
        if order.action in (Action.START, Action.REDO) and self._failures:
            self._lost_seconds += time.monotonic() - began

    def _start_ranks(self, order: Instruction) -> None:
        self._end_ranks()
        before, self._hosts = len(self._hosts), order.hosts
        self._is_starting = True
        try:
            self._ranks.start([self._stores.hosts[each].mesh for each in order.hosts])
            self._build_by_best_plan(order)
        except (UsageError, ActorError) as error:
            if order.source is StateSource.FIRST_WEIGHTS:
                raise
            if isinstance(error, ActorError) or len(order.hosts) in self._plans:
                cause = getattr(error, "exception", error)
                is_ours = isinstance(cause, RDMATransferError | SupervisionError)
                shown = cause if is_ours else error  # which has the user's frames
                raise RanksLost(f"new ranks could not take the state: {shown}") from None
            self._end_ranks()
            _say(f"no plan works on {_count_of(order.hosts)}: {error}")
            self._coordinator.does_not_fit()
            return
        except SupervisionError as error:
            raise RanksLost(error) from None
        finally:
            self._is_starting = False
        self._to_repeat = None
        if order.source is StateSource.SNAPSHOT:
            self._to_repeat = self._history.since(order.snapshot)
            steps = self._history.snapshots[order.snapshot].steps
            _say(f"going on from the snapshot of step {steps}")
        if before and before != len(order.hosts):
            _say(f"training on {_count_of(order.hosts)}, with {self.layout.plan.strategy}")
        self._coordinator.started()

    def _build_by_best_plan(self, order: Instruction) -> None:
        attempt = functools.partial(self._build, order)
        if order.source is StateSource.FIRST_WEIGHTS or len(order.hosts) in self._plans:
            return retry_without_splitting(attempt, self._wanted)
        *closer, last = strategies_for_another_size(self._wanted, self.layout)
        for strategy in closer:
            with contextlib.suppress(UsageError):
                return retry_without_splitting(attempt, strategy)
        return retry_without_splitting(attempt, last)

    def _build(self, order: Instruction, requested: Strategy | Plan) -> None:
        """Spawns workers on the new procs, plans unless that has been done, and builds."""
        self._workers = workers = self._spawn(self._ranks.meshes)
        self._needs_recovery = False
        self._stores.machines = len({machine for machine, _ in workers.processes})
        declared = self._declared_cluster and first_devices(self._declared_cluster, workers.size)
        try:
            plan = self._plans.get(len(order.hosts))
            plan = plan or self._plan_with_room(requested, declared, super().run)
            self._run_together((workers, self._first_command(order, plan.layout)))
        except UsageError:
            self._wait_for(workers.begin_stop())
            raise
        self._take_plan(plan)

    def _first_command(self, order: Instruction, layout: RankLayout) -> Command[None]:
        if order.source is not StateSource.SNAPSHOT:
            return commands.Start(layout)
        taken, hosts = self._history.snapshots[order.snapshot], self._stores.hosts
        holders = [{each: hosts[each].store for each in part} for part in order.holders]
        source = SnapshotSource(
            order.snapshot, taken.header, taken.shard_layouts, holders, order.hosts, self._patience
        )
        return commands.Restore(layout, source, is_same_plan=taken.layout is layout)

    def _plan_with_room(
        self,
        requested: Strategy | Plan,
        cluster: Cluster | None,
        run: Callable[[Command[Any]], list[Any]],
    ) -> HostPlan:
        def plan_for(cluster: Cluster | None) -> Planned:
            return cast(Planned, run(commands.MakePlan(requested, cluster))[0])

        memories = [self._stores.hosts[each].memory for each in self._hosts]
        return plan_with_room(plan_for, cluster, memories, copies=min(len(self._stores.up()), 2))

    def _take_plan(self, plan: HostPlan) -> None:
        self._plans[len(self._hosts)] = plan
        self._cluster = plan.cluster
        self._stats = dataclasses.replace(self._stats, stragglers={})
        self._adopt(plan.layout, self._wanted)

    def _redo(self) -> None:
        try:
            if self._to_repeat is None:
                self._go_back(super().run, "the state in memory")
            for command in self._to_repeat or ():
                super().run(command)
        except (UsageError, ActorError) as error:
            raise RanksLost(f"a call failed when it was repeated: {error}") from None
        except ft.TrainingError:
            self._coordinator.redone()  # the trainer goes on from its checkpoint
            raise
        self._coordinator.redone()

    def _capture(self, snapshot: int) -> None:
        stores = [self._stores.hosts[each].store for each in self._hosts]
        obstacle = self._plans[len(self._hosts)].obstacle
        began = time.perf_counter()
        try:
            shards = [] if obstacle else super().run(commands.Capture(snapshot, stores))
        except (UsageError, ActorError) as error:
            obstacle = str(getattr(error, "exception", error))
            if not self._do_stores_answer(stores):
                return self._coordinator.capture_failed()
        if obstacle and obstacle != self._snapshot_obstacle:
            way_back = "go back to its checkpoint" if self.checkpoints else "end"
            _say(f"no snapshot is taken, so after a failure the run may {way_back}: {obstacle}")
        self._snapshot_obstacle = obstacle
        if obstacle:
            return self._coordinator.capture_failed()
        self._history.add(snapshot, self.layout, shards)
        setup_seconds = max(each.setup_seconds for each in shards)
        return self._coordinator.captured(time.perf_counter() - began - setup_seconds)

    def _do_stores_answer(self, stores: list[SnapshotStore]) -> bool:
        """Waits until each of the ranks' stores has answered a new ping, or one has failed."""
        hosts = [self._stores.hosts[each] for each in self._hosts]
        with contextlib.suppress(SupervisionError):
            for host in hosts:
                host.liveness.ping_now()
        while all(host.has(store) for host, store in zip(hosts, stores, strict=True)):
            if not any(host.liveness.is_waiting for host in hosts):
                return True
            time.sleep(_SHORTEST_WAIT_S)
            self._poll_stores()
        return False

    def _save_to_grow(self) -> None:
        is_counted = super().run(commands.CountSteps())[0] == self.steps  # not after a failed fit
        try:
            if is_counted:
                self.save_now()
        except CheckpointError:
            is_counted = False
        self._coordinator.saved(is_counted)

    # Waiting, and losses

    def _run_together(self, *calls: tuple[WorkerGroup, Command[_R]]) -> list[_R]:
        try:
            return super()._run_together(*calls)
        except SupervisionError as error:
            raise RanksLost(error) from None

    def _answers_of(self, futures: Sequence[Future[Any]]) -> list[Any]:
        self._wait_for(futures)
        answers = super()._answers_of(futures)
        failures = {n: each for n, each in enumerate(answers) if isinstance(each, RankFailure)}
        if failures and all(each.is_secondary for each in failures.values()):
            links = [(rank, peer) for rank, each in failures.items() for peer in each.lost_ranks]
            cause = failures[links[0][0] if links else min(failures)].error.exception
            raise RanksLost(f"the ranks cannot reach each other: {cause}", links)
        return answers

    def _stop(self, workers: WorkerGroup) -> None:
        """Their procs are ended anyway, and a frozen one must not be waited for."""

    def _wait_for(self, futures: Sequence[Future[Any]]) -> None:
        """Raises as soon as any of them fails, since the ranks of the others may wait for ever."""
        pending = [*futures]
        while pending:
            with contextlib.suppress(TimeoutError):
                pending[0].get(timeout=_POLL_INTERVAL_S)
            for future in [each for each in pending if each.done()]:
                future.get()
                pending.remove(future)
            if pending:
                self._ranks.poll(self._is_starting)
                self._poll_stores()

    def _poll_stores(self) -> None:
        if self._is_aborted:
            self._ranks.end()
            raise ft.TrainingError("the trainer was aborted")
        self._stores.poll()
        for order in self._coordinator.take_background():
            if order.action is Action.COPY:
                self._stores.copy(order)
            elif order.action is Action.DROP:
                self._history.drop(order.snapshot)
                self._stores.drop(order.snapshot, kept=[*self._history.snapshots])
            else:
                _say(order.text)
        self._must_pause = self._coordinator.wants_pause()

    def _end_ranks(self) -> None:
        """Returns once they are gone, and their GPUs are free."""
        self._store.close_scope.broadcast(self._scope)
        for ending in self._ranks.end():
            while not ending.done():
                with contextlib.suppress(TimeoutError):
                    ending.exception(_POLL_INTERVAL_S)
                self._poll_stores()

    def _note_loss(self, loss: RanksLost) -> None:
        self._poll_stores()  # which raises if the trainer has been aborted
        step = max(self.steps, self._reported)
        text = f"the trainer lost a rank at step {step}: {loss}"
        self._failures = [*self._failures[1 - _FAILURES_SHOWN_MAX :], {"step": step, "text": text}]
        _say(text)
        self._end_ranks()
        count = self._run_options.procs_per_host
        links = [(self._hosts[a // count], self._hosts[b // count]) for a, b in loss.bad_links]
        self._coordinator.ranks_lost(links)

    def _explain(self, reason: str) -> str:
        text = f"the trainer cannot go on from step {self.steps}: {reason}"
        if self._snapshot_obstacle:
            text += f"\nWhy it had no new snapshot: {self._snapshot_obstacle}"
        return text + (
            f"\nThe last failure: {self._failures[-1]['text']}" if self._failures else ""
        )


def patience_of(options: ft.Options) -> float:
    """Returns the seconds after which any store that has died or frozen has been reported."""
    return options.progress_timeout + 2 * float(store.effective()["liveness_timeout"])


def _count_of(hosts: Sequence[int]) -> str:
    return "one host" if len(hosts) == 1 else f"{len(hosts)} hosts"
