"""This module presents a `TrainerWorker` to `monarch.ft` as the model and optimizer it expects."""

import math
import pickle
from typing import Any

import torch
from torch import Tensor, nn

from monarch import ft
from monarch._runtime.serialization.pickling import dumps
from monarch._torch.modules import buffer_dict
from monarch.parallel._rank.failures import RankFailure
from monarch.parallel._rank.state.sharded import OptimizerLoader, restore_own_modules
from monarch.parallel._rank.totals import StepTotals
from monarch.parallel._rank.worker import BackwardResult, TrainerWorker


class ModelAdapter(ft.ShardedModel):
    """A `ModelAdapter` has a rank's shards and buffers, for `monarch.ft` to sum and to heal.

    It stays the same object when the worker builds a new engine.
    """

    def __init__(self, worker: TrainerWorker) -> None:
        super().__init__()
        self._worker = worker
        engine = worker.unchecked_engine
        weights = engine.layout.analysis.weights
        self.elements = sum(math.prod(each.shape) for each in weights.values())
        self._weights: dict[str, nn.Parameter] = {}
        self.holders = nn.ModuleList()
        for name, shard in engine.partition.shards.items():
            # `monarch.ft` sums a gradient as a sparse one if a sparse Embedding holds its weight.
            holder = nn.Embedding(0, 0, sparse=weights[name].is_table)
            self._weights[name] = holder.weight = nn.Parameter(shard, weights[name].is_trained)
            self.holders.append(holder)
        self._trained_count = sum(each.is_trained for each in weights.values())
        # Its gradient carries the totals, the rows and the number of replicas that gave them.
        size = len(StepTotals.of([], [False] * self._trained_count).vector) + 2
        self.totals = nn.Parameter(torch.zeros(size, dtype=torch.float64, device="cpu"))
        self._buffer_names = [*engine.partition.buffers()]
        self.read_from_worker()

    def read_from_worker(self) -> None:
        """Takes the worker's present shards, buffers and attributes."""
        stage = self._worker.unchecked_engine.partition
        for name, parameter in self._weights.items():
            parameter.data = stage.shards[name]
        buffers = stage.buffers()
        for number, name in enumerate(self._buffer_names):
            self.register_buffer(str(number), buffers.get(name))
        # As a buffer, the leader's attributes reach all replicas, and an attempt's are undone.
        changes = self._worker.baseline.changes(stage.own_modules())
        self._worker_attributes = bytearray(dumps(changes))
        pickled = torch.frombuffer(self._worker_attributes, dtype=torch.uint8).clone()
        self.register_buffer("attributes", pickled, persistent=False)

    def write_to_worker(self) -> None:
        """Gives the worker the buffers and attributes, which `monarch.ft` may have replaced."""
        engine = self._worker.unchecked_engine
        for number, name in enumerate(self._buffer_names):
            engine.partition.set_buffer(name, self.get_buffer(str(number)))
        pickled = bytearray(self.get_buffer("attributes").cpu().numpy().data)
        if pickled != self._worker_attributes:
            self._worker.baseline.replace(pickle.loads(pickled), engine.device)
            self._worker_attributes = pickled

    def copy_buffers(self) -> dict[str, Tensor]:
        return {name: each.clone() for name, each in buffer_dict(self).items() if each is not None}

    def restore_buffers(self, copies: dict[str, Tensor]) -> None:
        buffer_dict(self).update(copies)
        self.write_to_worker()

    def set_gradients(self, result: BackwardResult | RankFailure) -> None:
        """Takes the result of a backward pass, for the commit to sum. A failure is summed too."""
        self.read_from_worker()
        if isinstance(result, RankFailure):
            result = StepTotals.of([], [False] * self._trained_count, has_failed=True), {}, 0
        totals, gradients, rows = result
        self.totals.grad = torch.cat([totals.vector, totals.vector.new_tensor([rows, 1])])
        for name, gradient in gradients.items():
            self._weights[name].grad = gradient

    def summed_gradients(self) -> BackwardResult:
        """Returns the sums over all replicas, after a commit."""
        self.write_to_worker()
        vector = self.totals.grad
        assert vector is not None
        sums = {name: each.grad for name, each in self._weights.items() if each.grad is not None}
        return StepTotals(vector[:-2]), sums, round(float(vector[-2] / vector[-1]))


class OptimizerAdapter:
    """An `OptimizerAdapter` has the part of a rank's state that the `ModelAdapter` lacks."""

    def __init__(self, worker: TrainerWorker) -> None:
        self._worker = worker

    def state_dict(self) -> dict[str, Any]:
        state = self._worker.state().with_optimizers()
        state.metadata.attributes = []
        tensors = {key: state.tensors[key] for key, _ in state.metadata.entries(of_optimizers=True)}
        return {"catalog": state.metadata, "steps": state.metadata.steps, "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self._worker.unchecked_engine
        metadata = state["catalog"]
        if metadata.seed != engine.config.seed:
            raise RuntimeError("a checkpoint with another seed was loaded while this replica began")
        self._worker.take_position(metadata)
        restore_own_modules(engine, self._worker.baseline, metadata)
        optimizers = OptimizerLoader(engine, metadata)
        for key, _, (_, destination) in optimizers.destinations():
            assert destination is not None
            destination.copy_(state["tensors"][key])
        optimizers.load()
