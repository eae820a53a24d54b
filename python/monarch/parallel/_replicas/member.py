"""This module has one rank's work on a trainer's commands, as a member among the replicas.

Each command is a task of the run, which is tried again if a member is lost. There are four kinds:

| Kind | Before the commit | After it |
|---|---|---|
| Steps | Each member computes its share, and they sum the gradients | Each updates |
| A switch | Each carries it out, and they vote | Unless it has worked on all, each goes back |
| Other changes of the state | Nothing | Each carries it out |
| All else | The leader carries it out | The others take its side effects |
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from monarch import ft
from monarch._base.errors import UsageError
from monarch._native import Act, Activity, Order
from monarch._runtime.telemetry.spans import recorded
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure, StateLost
from monarch.parallel._rank.results import StepReport
from monarch.parallel._rank.totals import StepTotals
from monarch.parallel._replicas.collector import Collector
from monarch.parallel._replicas.replicated_worker import CommandSideEffects, ReplicatedWorker

# The run goes on until it is stopped, so it is given more commits than it will ever make.
_COMMITS = 1 << 60
_NOT_FINITE = "the loss or its gradient is not finite, so nothing was changed"


@dataclass
class _Commit:
    """A `_Commit` is what a committed attempt does to a member. A replica that heals replays it."""

    #: The task that it ends, if it does and the result comes from here.
    ended_task: int | None = None
    command: Command[Any] | None = None
    side_effects: CommandSideEffects | None = None


@dataclass
class _Task:
    """A `_Task` is the command that the members are working on."""

    number: int
    #: If the command cannot be unpickled here, the failure takes its place.
    command: Command[Any] | RankFailure
    link: commands.ProgressLink | None = None
    #: The failure of an update, which ends the task at its next attempt.
    failure: RankFailure | None = None


class ReplicaMember:
    """A replica member makes one rank's attempts at tasks, and replays those that it has missed."""

    def __init__(self, replica: ft.Replica, state: ReplicatedWorker, collector: Collector) -> None:
        self._replica = replica
        self._replication = replica._replication
        self._state = state
        self._collector = collector
        self._task: _Task | None = None
        #: The buckets for the gradients, with the layout for which they were made.
        self._sum: tuple[RankLayout, ft.GradientSum] | None = None

    def serve(self) -> None:
        """Works on tasks until the run is stopped."""
        self._replication.join(self._state, _COMMITS, 1, "a trainer's tasks")
        while order := self._replication.next_work():
            if order.act is Act.TRAIN:
                self._attempt(order)
            elif entry := self._replication.fetch_missed(order, ft.Places(are_writable=False)):
                if "layout" in entry:
                    self._state.switch_or_raise(entry["layout"])
                elif "commit" in entry:
                    self._apply(entry["commit"])
                else:
                    self._state.restore(entry, order.step)
                del entry  # or it would hold the sums until the next healing
        self._state.worker.close()

    def answer(self, task: int, value: object) -> bool:
        """Returns whether the answer was still awaited."""
        client = self._replication.client
        with client.waiting():
            return self._collector.answer.call_one(
                task, client.replica_id, client.rank, value
            ).get()

    def _attempt(self, order: Order) -> None:
        task = self._task_of(order)
        command = task.command
        self._state.worker.snapshot = None
        if isinstance(command, Command) and self._state.is_lost and command.needs_state:
            command = RankFailure.of(StateLost(), self._replica.rank)
        if isinstance(command, commands.Stepping):
            with recorded(Activity.STEP, "step", self._steps):
                self._attempt_step(order, task, command)
        elif isinstance(command, commands.Switch):
            self._attempt_switch(order, command)
        elif isinstance(command, Command) and command.changes_state:
            self._attempt_change(order, command)
        else:
            self._attempt_read(order, command)

    def _task_of(self, order: Order) -> _Task:
        if self._task is None or self._task.number != order.task:
            sealed = self._replication.client.task
            assert sealed
            try:
                self._task = _Task(order.task, sealed.open())
            except Exception as error:
                self._task = _Task(order.task, RankFailure.of(error, self._replica.rank))
            if isinstance(self._task.command, commands.Train) and self._replica.rank == 0:
                self._task.link = commands.ProgressLink(self._task.command)
        return self._task

    def _attempt_step(self, order: Order, task: _Task, command: commands.Stepping) -> None:
        report = self._replication.begin_attempt(order)
        update, has_rows = self._backward(order, task, command)
        commit = _Commit()

        def exchange() -> None:
            if order.members > 1:
                update.totals.all_reduce(self._replication.cross_group.group())
                if not update.totals.has_failed:
                    update.gradients = self._gradient_sum().all_reduce(update.gradients)
            commit.side_effects = self._agree_on_side_effects(order, has_rows)
            report.step = self._steps
            report.is_last = True
            if update.totals.has_failed:
                return
            commit.command = update
            report.finite = ft.are_finite(update.gradients.values())
            report.step += 1
            if isinstance(command, commands.Train) and report.step < command.until:
                report.is_last = bool(task.link and task.link.must_pause())

        decision = self._replication.conclude(order, report, exchange)
        if decision.act is Act.COMMIT and commit.command:
            commit.ended_task = task.number if decision.is_last else None
            self._publish(order, commit)
            result = self._apply(commit, task.link)
            task.failure = result if isinstance(result, RankFailure) else None
            return
        self._state.worker.restore_snapshot()
        if decision.act is Act.RETRY:
            return
        self._replication.publish(order)
        if decision.act is Act.SKIP:
            self.answer(task.number, RankFailure.of(UsageError(_NOT_FINITE), self._replica.rank))
        else:
            self.answer(task.number, RankFailure.elsewhere(self._replica.rank))

    def _backward(
        self, order: Order, task: _Task, command: commands.Stepping
    ) -> tuple[commands.Update, bool]:
        """Returns the update by this member's share alone, and whether that share had any rows."""
        share = order.position, order.position + 1, order.members
        backward = commands.Backward(command, share)
        result = self._state.run(backward) if task.failure is None else task.failure
        if isinstance(result, RankFailure):
            self._collector.note_cause.call_one(task.number, result).get()
            unused = [False] * len(self._state.worker.unchecked_engine.gradients.names)
            result = StepTotals.of([], unused, has_failed=True), {}, 0
        totals, gradients, rows = result
        update = commands.Update(totals, gradients, rows, command.needs_finite_loss)
        return update, totals.has_micro_batches

    def _attempt_switch(self, order: Order, command: commands.Switch) -> None:
        """Whatever fails, all members have one plan when the next attempt begins."""
        report = self._replication.begin_attempt(order)
        report.step = self._steps
        report.is_last = True
        old_layout, self._sum = self._state.layout, None
        with self._replica.busy():
            failure = self._state.run(command)
        if failure:
            self._collector.note_cause.call_one(order.task, failure).get()
        damage = self._state.worker.damage
        votes = torch.tensor([bool(failure), not damage], device="cpu")

        def exchange() -> None:
            self._replication.cross_group.start_sum(votes).wait()
            if damage and votes[1]:
                raise RuntimeError(f"its state is not whole, since {damage}")

        is_committed = self._replication.conclude(order, report, exchange).act is Act.COMMIT
        if is_committed and not votes[0]:
            self._replication.publish(order, lambda: ({"layout": command.layout}, ft.Places()))
            self.answer(order.task, None)
            return
        if not failure:
            with self._replica.busy():
                self._state.switch_or_raise(old_layout)
        if is_committed:
            self._replication.publish(order)
            self.answer(order.task, RankFailure.elsewhere(self._replica.rank))

    def _attempt_change(self, order: Order, command: Command[Any]) -> None:
        report = self._replication.begin_attempt(order)
        report.step = self._steps
        report.is_last = True
        if self._replication.conclude(order, report, lambda: None).act is not Act.COMMIT:
            return
        commit = _Commit(order.task, command)
        if command.is_replayable:
            self._publish(order, commit)
        self._apply(commit)
        if not command.is_replayable:
            self._replication.publish(order, self._state.capture)

    def _attempt_read(self, order: Order, command: Command[Any] | RankFailure) -> None:
        """The leader answers before the commit, since no other member has the result."""
        report = self._replication.begin_attempt(order)
        report.step = self._steps
        report.is_last = True
        is_leader = order.position == 0
        if is_leader:
            with self._replica.busy():
                result = self._state.run(command) if isinstance(command, Command) else command
            self.answer(order.task, result)
        commit = _Commit()

        def exchange() -> None:
            commit.side_effects = self._agree_on_side_effects(order, has_run=is_leader)

        if self._replication.conclude(order, report, exchange).act is Act.COMMIT:
            self._publish(order, commit)
            self._apply(commit)
        else:
            self._state.worker.restore_snapshot()

    def _agree_on_side_effects(self, order: Order, has_run: bool) -> CommandSideEffects | None:
        """Returns what any member has changed, with the values of the first that has run a batch.

        A member whose state is not whole raises here, unless that is so for all.
        """
        if order.members == 1 and not self._replication.is_serving:
            return None
        cross_group = self._replication.cross_group
        is_damaged = bool(self._state.worker.damage)
        who_has_run = [has_run and each == order.position for each in range(order.members)]
        votes = torch.tensor([not is_damaged, *who_has_run, *self._state.changes()], device="cpu")
        cross_group.start_sum(votes).wait()
        is_any_whole, *flags = votes.tolist()
        if is_damaged and is_any_whole:
            raise RuntimeError(f"its state is not whole, since {self._state.worker.damage}")
        who_has_run, changes = flags[: order.members], flags[order.members :]
        if not any(changes):
            return None
        source = who_has_run.index(True) if any(who_has_run) else 0
        own = self._state.side_effects(changes) if source == order.position else None
        effects: CommandSideEffects = cross_group.broadcast(own, source)
        return effects

    def _publish(self, order: Order, commit: _Commit) -> None:
        self._replication.publish(order, lambda: ({"commit": commit}, ft.Places()))

    def _apply(self, commit: _Commit, link: commands.ProgressLink | None = None) -> Any:
        """Returns the result of the commit's command, which it also sends to whoever waits."""
        steps_before = self._steps
        result = None
        if commit.command:
            may_take_long = commit.command.changes_state
            with self._replica.busy() if may_take_long else contextlib.nullcontext():
                result = self._state.run(commit.command)
        has_failed = isinstance(result, RankFailure)
        if commit.side_effects and not (has_failed and self._steps == steps_before):
            self._state.take_side_effects(commit.side_effects)
        if isinstance(commit.command, commands.Resume) and not has_failed:
            self._state.is_lost = False
        if link and isinstance(result, StepReport):
            link.send(result)
        if commit.ended_task is not None:
            self.answer(commit.ended_task, result)
        return result

    @property
    def _steps(self) -> int:
        return self._state.worker.unchecked_engine.steps

    def _trained(self) -> dict[str, torch.Tensor]:
        engine = self._state.worker.unchecked_engine
        weights = engine.layout.analysis.weights
        return {n: shard for n, shard in engine.partition.shards.items() if weights[n].is_trained}

    def _gradient_sum(self) -> ft.GradientSum:
        """Makes the buckets at their first use under a plan. A single replica needs none."""
        layout = self._state.layout
        if self._sum is None or self._sum[0] is not layout:
            tables = {name for name, weight in layout.analysis.weights.items() if weight.is_table}
            cross_group = self._replication.cross_group
            self._sum = layout, ft.GradientSum(self._trained(), tables, cross_group)
        return self._sum[1]
