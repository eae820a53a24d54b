"""This module runs one rank of a planned model as a rank of a replica of `monarch.ft`.

Each of the trainer's commands is a step there. So a command is tried again if a replica dies, and a
replacement catches up through the same sequence.
"""

import math
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import PrefixStore

from monarch import ft
from monarch._groups.groups import any_rank, gather
from monarch._runtime.serialization.pickling import PickledValue
from monarch.parallel._cluster import Cluster
from monarch.parallel._config import TrainerConfig
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure
from monarch.parallel._rank.worker import StepReport, TrainerWorker
from monarch.parallel._replicas.adapters import ModelAdapter, OptimizerAdapter
from monarch.parallel._replicas.command_log import START, CommandLog, PastStep
from monarch.parallel._strategy import Strategy

_R = TypeVar("_R")

# `monarch.ft` shares out so many "samples" in each step, which stand for fractions of the batch.
_SHARES = 1 << 20
# The run goes on until it is stopped, so it is given more steps than it will ever make.
_STEPS = 1 << 40


@dataclass
class ReplicaSetup:
    """A `ReplicaSetup` has what a replica needs in order to build its model and find commands."""

    command_log: CommandLog
    config: PickledValue  # a `TrainerConfig`
    device: str
    requested: Strategy | Plan
    cluster: Cluster | None
    replicas: int
    replicas_per_host: int


def serve_commands(setup: ReplicaSetup, replica: ft.Replica) -> None:
    """Is the training function of the run."""
    rank = _ReplicaRank(setup, replica)
    rank.start()
    rank.serve()


class _ReplicaRank:
    """A `_ReplicaRank` fetches commands from the log, and carries them out on its worker."""

    def __init__(self, setup: ReplicaSetup, replica: ft.Replica) -> None:
        self._setup = setup
        self._replica = replica
        self._log = setup.command_log
        self._rank = replica.rank
        self._world: Any = dist.group.WORLD
        self._incarnation: str = gather(self._world, uuid.uuid4().hex)[0]
        self._executions = 0
        self._config: TrainerConfig = setup.config.open()
        seed = self._log.loaded_seed.call_one().get()
        if seed is not None:
            self._config.seed = seed
        self._worker = TrainerWorker(self._config, self._rank, dist.get_world_size())

    def start(self) -> None:
        """Builds the model by the plan that all replicas share."""
        device = self._setup.device
        self._require(commands.Join(str(self._replica.device) if device == "auto" else device))
        self._require(commands.Start(self._agree_on_layout()))
        self._answer(START, None)
        if self._rank == 0:
            self._log.help_to_join.broadcast(self._replica.index, self._incarnation)

    def serve(self) -> None:
        """Carries out commands until the run is stopped."""
        model, optimizer = ModelAdapter(self._worker), OptimizerAdapter(self._worker)
        has_joined = False
        for step in self._replica.steps(_STEPS, _SHARES, model=model, optimizer=optimizer):
            with self._replica._waiting():
                entry = self._log.fetch.call_one(step.index).get()
            model.write_to_worker()  # what healing, or the leader's last command, has brought
            # A step has one part, or none while the replica replays what it has missed.
            if len(step.parts) and not has_joined:
                self._log.joined.broadcast(self._replica.index)
                has_joined = True
            if isinstance(entry, commands.Step | PastStep):
                self._train(step, entry, model)
            else:
                self._run_other(step, entry, model)

    def _agree_on_layout(self) -> RankLayout:
        """The replica with the index 0 makes the plan, unless there is one already."""
        layout = None
        if self._rank == 0 and self._replica.index == 0:
            layout = self._log.known_layout.call_one().get()
        elif self._rank == 0:
            layout = self._log.wait_for_layout.call_one().get()
        if not any_rank(self._world, layout is not None):
            setup = self._setup
            rows = math.ceil(self._config.sample.rows / setup.replicas)
            planned = self._require(
                commands.MakePlan(setup.requested, setup.cluster, rows, setup.replicas_per_host)
            )
            if planned:
                layout = self._log.propose_layout.call_one(planned.layout).get()
        agreed: RankLayout = gather(self._world, layout)[0]
        return agreed

    def _train(self, step: ft.Step, entry: commands.Step | PastStep, model: ModelAdapter) -> None:
        buffers_before = model.copy_buffers()
        for part in step.parts:
            assert isinstance(entry, commands.Step)
            self._backward(step.index, entry, part.samples, model)
        if step.commit():
            self._answer(step.index, self._update(model, buffers_before))
        else:
            model.write_to_worker()

    def _backward(
        self, number: int, command: commands.Step, shares: Sequence[int], model: ModelAdapter
    ) -> None:
        first = shares[0] % _SHARES
        result = self._attempt(commands.Backward(command, (first, first + len(shares), _SHARES)))
        if isinstance(result, RankFailure):
            self._log.backward_failed.call_one(number, result).get()
        model.set_gradients(result)

    def _update(
        self, model: ModelAdapter, buffers_before: dict[str, Tensor]
    ) -> StepReport | RankFailure:
        """An error in any replica's backward pass leaves all replicas as they were before it."""
        totals, gradients, rows = model.summed_gradients()
        steps_before = self._worker.unchecked_engine.steps
        result: StepReport | RankFailure
        if totals.has_failed:
            result = RankFailure.elsewhere(self._rank)
        else:
            result = self._attempt(commands.Update(totals, gradients, rows))
        model.read_from_worker()
        if self._worker.unchecked_engine.steps == steps_before:
            model.restore_buffers(buffers_before)
        return result

    def _run_other(self, step: ft.Step, command: Command[Any] | None, model: ModelAdapter) -> None:
        """Every replica carries out a command that changes the state, and else only the leader."""
        has_part = bool(list(step.parts))  # which must be gone through before the commit
        if (command is not None and command.changes_state) or (has_part and step.is_leader):
            with self._replica.busy():
                result = None if command is None else self._attempt(command)
            model.read_from_worker()
            self._answer(step.index, result)
        step.commit()

    def _require(self, command: Command[_R]) -> _R:
        """Carries out a command of the start. If it fails, the replica reports that and idles."""
        result = self._attempt(command)
        if isinstance(result, RankFailure):
            self._answer(START, result)
            self._log.fetch.call_one(_STEPS).get()  # which waits until the log is closed
            raise result.error
        return result

    def _attempt(self, command: Command[_R]) -> _R | RankFailure:
        """If the command fails on any rank of the replica, all recover and give a `RankFailure`."""
        result: _R | RankFailure
        try:
            result = self._execute(command)
        except Exception as error:
            result = RankFailure.of(error, self._rank, self._worker.group_failures())
        if not any_rank(self._world, isinstance(result, RankFailure)):
            return result
        self._execute(commands.Recover())
        return result if isinstance(result, RankFailure) else RankFailure.elsewhere(self._rank)

    def _execute(self, command: Command[_R]) -> _R:
        self._executions += 1
        store = PrefixStore(f"trainer/{self._executions}", self._world.get_group_store())
        return command.execute(self._worker, store)

    def _answer(self, number: int, value: object) -> None:
        self._log.answer.call_one(number, self._incarnation, self._rank, value).get()
