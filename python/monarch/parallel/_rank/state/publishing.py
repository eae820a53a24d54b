"""This module publishes a trainer's weights to a `WeightStore`, each shard from its own rank."""

import functools
import itertools
import uuid
from typing import Any

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state import weights, whole_model
from monarch.parallel._rank.state.lora import LoraMerge, plan_merge
from monarch.parallel._rank.state.sharded import RankState
from monarch.rdma import WeightStore

_sequences = itertools.count(1)


def publish(
    engine: TrainingEngine,
    state: RankState,
    store: WeightStore,
    version: int | None,
    merge_lora: bool,
) -> int | None:
    """Returns the new version's number, at least on rank 0. It is collective."""
    keys = engine.partition.keys
    merge = plan_merge(engine.partition.model, [*keys]) if merge_lora else None
    if weights.needs_whole_model(engine, state) or (merge_lora and not merge):
        return _publish_from_rank_0(engine, state, store, version, merge_lora)
    own = weights.state_dict_shard(engine, state)
    renamed = merge.keys if merge else {key: key for key in keys}
    factors = _whole_factors(engine, own, merge) if merge else {}
    shards = {}
    for key, new_key in renamed.items():
        if keys[key] in own.tensors:
            stored_key = f"model.{keys[key]}"
            sharding, shard = state.source_shard(stored_key, state.metadata.tensors[stored_key])
            assert shard is not None
            if pieces := sharding.pieces(engine.rank):
                shard = merge.merged(key, shard, pieces, factors) if merge else shard
                shards[new_key] = shard, tuple(sharding.shape), pieces
            elif 0 in sharding.shape:
                shards[new_key] = shard, tuple(sharding.shape), []
    # Every stage has the modules outside the blocks, and the last one's extra state counts.
    found = gather(engine.world, ((_own_name(), next(_sequences)), own.extra_states))
    extra_states = {renamed[key]: value for _, each in found for key, value in each.items()}
    prefix = merge.prefix if merge else ""
    versions = {
        f"{name}.".removeprefix(prefix).rstrip("."): entry
        for name, entry in (own.metadata or {}).items()
        if f"{name}.".startswith(prefix)
    }
    whole = weights.with_metadata(extra_states, versions) if engine.rank == 0 else {}
    publisher, sequence = found[0][0]
    place = publisher, sequence, engine.rank, engine.world.size()
    return store._publish_shards(whole, shards, place, version).get()


def _whole_factors(
    engine: TrainingEngine, own: weights.StateDictShard, merge: LoraMerge
) -> dict[str, Tensor]:
    """Gives every rank all matrices A and B, which are small."""
    adapters = [adapter for each in merge.adapters.values() for adapter in each]
    wanted = [key for each in adapters for key in (each.key_of_a, each.key_of_b)]
    names = engine.partition.keys
    held = {key: own.tensors[names[key]] for key in wanted if names[key] in own.tensors}
    factors: dict[str, Tensor] = {}
    for of_rank in gather(engine.world, held):
        for key, pieces in of_rank.items():
            if key not in factors:
                factors[key] = torch.empty(pieces.shape, dtype=pieces.dtype, device="cpu")
            pieces.copy_into(factors[key])
    return factors


def _publish_from_rank_0(
    engine: TrainingEngine,
    state: RankState,
    store: WeightStore,
    version: int | None,
    merge_lora: bool,
) -> int | None:
    """Runs the model's own `state_dict`, or PEFT's own merge, on the whole model."""
    whole = whole_model.gather_whole(engine, state, state.gather_metadata(engine.world))
    if whole is None:
        return None
    model: Any = whole.model
    if merge_lora and not hasattr(model, "merge_and_unload"):
        raise UsageError("to merge these adapters, make the model with get_peft_model")
    model = model.merge_and_unload() if merge_lora else model
    return store.publish(model.state_dict(), version=version).get()


@functools.cache
def _own_name() -> str:
    """Is made at its first use, since procs that are forked from one template must differ."""
    return uuid.uuid4().hex
