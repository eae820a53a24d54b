"""This module drives a trainer whose ranks are those of the replicas of a run of `monarch.ft`."""

import contextlib
import dataclasses
import functools
import itertools
import math
from typing import Any, TypeVar

from monarch import ft
from monarch._base.checks import check_int
from monarch._base.errors import UsageError
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import ProcMesh, SupervisionError, this_proc
from monarch.parallel._cluster import Cluster
from monarch.parallel._controller.driver import Driver, DriverOptions, Stats
from monarch.parallel._controller.redo_log import RedoLog
from monarch.parallel._plan import Plan
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import StateLost, results_or_raise
from monarch.parallel._replicas.collector import START, Collector
from monarch.parallel._replicas.start import ReplicaSetup, serve_commands
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")

_CLOSE_TIMEOUT_S = 10
_POLL_INTERVAL_S = 0.1


class ReplicaDriver(Driver):
    """A `ReplicaDriver` starts a run on demand, and gives it each command as a task.

    After the loss of every replica, it has their replacements load the newest checkpoint and repeat
    what has followed.
    """

    def __init__(self, run_options: ft.Options, options: DriverOptions) -> None:
        super().__init__(options)
        self._run_options = run_options
        self._run: ft.Run | None = None
        self._has_started = False
        self._cluster: Cluster | None = None
        self._tasks = itertools.count(START + 1)
        self._redo_log = RedoLog() if self.checkpoints else None
        self._collector = this_proc().spawn("collector", Collector, run_options.ranks)

    def run(self, command: Command[_R]) -> list[_R]:
        for losses in range(self._run_options.max_restarts + 1):
            with contextlib.suppress(StateLost):
                if losses:
                    self._restore_plan()
                    self._go_back(self._submit, "every replica")
                return self._submit(command)
        self.abort()
        raise ft.TrainingError(
            f"every replica was lost {losses + 1} times in one call, from step {self.steps} on"
        )

    def stats(self) -> Stats:
        members = self._run.members if self._run and not self._run.done() else []
        return dataclasses.replace(super().stats(), replicas=members)

    def procs(self, replica: int) -> list[ProcMesh]:
        assert self._run
        return self._run.procs(check_int("replica", replica, 0, self._run_options.replicas - 1))

    def describe(self) -> dict[str, Any]:
        assert self._run
        of_run = self._run._describe()
        return super().describe() | {
            key: of_run[key] for key in ("replicas", "failures", "goodput")
        }

    def abort(self) -> None:
        if self._run:
            self._run.abort()

    def _start(self, requested: Strategy | Plan, cluster: Cluster | None) -> None:
        options = self._run_options
        options.on_demand = True
        options.tasks_restore = self.checkpoints is not None
        self._cluster = cluster
        setup = ReplicaSetup(
            collector=self._collector,
            config=self._options.config,
            device=self._options.device,
            requested=requested,
            cluster=cluster,
            replicas=options.replicas,
            replicas_per_host=self._replicas_per_host,
        )
        self._run = ft.Run(functools.partial(serve_commands, setup), options)
        self._wait_for_answers(START)
        self._has_started = True
        # A run's first task waits for all replicas, so after this one they have all joined.
        layout = self.run(commands.GetLayout())[0]
        assert layout
        self.layout = layout

    def _switch(self, requested: Strategy | Plan, procs: ProcMesh | None) -> None:
        if procs is not None:
            raise UsageError(
                "a trainer that was given hosts keeps them: save, and load into another"
            )
        share = sum(self.layout.plan.rows)
        make_plan = commands.MakePlan(requested, self._cluster, share, self._replicas_per_host)
        planned = self.run(make_plan)[0]
        assert planned
        self.run(commands.Switch(planned.layout))
        self.layout, self._cluster = planned
        self._collector.set_layout.call_one(self.layout).get()

    def _restore_plan(self) -> None:
        """Replacements that were started before a switch have the plan of that time."""
        built = self._submit(commands.GetLayout())[0]
        assert built
        if built.plan != self.layout.plan:
            self._submit(commands.Switch(self.layout))

    @property
    def _replicas_per_host(self) -> int:
        options = self._run_options
        assert options.hosts is not None
        return math.ceil(options.replicas * options.hosts_per_replica / len(options.hosts))

    def _close(self) -> None:
        if self._run is None or self._run.done():
            return
        # Leaving the run's block kills the replicas that have not ended by then.
        with self._run, contextlib.suppress(TimeoutError, ft.TrainingError, SupervisionError):
            if self._has_started:
                self._run.stop()
                self._run.result(_CLOSE_TIMEOUT_S)

    def _submit(self, command: Command[_R]) -> list[_R]:
        assert self._run
        task = next(self._tasks)
        self._run._submit(task, PickledValue.of(command), self.steps, command.needs_audit)
        return self._wait_for_answers(task)

    def _wait_for_answers(self, task: int) -> list[Any]:
        """Returns the ranks' results. Raises if they fail, or if the run ends first."""
        assert self._run
        answers = self._collector.wait_for_answers.call_one(task)
        while True:
            with contextlib.suppress(TimeoutError):
                return results_or_raise(answers.get(timeout=_POLL_INTERVAL_S))
            if self._run.done():
                answers.cancel()
                self._run.result()
                raise RuntimeError("the trainer has been closed")
