"""Turns a trace into each block's work and memory, for the planner."""

import collections
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import flop_registry

from monarch.parallel._analysis.cut_points import Crossings
from monarch.parallel._analysis.timing import Timer
from monarch.parallel._analysis.trace import Trace, Where
from monarch.parallel._deferred_init.replay import Operation, RecordedStorage, View

aten = torch.ops.aten

LOOKUPS = {aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only}
_READ_SPARSELY = {*LOOKUPS, aten.index, aten.index_select, aten.gather, aten.nll_loss_forward}
_PASS_GRADIENTS_ON = {aten.add, aten._to_copy, aten.clone}


@dataclass
class Pass:
    operations: float = 0
    flops: float = 0
    bytes: float = 0
    weight_bytes: float = 0
    collectives: float = 0
    sent_bytes: float = 0


@dataclass
class BlockCost:
    """As the planner's `Block`, and like it for one row."""

    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)
    kept_bytes: float = 0
    recomputable_bytes: float = 0
    scratch_bytes: float = 0
    arriving_bytes: float = 0
    returning_bytes: float = 0
    cast_bytes: float = 0


def profile(
    trace: Trace,
    rows: int,
    crossings: Crossings,
    weights: Collection[RecordedStorage],
    gradients: Mapping[RecordedStorage, bool],
    collectives: list[tuple[Where, float]],
    timer: Timer | None,
) -> list[BlockCost]:
    """`gradients` says of each whether it is a table's, which is really sparse."""
    costs = [BlockCost() for _ in trace.calls]
    fixed = _fixed_cells(trace, weights, gradients)

    def pass_at(place: Where) -> Pass:
        return costs[place.block].backward if place.is_backward else costs[place.block].forward

    for operation in trace.operations:
        own, outputs = pass_at(operation.place), [*operation.outputs.values()]
        own.operations += 1
        if any(gradients.get(view.cell) for view in outputs):
            continue
        flops = _flops(operation)
        views = (*operation.inputs, *outputs)
        if timer and not all(view.cell in fixed for view in views):
            flops = timer.flops(operation, flops) or flops
        own.flops += flops / rows
        reads = operation.reads[operation.function.overloadpacket in _READ_SPARSELY :]
        for view in (*reads, *operation.changes, *outputs):
            if view.cell in fixed:
                own.weight_bytes += view.nbytes
            elif not flops or (timer and view in outputs):  # which were timed in a warm cache
                own.bytes += view.nbytes / rows
    for place, sent in collectives:
        pass_at(place).collectives += 1
        pass_at(place).sent_bytes += sent / rows
    for cost, arriving, returning in zip(
        costs, crossings.arriving_bytes, crossings.returning_bytes, strict=True
    ):
        cost.arriving_bytes, cost.returning_bytes = arriving / rows, returning / rows
    _add_memory(trace, rows, fixed, costs)
    return costs


def _fixed_cells(
    trace: Trace, weights: Collection[RecordedStorage], gradients: Collection[RecordedStorage]
) -> set[RecordedStorage]:
    """Those whose size does not depend on the rows: gradients, and what weights alone give."""
    fixed = {*weights}
    for operation in trace.forward():
        if operation.inputs and all(view.cell in fixed for view in operation.inputs):
            fixed |= {view.cell for view in operation.outputs.values()}
    pending = [*gradients]
    while pending:
        fixed.add(cell := pending.pop())
        if cell.writes and cell.writes[0].function.overloadpacket in _PASS_GRADIENTS_ON:
            pending += (view.cell for view in cell.writes[0].reads if view.cell not in fixed)
    return fixed


def _add_memory(
    trace: Trace, rows: int, fixed: set[RecordedStorage], costs: list[BlockCost]
) -> None:
    results = {
        view.cell
        for operation in trace.forward()
        for view in operation.inputs
        if trace.splitter.number_of(view.notes) is not None
    }
    changes: dict[int, float] = collections.defaultdict(float)  # of the live bytes, by operation
    for operation in trace.operations:
        cost = costs[operation.place.block]
        for cell in (view.cell for view in operation.outputs.values()):
            size = cell.meta.nbytes()
            is_kept = operation.number < trace.turn <= (cell.freed_at or trace.turn + 1) - 1
            if cell in fixed:
                cost.cast_bytes += size * is_kept
                continue
            changes[operation.number] += size / rows
            changes[cell.freed_at or -1] -= size / rows
            cost.kept_bytes += is_kept * size / rows
            if is_kept and operation.place.is_inside and cell not in results:
                cost.recomputable_bytes += size / rows
    kept_so_far, live = [0.0], 0.0
    for cost in costs:
        kept_so_far.append(kept_so_far[-1] + cost.kept_bytes)
    for operation in trace.operations:
        live += changes[operation.number]
        cost = costs[operation.place.block]
        cost.scratch_bytes = max(cost.scratch_bytes, live - kept_so_far[operation.place.block + 1])


def _flops(operation: Operation) -> float:
    packet = operation.function.overloadpacket
    name = packet.__name__
    if "attention" in name and len(operation.inputs) > 2:
        is_backward = "backward" in name
        query, key = (view.shape for view in operation.inputs[is_backward : is_backward + 2])
        is_causal = any(each is True for each in operation.arguments[0][-2:])
        work = 4 * torch.Size(query).numel() * key[-2]
        return work * (2.5 if is_backward else 1) * (0.6 if is_causal else 1)
    if packet not in flop_registry or not operation.outputs:
        return 0

    def meta(view: View) -> torch.Tensor:
        return torch.empty(view.shape, dtype=view.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(View, meta, operation.arguments)
    made = operation.outputs
    count = len(operation.function._schema.returns)
    results: Any = [meta(made[place]) if place in made else None for place in range(count)]
    return float(
        flop_registry[packet](*args, **kwargs, out_val=results if count > 1 else results[0])
    )
