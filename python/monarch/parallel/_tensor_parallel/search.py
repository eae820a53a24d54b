"""This module chooses the weights that tensor parallelism splits, and how.

A trace shows which products should be column-parallel and which row-parallel. Dry runs on the meta
device then show which of those splits would need a gather, and the choice is revised until it is
stable.
"""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from monarch._torch.operators import TO_COPY
from monarch.parallel._deferred_init.replay import Operation, RecordedStorage
from monarch.parallel._tensor_parallel.dry_run import DryRun, DryRunGroup, DryRunner
from monarch.parallel._tensor_parallel.tensor import ShardSpec

_Trace = TypeVar("_Trace")

aten = torch.ops.aten

# A thin matrix, such as LoRA's, would cost a collective and save next to nothing.
_THIN_SIDE_MAX, _THIN_RATIO_MIN = 128, 16
# The order in which a weight is tried as fused matrices: as one, as a query, key and value, and as
# a gate and its input.
_NEXT_REPEATS = {1: 3, 3: 2}


@dataclass
class Role:
    """A role says whether a weight is column-parallel or row-parallel, and along which axis.

    A column-parallel product leaves its result split. A row-parallel one takes a split input, and
    its result is summed.
    """

    axis: int
    is_column: bool
    #: Whether a dry run has seen its result leave the block, as it then will for any group size.
    leaves_block: bool = False


def find_roles(
    model: nn.Module,
    forward_operations: Iterable[Operation],
    names: Mapping[RecordedStorage, str],
    splittable: Collection[str],
) -> dict[str, Role]:
    """Returns the role of each weight that is worth splitting.

    A Hugging Face model's own `base_model_tp_plan` decides for the weights that it names. Any other
    product is row-parallel if its input comes from column-parallel ones.
    """
    declared = _declared_styles(model)
    roles: dict[str, Role] = {}
    weights = {storage: name for storage, name in names.items() if name in splittable}
    from_columns: set[RecordedStorage] = set()
    block = -1
    for operation in forward_operations:
        if operation.location.block != block or not operation.location.is_inside:
            block = operation.location.block
            from_columns = set()
        packet, inputs = operation.function.overloadpacket, operation.inputs
        written = {view.storage for view in (*operation.outputs.values(), *operation.changes)}
        if packet is TO_COPY and inputs[0].storage in weights:
            weights |= dict.fromkeys(written, weights[inputs[0].storage])
        elif packet is aten.embedding and inputs[0].storage in weights:
            if not is_thin(inputs[0].shape):
                roles.setdefault(weights[inputs[0].storage], Role(0, False))
        elif packet in (aten.mm, aten.addmm) and inputs[-1].storage in weights:
            name, operand = weights[inputs[-1].storage], inputs[-1]
            if operand.covers_storage() and not is_thin(operand.shape):
                styles = (style for key, style in declared.items() if fnmatch.fnmatch(name, key))
                is_column = next(styles, inputs[-2].storage not in from_columns)
                results_axis = int(operand.strides[1] == 1)
                roles[name] = Role(results_axis if is_column else 1 - results_axis, is_column)
                if is_column:
                    from_columns |= written
        elif any(view.storage in from_columns for view in operation.reads):
            from_columns |= written
    return roles


def is_thin(shape: tuple[int, ...]) -> bool:
    return min(shape) < _THIN_SIDE_MAX and max(shape) >= _THIN_RATIO_MIN * min(shape)


def _declared_styles(model: nn.Module) -> dict[str, bool]:
    """Returns patterns for the names of weights, each with whether they are column-parallel."""
    declared = {}
    for module in model.modules():
        plan = getattr(vars(module).get("config"), "base_model_tp_plan", None) or {}
        for key, style in plan.items():
            if "colwise" in style or "rowwise" in style:
                declared[f"*{key}.weight"] = declared[f"*{key}.base_layer.weight"] = (
                    "colwise" in style
                )
    return declared


def search_splits(
    runner: DryRunner,
    trace: Callable[[Callable[[], bool]], _Trace],
    roles: Mapping[str, Role],
    settled: Mapping[str, ShardSpec],
    size: int,
) -> DryRun[_Trace]:
    """Finds the splits for a group of `size` ranks, and returns the dry run that has used them.

    `trace` calls the model once, and asks its argument whether a backward pass is worth it. A
    column-parallel weight whose result had to be gathered is tried as several fused matrices. If
    that fails too, or if the model keeps that result, its product gathers it at once, which is
    always right. The splits in `settled` are not revised.
    """
    parameters = dict(runner.model.named_parameters())

    def fits(shard_spec: ShardSpec) -> bool:
        return parameters[shard_spec.name].shape[shard_spec.axis] % (shard_spec.repeats * size) == 0

    def gathering(shard_spec: ShardSpec) -> ShardSpec:
        return dataclasses.replace(shard_spec, repeats=1, gathers=True)

    def next_attempt(shard_spec: ShardSpec) -> ShardSpec:
        while shard_spec.repeats in _NEXT_REPEATS and shard_spec.name not in group.separate:
            shard_spec = dataclasses.replace(shard_spec, repeats=_NEXT_REPEATS[shard_spec.repeats])
            if fits(shard_spec):
                return shard_spec
        return gathering(shard_spec)

    def revised() -> dict[str, ShardSpec]:
        result = {}
        for name, shard_spec in chosen.items():
            if name in group.gathered_weights:
                continue
            if name in group.gathered_inside:
                roles[name].leaves_block = False
                result[name] = next_attempt(shard_spec)
            elif name in group.gathered_at_end:
                roles[name].leaves_block = True
                result[name] = gathering(shard_spec)
            else:
                result[name] = shard_spec
        return result

    def is_stable() -> bool:
        return revised() == chosen

    wanted = (ShardSpec(name, role.axis, gathers=role.leaves_block) for name, role in roles.items())
    chosen = {shard_spec.name: shard_spec for shard_spec in wanted if fits(shard_spec)}
    while True:
        group = DryRunGroup(size, runner.recorder)
        shard_specs = _with_biases(chosen, roles, parameters) | dict(settled)
        dry_run = runner.run(lambda: trace(is_stable), shard_specs, group)
        group.gathered_at_end.update(*dry_run.kept)
        if is_stable():
            return dry_run
        chosen = revised()


def _with_biases(
    shard_specs: dict[str, ShardSpec], roles: Mapping[str, Role], parameters: Mapping[str, Tensor]
) -> dict[str, ShardSpec]:
    """Adds the bias of each column-parallel weight, which is split as the product's result is."""
    result = dict(shard_specs)
    for name, shard_spec in shard_specs.items():
        bias = name.removesuffix("weight") + "bias"
        shape = (parameters[name].shape[shard_spec.axis],)
        if roles[name].is_column and bias in parameters and parameters[bias].shape == shape:
            result[bias] = dataclasses.replace(shard_spec, axis=0)
    return result
