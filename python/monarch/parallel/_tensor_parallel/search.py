"""This module chooses the weights that tensor parallelism splits, and how.

A trace shows which products should be column-parallel and which row-parallel. Dry runs on the meta
device then show which of those splits would need a gather, and the choice is revised until it is
stable.
"""

import contextlib
import dataclasses
import fnmatch
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn

from monarch._torch.modules import PARAMETERS
from monarch._torch.operators import TO_COPY
from monarch.parallel._deferred_init.recorder import OpRecorder
from monarch.parallel._deferred_init.replay import Operation, RecordedStorage
from monarch.parallel._model.blocks import OpLocation, Registration, registrations_of
from monarch.parallel._model.busy_timer import BusyTimer
from monarch.parallel._tensor_parallel.apply import tensor_parallel_forwards
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor, shard_of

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
            if not _is_thin(inputs[0].shape):
                roles.setdefault(weights[inputs[0].storage], Role(0, False))
        elif packet in (aten.mm, aten.addmm) and inputs[-1].storage in weights:
            name, operand = weights[inputs[-1].storage], inputs[-1]
            if operand.covers_storage() and not _is_thin(operand.shape):
                styles = (style for key, style in declared.items() if fnmatch.fnmatch(name, key))
                is_column = next(styles, inputs[-2].storage not in from_columns)
                results_axis = int(operand.strides[1] == 1)
                roles[name] = Role(results_axis if is_column else 1 - results_axis, is_column)
                if is_column:
                    from_columns |= written
        elif any(view.storage in from_columns for view in operation.reads):
            from_columns |= written
    return roles


def _is_thin(shape: tuple[int, ...]) -> bool:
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


class _DryRunGroup(TPGroup):
    """This group sends nothing. It records what would be sent, and which splits need a gather."""

    def __init__(self, size: int, recorder: OpRecorder) -> None:
        super().__init__(None, 0, size, BusyTimer(torch.device("cpu")))
        self._recorder = recorder
        #: Where each collective is, and how many bytes each rank would send in it.
        self.collectives: list[tuple[OpLocation, float]] = []
        #: The column-parallel weights whose results no row-parallel product has taken yet.
        self._pending: set[str] = set()
        #: Those whose results were gathered within the block, and those gathered at its end.
        self.gathered_inside: set[str] = set()
        self.gathered_at_end: set[str] = set()
        #: Those that were pending in threes, as a query, key and value are that are not fused.
        self.separate: set[str] = set()
        #: The weights that were gathered themselves.
        self.gathered_weights: set[str] = set()

    def on_column_product(self, shard_spec: ShardSpec | None) -> None:
        if shard_spec:
            self._pending.add(shard_spec.name)
            if len(self._pending) == 3:
                self.separate |= self._pending

    def on_row_product(self, shard_spec: ShardSpec | None) -> None:
        if shard_spec:
            self._pending.clear()

    def on_use(self, tensors: list[TPTensor]) -> None:
        # There a `TPTensor` would silently lose its gradient, so it has to be gathered before.
        if _is_in_autograd_function(tensors):
            self.on_gather(tensors)

    def on_gather(self, tensors: list[TPTensor]) -> None:
        results = (
            self.gathered_at_end if _is_in_autograd_function(tensors) else self.gathered_inside
        )
        for tensor in tensors:
            if tensor.shard_spec:
                self.gathered_weights.add(tensor.shard_spec.name)
            else:
                results.update(self._pending)

    def gather_outputs(self, result: Any) -> Any:
        result = super().gather_outputs(result)
        self._pending.clear()
        return result

    def _gather_output(self, value: Any) -> Any:
        if isinstance(value, TPTensor):
            self.gathered_at_end |= self._pending
        return super()._gather_output(value)

    def _all_reduce(self, tensor: Tensor) -> None:
        self.collectives.append((self._recorder.locate(), 2 * tensor.nbytes * (1 - 1 / self.size)))

    def _all_gather(self, gathered: Tensor, own: Tensor) -> None:
        self.collectives.append((self._recorder.locate(), own.nbytes * (self.size - 1)))
        gathered.view(self.size, -1).copy_(own)


def _is_in_autograd_function(tensors: list[TPTensor]) -> bool:
    return not torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


@dataclass
class DryRun(Generic[_Trace]):
    """This is what one call of the model with split weights has shown, on the meta device."""

    shard_specs: dict[str, ShardSpec]
    trace: _Trace
    #: The first rank's shard of each split weight.
    shards: dict[str, Tensor]
    collectives: list[tuple[OpLocation, float]]


def search_splits(
    model: nn.Module,
    blocks: list[str],
    recorder: OpRecorder,
    trace: Callable[[Callable[[], bool]], _Trace],
    roles: Mapping[str, Role],
    size: int,
) -> DryRun[_Trace]:
    """Finds the splits for a group of `size` ranks, and returns the dry run that has used them.

    `trace` calls the model once, under `recorder`, and asks its argument whether a backward pass is
    worth it. A column-parallel weight whose result had to be gathered is tried as several fused
    matrices. If that fails too, its product gathers the result at once, which is always right.
    """
    parameters = dict(model.named_parameters())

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
        group = _DryRunGroup(size, recorder)
        shard_specs = _with_biases(chosen, roles, parameters)
        dry_run = _dry_run(model, blocks, recorder, lambda: trace(is_stable), shard_specs, group)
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


def _dry_run(
    model: nn.Module,
    blocks: list[str],
    recorder: OpRecorder,
    trace: Callable[[], _Trace],
    shard_specs: dict[str, ShardSpec],
    group: _DryRunGroup,
) -> DryRun[_Trace]:
    shards: dict[str, Tensor] = {}
    replacements: dict[Registration, Callable[[Any], Tensor]] = {}
    registrations = registrations_of(model, PARAMETERS)

    def replace(name: str, full: Tensor) -> Tensor:
        return TPTensor.from_weight(shard_specs[name], group, shards[name])

    with recorder:
        for name, shard_spec in shard_specs.items():
            full = model.get_parameter(name)
            shard = shard_of(full.detach(), group, shard_spec.axis, shard_spec.repeats)
            shards[name] = shard.clone(memory_format=torch.contiguous_format)
            shards[name].requires_grad_(full.requires_grad)
            replacements |= dict.fromkeys(registrations[name], functools.partial(replace, name))
    with contextlib.ExitStack() as stack:
        for block in map(model.get_submodule, blocks):
            for module, forward in tensor_parallel_forwards(block, replacements, group).items():
                stack.enter_context(mock.patch.object(module, "forward", forward))
        return DryRun(shard_specs, trace(), shards, group.collectives)
