"""This module runs commands on one rank of a replica, and gives its state to `monarch.ft`."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import PrefixStore

from monarch import ft
from monarch._groups.groups import any_rank, gather
from monarch._torch.modules import buffer_dict
from monarch._training.tensor_tree import digest, is_plain
from monarch.parallel._config import TrainerConfig
from monarch.parallel._model.attributes import AttributeChanges
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank import commands
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.failures import RankFailure, results_or_raise
from monarch.parallel._rank.worker import TrainerWorker

_R = TypeVar("_R")


@dataclass
class CommandSideEffects:
    """These are what a command has changed beside the weights and the optimizers."""

    #: The process in which they were made.
    origin: str
    buffers: dict[str, Tensor | None]
    attributes: AttributeChanges | None


class ReplicatedWorker:
    """A `ReplicatedWorker` is a `TrainerWorker` as the state that the replicas keep equal."""

    def __init__(self, config: TrainerConfig) -> None:
        self._world: Any = dist.group.WORLD
        self._rank = dist.get_rank()
        self._executions = 0
        self._id = uuid.uuid4().hex
        self.worker = TrainerWorker(config, self._rank, dist.get_world_size())
        #: Whether it has only the first weights, in the place of a state that was lost.
        self.is_lost = False

    def run_or_raise(self, command: Command[_R]) -> _R:
        """Carries out a command without which the replica is of no use.

        If it fails, all ranks raise the root cause.
        """
        result = self._execute(command)
        failures = gather(self._world, result if isinstance(result, RankFailure) else None)
        results_or_raise(failures)
        assert not isinstance(result, RankFailure)
        return result

    def run(self, command: Command[_R]) -> _R | RankFailure:
        """If the command fails on any rank of the replica, all recover and give a `RankFailure`."""
        result = self._execute(command)
        if not any_rank(self._world, isinstance(result, RankFailure)):
            return result
        self.run_or_raise(commands.Recover())
        return result if isinstance(result, RankFailure) else RankFailure.elsewhere(self._rank)

    @property
    def layout(self) -> RankLayout:
        return self.worker.unchecked_engine.layout

    def switch_or_raise(self, layout: RankLayout) -> None:
        """Takes the plan that the other replicas have. One that cannot must be replaced."""
        if layout.plan != self.layout.plan:
            self.run_or_raise(commands.Switch(layout))

    def changes(self) -> list[bool]:
        """Tells whether the last command has changed the attributes, and then each buffer."""
        engine, before = self.worker.unchecked_engine, self.worker.snapshot
        if before is None:
            return [False] * (1 + len(engine.partition.buffer_registrations))
        return [before.attributes.has_changed(), *engine.buffers.changes_since(before)]

    def side_effects(self, changes: list[bool]) -> CommandSideEffects:
        """Returns the present values of what these flags name, in the order of `changes`."""
        partition = self.worker.unchecked_engine.partition
        has_attributes, *flags = changes
        buffers = {}
        for (name, places), flag in zip(partition.buffer_registrations.items(), flags, strict=True):
            if flag:
                module, key = places[0]
                buffers[name] = buffer_dict(module).get(key)
        modules = partition.own_modules()
        attributes = self.worker.baseline.changes(modules) if has_attributes else None
        return CommandSideEffects(self._id, buffers, attributes)

    def take_side_effects(self, effects: CommandSideEffects) -> None:
        if effects.origin == self._id:
            return
        engine = self.worker.unchecked_engine
        for name, value in effects.buffers.items():
            engine.partition.set_buffer(
                name, None if value is None else value.to(engine.device, copy=True)
            )
        if effects.attributes is not None:
            self.worker.baseline.replace(effects.attributes, engine.device)

    # These make it a `Replicated` of `monarch.ft`.

    def capture(self) -> tuple[dict[str, Any], ft.Places]:
        state = self.worker.state().with_optimizers()
        adopt = commands.Adopt(state.metadata, state.tensors)
        return {"state": (self.layout, adopt, self.worker.damage, self.is_lost)}, self.places()

    def places(self) -> ft.Places:
        engine = self.worker.unchecked_engine
        shards = {name: each for name, each in engine.partition.shards.items() if is_plain(each)}
        weights = engine.layout.analysis.weights
        return ft.Places(shards, {name for name in shards if not weights[name].is_trained})

    def restore(self, captured: dict[str, Any], step: int) -> None:
        layout, adopt, damage, self.is_lost = captured["state"]
        self.worker.damage = ""
        self.switch_or_raise(layout)  # it may have been built before a switch
        self.run_or_raise(adopt)
        self.worker.damage = damage

    def digest(self) -> tuple[str, float]:
        began = time.monotonic()
        if self.worker.damage:  # the next step finds whether that is so on all replicas
            return "damaged", 0.0
        state = self.worker.state().with_optimizers()
        text = f"steps={state.metadata.steps} tensors={digest(state.tensors):016x}"
        return text, time.monotonic() - began

    def originate(self, lost_step: int) -> int:
        self.is_lost = lost_step > 0
        return lost_step

    def save(self, step: int, on_done: Callable[[str], None]) -> None:
        raise NotImplementedError("a trainer's checkpoints are commands")

    def _execute(self, command: Command[_R]) -> _R | RankFailure:
        self._executions += 1
        store = PrefixStore(f"trainer/{self._executions}", self._world.get_group_store())
        try:
            return command.execute(self.worker, store)
        except Exception as error:
            return RankFailure.of(error, self._rank, self.worker.groups.failures())
