"""This module finds blocks that are alike, so that further traces need to run only a few."""

import collections
import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from monarch._torch.modules import forward_hook_dict, forward_pre_hook_dict
from monarch.parallel._analysis.results import ModelAnalysis
from monarch.parallel._analysis.trace import Trace
from monarch.parallel._deferred_init.replay import RecordedStorage
from monarch.parallel._tensor_parallel.search import Role
from monarch.parallel._tensor_parallel.tensor import ShardSpec


def find_like_blocks(
    analysis: ModelAnalysis,
    model: nn.Module,
    trace: Trace,
    names: Mapping[RecordedStorage, str],
    roles: Mapping[str, Role],
    excluded: Collection[int],
) -> dict[int, int]:
    """Returns the blocks that need not run, each with one that stands for it.

    Blocks are alike if they have run the same operations on the same shapes. The first and the last
    of each kind still run, since what comes before and after them differs.
    """
    operations: dict[int, list[Any]] = collections.defaultdict(list)
    for operation in trace.forward():
        index = operation.location.block
        prefix = f"{analysis.blocks[index]}."
        inputs = [
            (view.shape, view.dtype, names.get(view.storage, "").removeprefix(prefix))
            for view in operation.inputs
        ]
        operations[index].append((operation.function, *inputs))
    shared = {block for each in analysis.weights.values() for block in each.blocks[1:]}
    kinds: dict[Any, list[int]] = collections.defaultdict(list)
    for index in sorted(trace.blocks_like_their_input - shared - {*excluded}):
        block = model.get_submodule(analysis.blocks[index])
        modules = [
            (type(each), len(forward_pre_hook_dict(each)), len(forward_hook_dict(each)))
            for each in block.modules()
        ]
        weights = [
            (
                key,
                each.shape,
                each.requires_grad,
                repr(roles.get(f"{analysis.blocks[index]}.{key}")),
            )
            for key, each in block.named_parameters()
        ]
        kinds[(*modules,), (*weights,), (*operations[index],)].append(index)
    return {index: alike[1] for alike in kinds.values() for index in alike[2:-1]}


def with_like_blocks(
    shard_specs: Mapping[str, ShardSpec], blocks: list[str], like: Mapping[int, int]
) -> dict[str, ShardSpec]:
    """Adds the splits of the blocks that have not run."""
    result = dict(shard_specs)
    for source in {*like.values()}:
        prefix = blocks[source]
        own = {name: each for name, each in shard_specs.items() if name.startswith(f"{prefix}.")}
        for block in (blocks[index] for index in like if like[index] == source):
            for name, shard_spec in own.items():
                owner = block + shard_spec.name.removeprefix(prefix)
                result[block + name.removeprefix(prefix)] = dataclasses.replace(
                    shard_spec, name=owner
                )
    return result
