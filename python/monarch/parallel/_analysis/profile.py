"""This module turns a trace into each block's work and memory, for the planner."""

import collections
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from monarch._torch.operators import EMBEDDING_BAGS, GROUPED_MM, TO_COPY, schema_of
from monarch.parallel._activation_checkpoint import is_costly
from monarch.parallel._analysis.cut_points import CutPoints
from monarch.parallel._analysis.timing import OpTimer
from monarch.parallel._analysis.trace import Trace
from monarch.parallel._deferred_init.replay import Operation, RecordedStorage, View, map_arguments
from monarch.parallel._model.blocks import OpLocation
from monarch.parallel._tensor_parallel.dry_run import Collective

aten = torch.ops.aten

LOOKUPS = {aten.embedding, *EMBEDDING_BAGS}
#: These read only a few elements of their first input.
_READ_SPARSELY = {*LOOKUPS, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward}
_PASS_GRADIENTS_ON = {aten.add, TO_COPY, aten.clone}
#: On a GPU, attention needs so many times as long for a FLOP as a matrix product does.
_ATTENTION_SLOWDOWN = 2


@dataclass
class Pass:
    """This is the work of one block's forward or backward pass."""

    operations: float = 0
    flops: float = 0
    bytes: float = 0
    weight_bytes: float = 0
    collectives: float = 0
    sent_bytes: float = 0
    context_collectives: float = 0
    context_bytes: float = 0


@dataclass
class BlockCost:
    """This is one block's work and memory for one row, as in the planner's `BlockProfile`."""

    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)
    kept_bytes: float = 0
    recomputable_bytes: float = 0
    scratch_bytes: float = 0
    arriving_bytes: float = 0
    returning_bytes: float = 0
    cast_bytes: float = 0
    selective: Pass = field(default_factory=Pass)
    selective_bytes: float = 0


def profile(
    trace: Trace,
    rows: int,
    cut_points: CutPoints,
    weights: Collection[RecordedStorage],
    gradients: Mapping[RecordedStorage, bool],
    collectives: list[Collective],
    timer: OpTimer | None,
    is_for_gpus: bool,
) -> list[BlockCost]:
    """Returns the cost of each block.

    `gradients` says of each weight's gradient whether it is a table's, which a real run keeps
    sparse.
    """
    costs = [BlockCost() for _ in trace.calls]
    fixed = _fixed_storages(trace, weights, gradients)

    def passes_at(location: OpLocation, is_cheap: bool) -> list[Pass]:
        cost = costs[location.block]
        if location.is_backward:
            return [cost.backward]
        return [cost.forward, cost.selective] if is_cheap and location.is_inside else [cost.forward]

    for operation in trace.operations:
        outputs = [*operation.outputs.values()]
        flops = weight_bytes = row_bytes = 0.0
        if (outputs or operation.changes) and not any(gradients.get(v.storage) for v in outputs):
            flops = _flops(operation)
            if is_for_gpus and "attention" in operation.function.overloadpacket.__name__:
                flops *= _ATTENTION_SLOWDOWN
            views = (*operation.inputs, *outputs)
            if timer and not all(view.storage in fixed for view in views):
                flops = timer.flops(operation, flops) or flops
            reads = operation.reads
            if operation.function.overloadpacket in _READ_SPARSELY:
                reads = reads[1:]
            for view in (*reads, *operation.changes, *outputs):
                if view.storage in fixed:
                    weight_bytes += view.nbytes
                # The outputs of a timed operation count too, since it was timed with a warm cache.
                elif not flops or (timer and view in outputs):
                    row_bytes += view.nbytes
        for own in passes_at(operation.location, not is_costly(operation.function)):
            own.operations += 1
            own.flops += flops / rows
            own.bytes += row_bytes / rows
            own.weight_bytes += weight_bytes
    for location, sent_bytes, is_for_context in collectives:
        for own in passes_at(location, True):
            if is_for_context:
                own.context_collectives += 1
                own.context_bytes += sent_bytes / rows
            else:
                own.collectives += 1
                own.sent_bytes += sent_bytes / rows
    for index, cost in enumerate(costs):
        share = trace.input_shares.get(index, 1) / rows
        cost.arriving_bytes = cut_points.arriving_bytes[index] * share
        cost.returning_bytes = cut_points.returning_bytes[index] * share
    _add_memory(trace, rows, fixed, costs)
    return costs


def _fixed_storages(
    trace: Trace, weights: Collection[RecordedStorage], gradients: Collection[RecordedStorage]
) -> set[RecordedStorage]:
    """Returns those whose size does not depend on the rows: gradients, and what weights give."""
    fixed = {*weights}
    for operation in trace.forward():
        if operation.inputs and all(view.storage in fixed for view in operation.inputs):
            fixed |= {view.storage for view in operation.outputs.values()}
    pending = [*gradients]
    while pending:
        storage = pending.pop()
        fixed.add(storage)
        if storage.writes and storage.writes[0].function.overloadpacket in _PASS_GRADIENTS_ON:
            pending += (
                view.storage for view in storage.writes[0].reads if view.storage not in fixed
            )
    return fixed


def _add_memory(
    trace: Trace, rows: int, fixed: set[RecordedStorage], costs: list[BlockCost]
) -> None:
    results = trace.results | {
        view.storage
        for operation in trace.forward()
        for view in operation.inputs
        if trace.splitter.number_of(view.notes) is not None
    }
    # How each operation, by its number, changes the bytes that are live.
    changes: dict[int, float] = collections.defaultdict(float)
    for operation in trace.operations:
        cost = costs[operation.location.block]
        for storage in (view.storage for view in operation.outputs.values()):
            size = storage.meta.nbytes()
            outlives_forward = not storage.freed_at or storage.freed_at > trace.backward_start
            is_kept = operation.number < trace.backward_start and outlives_forward
            if storage in fixed:
                if is_kept:
                    cost.cast_bytes += size
                continue
            changes[operation.number] += size / rows
            changes[storage.freed_at or -1] -= size / rows
            if is_kept:
                cost.kept_bytes += size / rows
            if is_kept and operation.location.is_inside and storage not in results:
                cost.recomputable_bytes += size / rows
                cost.selective_bytes += size / rows
            if operation.location.is_inside and is_costly(operation.function):
                # Torch refuses to use a result again that has been changed in place.
                cost.selective_bytes -= math.inf if len(storage.writes) > 1 else size / rows
    kept_so_far = [0.0]
    for cost in costs:
        cost.selective_bytes = max(cost.selective_bytes, 0)
        kept_so_far.append(kept_so_far[-1] + cost.kept_bytes)
    live = 0.0
    for operation in trace.operations:
        live += changes[operation.number]
        cost = costs[operation.location.block]
        cost.scratch_bytes = max(
            cost.scratch_bytes, live - kept_so_far[operation.location.block + 1]
        )


def _flops(operation: Operation) -> float:
    packet = operation.function.overloadpacket
    name = packet.__name__
    if "attention" in name and len(operation.inputs) > 2:
        is_backward = "backward" in name
        first = 1 if is_backward else 0  # a backward pass takes the gradient before them
        query, key = (view.shape for view in operation.inputs[first : first + 2])
        is_causal = any(each is True for each in operation.arguments[0][-2:])
        work = 4 * torch.Size(query).numel() * key[-2]
        return work * (2.5 if is_backward else 1) * (0.6 if is_causal else 1)
    if packet is GROUPED_MM:
        one, other = (view.shape for view in operation.inputs[:2])
        return 2 * one[-2] * one[-1] * other[-1] * (one[0] if len(one) == len(other) == 3 else 1)
    if packet not in flop_registry or not operation.outputs:
        return 0

    def meta(view: View) -> torch.Tensor:
        return torch.empty(view.shape, dtype=view.dtype, device="meta")

    args, kwargs = map_arguments(View, meta, operation.arguments)
    made = operation.outputs
    count = len(schema_of(operation.function).returns)
    results: Any = [meta(made[index]) if index in made else None for index in range(count)]
    return float(
        flop_registry[packet](*args, **kwargs, out_val=results if count > 1 else results[0])
    )
