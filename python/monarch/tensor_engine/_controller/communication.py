"""Collectives and transfers between meshes, with their gradients."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.utils import _pytree as pytree

from monarch.actor import ProcMesh
from monarch.tensor_engine._controller.mesh import DeviceMesh, Dims
from monarch.tensor_engine._controller.streams import Stream, get_active_stream, hand_over
from monarch.tensor_engine._controller.tasks import add_task, lift, place_of
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._layout import Layout
from monarch.tensor_engine._worker.worker import Job, always

_REDUCTIONS = "sum", "avg", "product", "min", "max", "band", "bor", "bxor", "stack"
# Their gradients depend on every proc's value.
_BY_STACKING: dict[str, Any] = {"product": torch.prod, "min": torch.amin, "max": torch.amax}


def reduce_one(
    tensor: Tensor, dims: Dims, reduction: str, scatter: bool, mesh: None, out: Tensor | None
) -> Tensor:
    if mesh is not None:
        raise NotImplementedError("reduce takes no mesh: call to_mesh on its result")
    place_of(
        "reduce", [("the tensor", tensor, False), *([] if out is None else [("out", out, True)])]
    )
    names = tensor.mesh._dims(dims) or tensor.mesh.names
    size, shape = tensor.mesh.size(names), tuple(tensor.shape)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"the reduction {reduction!r} is not one of {_REDUCTIONS}")
    if (scatter or reduction == "stack") and len(names) != 1:
        raise ValueError(f"stack and scatter take one dimension, not {names}")
    if scatter and shape[:1] != (size,):
        raise TypeError(f"to scatter over {size} procs, the first size must be {size}, not {shape}")
    is_whole = not (tensor.is_floating_point() or tensor.is_complex())
    is_unordered = tensor.is_complex() and reduction in ("min", "max")
    if (reduction[0] == "b" and not is_whole) or (reduction == "avg" and is_whole) or is_unordered:
        raise TypeError(f"the reduction {reduction!r} does not apply to {tensor.dtype}")
    if out is not None and tuple(out.shape) != (
        wanted := _shape_after(shape, size, reduction, scatter)
    ):
        raise ValueError(f"out has the shape {tuple(out.shape)}, but the result has {wanted}")
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    stacks = reduction in _BY_STACKING and names and (needs_gradient or tensor.is_complex())
    if out is tensor and not (needs_gradient or scatter or stacks):
        add_task(
            (_reduce_in_place, tensor.mesh._id, names, reduction, tensor._ref.layout),
            tensor.mesh,
            tensor.stream,
            [("", tensor, True)],
        )
        torch.autograd.graph.increment_version(tensor)
        return tensor
    result: Any = tensor
    if stacks:
        for name in names:
            result = _Reduce.apply(result, (name,), "stack", scatter)  # type: ignore[no-untyped-call]
        result = _BY_STACKING[reduction](result.reshape(size, *result.shape[len(names) :]), 0)
    else:
        result = _Reduce.apply(tensor, names, reduction, scatter)  # type: ignore[no-untyped-call]
    return result if out is None else out.copy_(result)  # type: ignore[return-value]


def _shape_after(
    shape: tuple[int, ...], size: int, reduction: str, scatter: bool
) -> tuple[int, ...]:
    if reduction == "stack":
        return shape if scatter else (size, *shape)
    return shape[1:] if scatter else shape


class _Reduce(torch.autograd.Function):
    """As in `torch.distributed.nn`, the loss is the sum of all procs' losses."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, dims: tuple[str, ...], reduction: str, scatter: bool
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        mesh, stream = tensor.mesh, tensor.stream
        ctx.form = mesh, stream, dims, reduction, scatter
        layout = tensor._ref.layout
        result = layout.dense(_shape_after(layout.shape, mesh.size(dims), reduction, scatter))
        task = _reduce, mesh._id, dims, reduction, scatter, layout, result
        return wrap(*add_task(task, mesh, stream, [("", tensor, False)], [(result, -1)]))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        mesh, stream, dims, reduction, scatter = ctx.form
        if (gradient := _on(mesh, stream, gradients[0])) is None:
            return None, None, None, None
        if reduction == "stack":
            back = gradient.reduce(dims, "stack" if scatter else "sum", scatter=True)
        elif scatter:
            back = gradient.reduce(dims, "stack")
            back = back / mesh.size(dims) if reduction == "avg" else back
        else:
            back = gradient.reduce(dims, reduction)
        return back, None, None, None


def _on(mesh: DeviceMesh, stream: Stream, gradient: torch.Tensor | None) -> Any:
    return (
        gradient
        if gradient is None or isinstance(gradient, Tensor)
        else lift(gradient, mesh, stream)
    )


def _own(job: Job, layout: Layout) -> torch.Tensor:
    """After a fault the others still wait for this proc, and nobody can fetch what comes of it."""
    if job.cause is None:
        return job.inputs[0].resolve_conj().resolve_neg().contiguous()  # type: ignore[no-any-return]
    return torch.zeros(layout.shape, dtype=layout.dtype, device=job.worker.use(layout.device))


@contextlib.contextmanager
def _taking_part(job: Job, members: tuple[int, ...]) -> Iterator[Any]:
    """If this proc cannot, as for lack of memory, the others get an error and do not wait."""
    group = job.worker.group(members)
    try:
        yield group
    except BaseException:
        group.abort()
        raise


def _options(kind: Any, reduction: str = "", root: int = 0) -> Any:
    options = kind()
    options.asyncOp = False
    if reduction:
        options.reduceOp = getattr(dist.ReduceOp, reduction.upper())
    if root:
        options.rootRank = root
    return options


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


@always
def _reduce(
    job: Job,
    mesh: int,
    dims: tuple[str, ...],
    reduction: str,
    scatter: bool,
    layout: Layout,
    result: Layout,
) -> list[torch.Tensor] | None:
    if not job.is_own:
        return None
    with _taking_part(job, job.worker.peers(mesh, dims)) as group:
        own, out = _own(job, layout), result.empty(job.worker.use(result.device))
        pair = _real(out), _real(own)
        if reduction == "stack" and scatter:
            work = group.alltoall_base(*pair, [], [], _options(c10d.AllToAllOptions))
        elif reduction == "stack":
            work = group._allgather_base(*pair, _options(c10d.AllgatherOptions))
        elif scatter:
            work = group._reduce_scatter_base(*pair, _options(c10d.ReduceScatterOptions, reduction))
        else:
            work = group.allreduce(
                [_real(out.copy_(own))], _options(c10d.AllreduceOptions, reduction)
            )
        work.wait()
    return [out]


@always
def _reduce_in_place(
    job: Job, mesh: int, dims: tuple[str, ...], reduction: str, layout: Layout
) -> None:
    if job.is_own:
        with _taking_part(job, job.worker.peers(mesh, dims)) as group:
            own = _own(job, layout)
            group.allreduce([_real(own)], _options(c10d.AllreduceOptions, reduction)).wait()
        if job.cause is None and own is not job.inputs[0]:
            job.inputs[0].copy_(own)


class MeshSlice:
    """The tensors of some of a mesh's procs."""

    def __init__(self, tensor: Tensor, procs: DeviceMesh) -> None:
        self._tensor, self._procs = tensor, procs

    def to_mesh(
        self, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None, *, _warns: bool = False
    ) -> Tensor:
        place_of("to_mesh", [("the tensor", self._tensor, False)])
        source, target = self._procs, DeviceMesh.of(mesh)
        if target._engine is not source._engine:
            raise ValueError(
                "tensors move only between slices of one proc mesh, and these were spawned "
                "separately: spawn one, and slice it"
            )
        if not source.sizes.items() <= target.sizes.items():
            raise ValueError(
                f"a tensor cannot move from {source.extent} to {target.extent}: each dimension "
                "must be there too, with the same size. slice_mesh picks fewer procs"
            )
        if _warns and len(target) > len(source):
            warnings.warn(
                f"to_mesh broadcasts from {source.extent} to {target.extent}", stacklevel=3
            )
        route = source, target, target, stream or self._tensor.stream
        return _Move.apply(self._tensor, *route, False)  # type: ignore[no-any-return, no-untyped-call]


class _Move(torch.autograd.Function):
    """Its result is on `home` and `stream`."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *route: Any) -> Tensor:
        source, target, home, stream, backwards = route
        ctx.set_materialize_grads(False)
        ctx.place = home, stream
        ctx.way_back = source, target, tensor.mesh, tensor.stream, not backwards
        layout = tensor._ref.layout.dense()
        task = _move, source._id, target._id, layout, backwards
        uses = [("", tensor, False)]
        moved = wrap(*add_task(task, home, tensor.stream, uses, [(layout, -1)], (source, target)))
        return moved if stream is tensor.stream else hand_over(moved, stream)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        gradient = _on(ctx.place[0], ctx.place[1], gradients[0])
        back = None if gradient is None else _Move.apply(gradient, *ctx.way_back)  # type: ignore[no-untyped-call]
        return back, *[None] * len(ctx.way_back)


@always
def _move(job: Job, source: int, target: int, layout: Layout, backwards: bool) -> Any:
    """Each source broadcasts to its targets, or backwards gets the sum of their gradients."""
    worker, result = job.worker, None
    for root, targets in worker.routes(source, target):
        members = root, *(rank for rank in targets if rank != root)
        gives = worker.rank in targets if backwards else worker.rank == root
        takes = worker.rank == root if backwards else worker.rank in targets
        if len(members) == 1:
            result = _own(job, layout).clone()
            continue
        with _taking_part(job, members) as group:
            own = _own(job, layout) if gives else layout.empty(worker.use(layout.device))
            if gives and (takes or backwards):
                own = own.clone()
            if backwards:
                own = own if gives else own.zero_()
                group.reduce([_real(own)], _options(c10d.ReduceOptions, "sum")).wait()
            else:
                group.broadcast([_real(own)], _options(c10d.BroadcastOptions)).wait()
        result = own if takes else result
    if job.is_own and result is None:  # backwards, on a proc that slice_mesh left out
        result = layout.empty(worker.use(layout.device)).zero_()
    return [result] if job.is_own else None


def rank_tensor(mesh: DeviceMesh, dims: tuple[str, ...]) -> Tensor:
    layout = Layout((), (), torch.int64, torch.device("cpu"), False, False, 0, 1)
    return wrap(
        *add_task((_rank, mesh._id, dims), mesh, get_active_stream(), outputs=[(layout, -1)])
    )


def _rank(job: Job, mesh: int, dims: tuple[str, ...]) -> list[torch.Tensor]:
    point, sizes, index = job.worker.point(mesh), job.worker.shapes[mesh].extent, 0
    for name in dims:
        index = index * sizes[name] + point[name]
    return [torch.tensor(index)]


def _each(value: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    done: dict[int, Any] = {}  # a tied weight is reduced once

    def apply(leaf: Any) -> Any:
        if id(leaf) not in done:
            done[id(leaf)] = getattr(leaf, method)(*args, **kwargs)
        return done[id(leaf)]

    return pytree.tree_map_only((Tensor, MeshSlice), apply, value)


def reduce(
    tensors: Any, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: None = None
) -> Any:
    """These four apply the method of their name to each tensor of a nested structure."""
    return _each(tensors, "reduce", dims, reduction, scatter, mesh)


def reduce_(
    tensors: Any, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: None = None
) -> Any:
    return _each(tensors, "reduce_", dims, reduction, scatter, mesh)


def to_mesh(tensors: Any, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None) -> Any:
    return _each(tensors, "to_mesh", mesh, stream)


def slice_mesh(tensors: Any, **coordinates: int | slice) -> Any:
    return _each(tensors, "slice_mesh", **coordinates)
