"""This module implements the trainer's `state_dict`, `load_state_dict` and `save_pretrained`."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._torch.state_dicts import EXTRA_STATE, default_metadata, set_metadata
from monarch._training.sharded_state import TensorPieces
from monarch.parallel._deferred_init.recorder import DeferredTensor
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state import whole_model
from monarch.parallel._rank.state.checkpoints import require_fit
from monarch.parallel._rank.state.sharded import RankState, extra_state_key

#: PEFT may save a weight whose name has one of these, even if it is frozen.
_PEFT_NAME_PARTS = "lora_", "modules_to_save", "embed", "lm_head", "wte"


@dataclass
class StateDictShard:
    """A `StateDictShard` is what one rank sends of the whole model's `state_dict`."""

    #: The pieces of the weights and buffers, by name.
    tensors: dict[str, TensorPieces] = field(default_factory=dict)
    #: The modules' extra state, by key.
    extra_states: dict[str, Any] = field(default_factory=dict)
    #: From rank 0: the name of what each key holds, and the `_metadata` with each module's version.
    names_by_key: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] | None = None
    #: From rank 0, in the place of all that: what the whole model's own `state_dict` gave.
    whole: dict[str, Any] | None = None


def needs_whole_model(engine: TrainingEngine, state: RankState) -> bool:
    """Tells whether only the whole model can give its `state_dict`. It is collective."""
    model = engine.partition.model
    return whole_model.saves_in_its_own_way(model) or _has_late_buffers(engine, state)


def state_dict_shard(engine: TrainingEngine, state: RankState) -> StateDictShard:
    """Returns the part of the `state_dict` that no lower rank holds. It is collective."""
    rank, partition = engine.rank, engine.partition
    if needs_whole_model(engine, state):
        whole = whole_model.gather_whole(engine, state, state.gather_metadata(engine.world))
        return StateDictShard(whole=None if whole is None else whole.model.state_dict())
    own = StateDictShard()
    if rank == 0:
        own.names_by_key = partition.keys
        modules = partition.model.named_modules(remove_duplicate=False)
        own.metadata = {name: default_metadata(module) for name, module in modules}
    names = {*partition.keys.values()}
    for key, entry in state.metadata.tensors.items():
        sharding, shard = state.source_shard(key, entry)
        if entry.name in names and sharding.is_first_holder(rank):
            assert shard is not None
            own.tensors[entry.name] = TensorPieces.of_shard(shard, sharding, rank)
    if rank % engine.layout.stride("pipeline") == 0:
        extra_states = state.metadata.extra_states.items()
        own.extra_states = {extra_state_key(name): value for name, value in extra_states}
    return own


def join_state_dict(shards: list[StateDictShard]) -> dict[str, Any]:
    """Joins all ranks' shards into the whole model's `state_dict`."""
    first = shards[0]
    if first.whole is not None:
        return first.whole
    values: dict[str, Any] = {}
    for shard in shards:
        values |= shard.extra_states
        for name, pieces in shard.tensors.items():
            if name not in values:
                values[name] = torch.empty(pieces.shape, dtype=pieces.dtype, device="cpu")
            pieces.copy_into(values[name])
    for key, name in first.names_by_key.items():
        if name not in values:
            raise UsageError(f"{key} in the model's state_dict is no dense parameter or buffer")
    state_dict = {key: values[name] for key, name in first.names_by_key.items()}
    return with_metadata(state_dict, first.metadata)


def with_metadata(weights: Mapping[str, Any], metadata: Any) -> dict[str, Any]:
    """Returns the weights in the form of torch's `state_dict`, which has a `_metadata`."""
    state_dict = collections.OrderedDict(weights)
    set_metadata(state_dict, metadata)
    return state_dict


def load_state_dict(engine: TrainingEngine, state: RankState, given: Mapping[str, Any]) -> None:
    """Loads a whole `state_dict`, which every rank is given. It is collective."""
    partition = engine.partition

    def load(model: nn.Module) -> None:
        try:
            model.load_state_dict(given)
        except RuntimeError as error:
            raise UsageError(f"the model does not take the state_dict: {error}") from error

    if (
        whole_model.loads_in_its_own_way(partition.model)
        or whole_model.saves_in_its_own_way(partition.model)
        or _has_late_buffers(engine, state)
    ):
        whole_model.load_whole(engine, state, [load])
        return
    tensors = {
        partition.keys.get(key, key): value
        for key, value in given.items()
        if not key.endswith(EXTRA_STATE)
    }
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise UsageError(f"{name} in the weights is no tensor")
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    require_fit(engine, shapes, "the state_dict")
    for name, shard in partition.shards.items():
        pieces = TensorPieces.of_shard(shard, engine.layout.sharding(name), engine.rank)
        pieces.copy_from(tensors[name].detach())
    for name, buffer in partition.buffers().items():
        if name in tensors:
            partition.set_buffer(name, tensors[name].to(buffer, copy=True))
    for name, module in partition.own_modules().items():
        if extra_state_key(name) in given:
            module.set_extra_state(given[extra_state_key(name)])


def save_pretrained(
    engine: TrainingEngine, state: RankState, path: Path, options: dict[str, Any]
) -> None:
    """Gathers the weights on rank 0, and calls the model's own method there. It is collective."""
    own_model: Any = engine.partition.model
    if not hasattr(own_model, "save_pretrained"):
        raise UsageError(f"{type(own_model).__name__} has no save_pretrained: use save")
    metadata = state.gather_metadata(engine.world)
    wanted = {entry.name for entry in metadata.tensors.values()}
    if hasattr(own_model, "peft_config"):  # its files have only the adapters
        weights = engine.layout.analysis.weights
        trained = {name for name, weight in weights.items() if weight.requires_grad}
        parts = *_PEFT_NAME_PARTS, *own_model.peft_config
        wanted = {name for name in wanted if name in trained or any(p in name for p in parts)}
    if engine.rank == 0:
        path.mkdir(parents=True, exist_ok=True)
    whole = whole_model.gather_whole(engine, state, metadata, wanted, path)
    if whole is not None:
        model: Any = whole.model
        state_dict = {
            key: value.detach() if isinstance(value, Tensor) else value
            for key, value in model.state_dict(keep_vars=True).items()
            if not isinstance(value, DeferredTensor)
        }
        model.save_pretrained(path, state_dict=state_dict, **options)


def _has_late_buffers(engine: TrainingEngine, state: RankState) -> bool:
    """Tells whether any rank has registered a persistent buffer since the model was built."""
    own = any(is_persistent for _, is_persistent in state.metadata.late_buffers.values())
    return any(gather(engine.world, own))
