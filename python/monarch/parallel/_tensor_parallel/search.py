"""Chooses the weights that tensor parallelism splits, and rehearses until every split pays."""

import contextlib
import dataclasses
import fnmatch
import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from monarch.parallel._analysis.trace import Trace, Tracer, Where
from monarch.parallel._batch.batch import Batch
from monarch.parallel._deferred_init.replay import RecordedStorage
from monarch.parallel._model.blocks import Place, places_of
from monarch.parallel._model.busy_timer import Stopwatch
from monarch.parallel._tensor_parallel.apply import for_recomputation, with_splits
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor, part_of

aten = torch.ops.aten

# A thin matrix, such as LoRA's, would cost a collective and save next to nothing.
_THIN_SIDE_MAX, _THIN_RATIO_MIN = 128, 16
# What one matrix may hold: one thing; the query, key and value; a gate and its input.
_NEXT_REPEATS = {1: 3, 3: 2}


@dataclass
class Role:
    """A column's product is split over its results. A row's is over its terms, and is summed."""

    axis: int
    is_column: bool
    #: Whether a rehearsal has seen its result leave the block, as it then will with any team.
    leaves: bool = False


def find_roles(
    model: nn.Module,
    trace: Trace,
    names: Mapping[RecordedStorage, str],
    splittable: Collection[str],
) -> dict[str, Role]:
    """From Hugging Face's table where it speaks, and otherwise from the data flow: a product is a
    row if its input comes from columns."""
    table = _published(model)
    roles: dict[str, Role] = {}
    weights = {cell: name for cell, name in names.items() if name in splittable}
    from_columns: set[RecordedStorage] = set()
    block = -1
    for operation in trace.forward():
        if operation.place.block != block or not operation.place.is_inside:
            block, from_columns = operation.place.block, set()
        packet, inputs = operation.function.overloadpacket, operation.inputs
        made = {view.cell for view in (*operation.outputs.values(), *operation.changes)}
        if packet is aten._to_copy and inputs[0].cell in weights:
            weights |= dict.fromkeys(made, weights[inputs[0].cell])
        elif packet is aten.embedding and inputs[0].cell in weights:
            if not _is_thin(inputs[0].shape):
                roles.setdefault(weights[inputs[0].cell], Role(0, False))
        elif packet in (aten.mm, aten.addmm) and inputs[-1].cell in weights:
            name, operand = weights[inputs[-1].cell], inputs[-1]
            if operand.is_whole() and not _is_thin(operand.shape):
                styles = (style for key, style in table.items() if fnmatch.fnmatch(name, key))
                is_column = next(styles, inputs[-2].cell not in from_columns)
                results_axis = int(operand.strides[1] == 1)
                roles[name] = Role(results_axis if is_column else 1 - results_axis, is_column)
                from_columns |= made if is_column else set()
        elif any(view.cell in from_columns for view in operation.reads):
            from_columns |= made
    return roles


def _is_thin(shape: tuple[int, ...]) -> bool:
    return min(shape) < _THIN_SIDE_MAX and max(shape) >= _THIN_RATIO_MIN * min(shape)


def _published(model: nn.Module) -> dict[str, bool]:
    """Patterns for the names of weights, and whether those are columns."""
    table = {}
    for module in model.modules():
        plan = getattr(vars(module).get("config"), "base_model_tp_plan", None) or {}
        for key, style in plan.items():
            if "colwise" in style or "rowwise" in style:
                table[f"*{key}.weight"] = table[f"*{key}.base_layer.weight"] = "colwise" in style
    return table


class _Rehearsal(TPGroup):
    """Sends nothing. It notes what would be sent, and which splits had to be undone."""

    def __init__(self, size: int, tracer: Tracer) -> None:
        super().__init__(None, 0, size, Stopwatch(tracer.device))
        self._recorder, self._had_autograd = tracer.recorder, False
        self.collectives: list[tuple[Where, float]] = []
        self._open: set[str] = set()  # columns whose results no row has taken yet
        #: Columns whose results were gathered within the block, and at its end; gathered weights.
        self.undone: set[str] = set()
        self.leaving: set[str] = set()
        self.gathered: set[str] = set()

    def note(self, event: str, subject: Any) -> None:
        if event == "column" and subject:
            self._open.add(subject.name)
        elif event == "row" and subject:
            self._open.clear()
        elif event in ("gather", "use"):
            # Inside an autograd.Function, a stand-in would lose the gradient without a word.
            is_hidden = not torch.is_grad_enabled() and any(s.requires_grad for s in subject)
            for split in subject if event == "gather" or is_hidden else ():
                if split.shard_spec:
                    self.gathered.add(split.shard_spec.name)
                else:
                    (self.leaving if is_hidden else self.undone).update(self._open)

    def leave(self, result: Any) -> Any:
        result = super().leave(result)
        self._open.clear()
        return result

    def _leaving(self, value: Any) -> Any:
        self.leaving |= self._open if isinstance(value, TPTensor) else set()
        return super()._leaving(value)

    def _all_reduce(self, tensor: Tensor) -> None:
        self.collectives.append((self._recorder.place(), 2 * tensor.nbytes * (1 - 1 / self.size)))

    def _all_gather(self, parts: Tensor, own: Tensor) -> None:
        self.collectives.append((self._recorder.place(), own.nbytes * (self.size - 1)))
        parts.view(self.size, -1).copy_(own)


@dataclass
class Rehearsed:
    shard_specs: dict[str, ShardSpec]
    trace: Trace
    parts: dict[str, Tensor]
    collectives: list[tuple[Where, float]]


def rehearse(tracer: Tracer, batch: Batch, roles: Mapping[str, Role], size: int) -> Rehearsed:
    """A column whose result something needs whole is tried as several matrices in one. Failing
    that it gathers its result, which is always right."""
    parameters = dict(tracer.model.named_parameters())

    def fits(shard_spec: ShardSpec) -> bool:
        return parameters[shard_spec.name].shape[shard_spec.axis] % (shard_spec.repeats * size) == 0

    chosen = {name: ShardSpec(name, role.axis, gathers=role.leaves) for name, role in roles.items()}
    chosen = {name: shard_spec for name, shard_spec in chosen.items() if fits(shard_spec)}
    while True:
        shard_specs = dict(chosen)
        for name, shard_spec in chosen.items():
            bias = name.removesuffix("weight") + "bias"
            shape = (parameters[name].shape[shard_spec.axis],)
            if roles[name].is_column and bias in parameters and parameters[bias].shape == shape:
                shard_specs[bias] = dataclasses.replace(shard_spec, axis=0)
        tp_group = _Rehearsal(size, tracer)
        rehearsed = _run(tracer, batch, shard_specs, tp_group)
        revised = {name: each for name, each in chosen.items() if name not in tp_group.gathered}
        for name in (tp_group.undone | tp_group.leaving) & revised.keys():
            again, roles[name].leaves = revised[name], name not in tp_group.undone
            while name in tp_group.undone and again.repeats in _NEXT_REPEATS:
                again = dataclasses.replace(again, repeats=_NEXT_REPEATS[again.repeats])
                if fits(again):
                    break
            else:
                again = dataclasses.replace(again, repeats=1, gathers=True)
            revised[name] = again
        if revised == chosen:
            return rehearsed
        chosen = revised


def _run(
    tracer: Tracer, batch: Batch, shard_specs: dict[str, ShardSpec], tp_group: _Rehearsal
) -> Rehearsed:
    model, parts = tracer.model, {}
    makers: dict[Place, Any] = {}
    places = places_of(model, "_parameters")

    def make(part: Tensor, shard_spec: ShardSpec, _: Tensor) -> Tensor:
        return TPTensor.around(part, tp_group, shard_spec.axis, shard_spec.repeats, shard_spec)

    with tracer.recorder:
        for name, shard_spec in shard_specs.items():
            whole = model.get_parameter(name)
            part = part_of(whole.detach(), tp_group, shard_spec.axis, shard_spec.repeats)
            parts[name] = part.clone(memory_format=torch.contiguous_format)
            parts[name].requires_grad_(whole.requires_grad)
            makers |= dict.fromkeys(places[name], functools.partial(make, parts[name], shard_spec))
    with contextlib.ExitStack() as stack:
        for block in map(model.get_submodule, tracer.blocks):
            forward = with_splits(block, block.forward, makers, tp_group)
            for module, own in ({block: forward} | for_recomputation(block, makers)).items():
                stack.enter_context(mock.patch.object(module, "forward", own))
        return Rehearsed(shard_specs, tracer.run(batch), parts, tp_group.collectives)
