"""These tasks run the collectives behind `Tensor.reduce` and `Tensor.to_mesh`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from monarch._torch.c10d import AllgatherOptions, all_gather_flat, reduce_scatter_flat
from monarch.tensor_engine._layout import StridedLayout
from monarch.tensor_engine._worker.worker import TaskContext, TaskResult, unconditional

#: These are the reductions that users can name, apart from "stack".
REDUCE_OPS = {
    "sum": ReduceOp.SUM,
    "avg": ReduceOp.AVG,
    "product": ReduceOp.PRODUCT,
    "min": ReduceOp.MIN,
    "max": ReduceOp.MAX,
    "band": ReduceOp.BAND,
    "bor": ReduceOp.BOR,
    "bxor": ReduceOp.BXOR,
}


@unconditional
def reduce(
    context: TaskContext,
    mesh_id: int,
    dims: tuple[str, ...],
    reduction: str,
    scatter: bool,
    input_layout: StridedLayout,
    result_layout: StridedLayout,
) -> TaskResult:
    if not context.is_member:
        return None
    with _group_of(context, context.worker.peers(mesh_id, dims)) as group:
        tensor = _input(context, input_layout)
        result = _empty(context, result_layout)
        buffers = _as_real(result), _as_real(tensor)
        if reduction == "stack" and scatter:
            work = group.alltoall_base(*buffers, [], [], _options(dist.AllToAllOptions))
        elif reduction == "stack":
            work = all_gather_flat(group, *buffers, _options(AllgatherOptions))
        elif scatter:
            options = _options(dist.ReduceScatterOptions, reduction)
            work = reduce_scatter_flat(group, *buffers, options)
        else:
            result.copy_(tensor)
            work = group.allreduce([_as_real(result)], _options(dist.AllreduceOptions, reduction))
        work.wait()
    return [result]


@unconditional
def reduce_in_place(
    context: TaskContext, mesh_id: int, dims: tuple[str, ...], reduction: str, layout: StridedLayout
) -> None:
    if not context.is_member:
        return
    with _group_of(context, context.worker.peers(mesh_id, dims)) as group:
        tensor = _input(context, layout)
        group.allreduce([_as_real(tensor)], _options(dist.AllreduceOptions, reduction)).wait()
    if context.fault is None and tensor is not context.inputs[0]:
        context.inputs[0].copy_(tensor)


@unconditional
def transfer(
    context: TaskContext, source_id: int, target_id: int, layout: StridedLayout, is_backward: bool
) -> TaskResult:
    """Each source broadcasts to its targets. In a backward pass, it gets their gradients' sum."""
    rank = context.worker.rank
    result = None
    for root, targets in context.worker.routes(source_id, target_id):
        members = root, *(target for target in targets if target != root)
        if len(members) == 1:
            result = _input(context, layout).clone()
            continue
        sends = rank in targets if is_backward else rank == root
        receives = rank == root if is_backward else rank in targets
        with _group_of(context, members) as group:
            buffer = _input(context, layout) if sends else _empty(context, layout)
            if sends and (receives or is_backward):
                buffer = buffer.clone()
            if is_backward:
                if not sends:
                    buffer.zero_()
                group.reduce([_as_real(buffer)], _options(dist.ReduceOptions, "sum")).wait()
            else:
                group.broadcast([_as_real(buffer)], _options(dist.BroadcastOptions)).wait()
        if receives:
            result = buffer
    if not context.is_member:
        return None
    if result is None:  # in a backward pass, on a proc that `slice_mesh` left out
        result = _empty(context, layout).zero_()
    return [result]


def _input(context: TaskContext, layout: StridedLayout) -> torch.Tensor:
    """Returns this proc's contribution, as a contiguous tensor.

    After a fault it is zeros: the others still wait for this proc, and nobody can fetch the result.
    """
    if context.fault is None:
        tensor: torch.Tensor = context.inputs[0]
        return tensor.resolve_conj().resolve_neg().contiguous()
    device = context.worker.own_device(layout.device)
    return torch.zeros(layout.shape, dtype=layout.dtype, device=device)


def _empty(context: TaskContext, layout: StridedLayout) -> torch.Tensor:
    return layout.empty(context.worker.own_device(layout.device))


@contextlib.contextmanager
def _group_of(context: TaskContext, members: tuple[int, ...]) -> Iterator[Any]:
    """Aborts the group if the block raises, as for lack of memory, so that no other rank waits."""
    group = context.worker.group(members)
    try:
        yield group
    except BaseException:
        group.abort()
        raise


def _options(options_class: Any, reduction: str = "") -> Any:
    options = options_class()
    options.asyncOp = False
    if reduction:
        options.reduceOp = REDUCE_OPS[reduction]
    return options


def _as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
