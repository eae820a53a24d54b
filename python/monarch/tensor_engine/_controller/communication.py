"""This module issues collectives and transfers between meshes, and gives them gradients."""

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from monarch.actor import ProcMesh
from monarch.tensor_engine._controller.constants import copy_to_procs
from monarch.tensor_engine._controller.mesh import DeviceMesh, Dims
from monarch.tensor_engine._controller.placement import placement_of
from monarch.tensor_engine._controller.proxy import TensorProxy
from monarch.tensor_engine._controller.streams import Stream, alias_on_stream
from monarch.tensor_engine._controller.tasks import issue_for_tensor, issue_task
from monarch.tensor_engine._worker import communication as on_worker
from monarch.tensor_engine._worker.worker import make_task

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.tensor import Tensor

_REDUCTIONS = *on_worker.REDUCE_OPS, "stack"
_BITWISE = "band", "bor", "bxor"
# The gradients of these depend on every proc's value, so they gather all, and reduce locally.
_LOCAL_REDUCTIONS: dict[str, Any] = {"product": torch.prod, "min": torch.amin, "max": torch.amax}


def reduce_tensor(
    tensor: "Tensor", dims: Dims, reduction: str, scatter: bool, out: "Tensor | None"
) -> "Tensor":
    """Implements `Tensor.reduce`."""
    operands = [("the tensor", tensor, False)]
    if out is not None:
        operands.append(("out", out, True))
    mesh, stream = placement_of("reduce", operands)
    names = mesh._checked_dims(dims) or mesh.names
    size = mesh.size(names)
    _check_reduction(tensor, names, size, reduction, scatter)
    if out is not None:
        wanted = _shape_after(tuple(tensor.shape), size, reduction, scatter)
        if tuple(out.shape) != wanted:
            raise ValueError(f"out has the shape {tuple(out.shape)}, but the result has {wanted}")
    needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
    gathers = reduction in _LOCAL_REDUCTIONS and names and (needs_gradient or tensor.is_complex())
    if out is tensor and not (needs_gradient or scatter or gathers):
        task = make_task(on_worker.reduce_in_place, mesh._id, names, reduction, tensor._ref.layout)
        issue_task(task, mesh, stream, [("", tensor, True)])
        torch.autograd.graph.increment_version(tensor)
        return tensor
    result: Any = tensor
    if gathers:
        for name in names:
            result = _Reduce.apply(result, (name,), "stack", scatter)  # type: ignore[no-untyped-call]
        result = _LOCAL_REDUCTIONS[reduction](result.reshape(size, *result.shape[len(names) :]), 0)
    else:
        result = _Reduce.apply(tensor, names, reduction, scatter)  # type: ignore[no-untyped-call]
    return result if out is None else out.copy_(result)  # type: ignore[return-value]


def _check_reduction(
    tensor: TensorProxy, dims: tuple[str, ...], size: int, reduction: str, scatter: bool
) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"the reduction {reduction!r} is not one of {_REDUCTIONS}")
    if (scatter or reduction == "stack") and len(dims) != 1:
        raise ValueError(f"stack and scatter take one dimension, not {dims}")
    if scatter and tensor.shape[:1] != (size,):
        raise TypeError(
            f"to scatter over {size} procs, the first size must be {size}, "
            f"not {tuple(tensor.shape)}"
        )
    if tensor.is_complex():
        applies = reduction not in (*_BITWISE, "min", "max")
    elif tensor.is_floating_point():
        applies = reduction not in _BITWISE
    else:
        applies = reduction != "avg"
    if not applies:
        raise TypeError(f"the reduction {reduction!r} does not apply to {tensor.dtype}")


def _shape_after(
    shape: tuple[int, ...], size: int, reduction: str, scatter: bool
) -> tuple[int, ...]:
    if reduction == "stack":
        return shape if scatter else (size, *shape)
    return shape[1:] if scatter else shape


class _Reduce(torch.autograd.Function):
    """This is a collective with a gradient.

    As in `torch.distributed.nn`, the loss is taken to be the sum of all procs' losses.
    """

    @staticmethod
    def forward(
        ctx: Any, tensor: TensorProxy, dims: tuple[str, ...], reduction: str, scatter: bool
    ) -> "Tensor":
        ctx.set_materialize_grads(False)
        mesh, stream = tensor.mesh, tensor.stream
        ctx.call = mesh, stream, dims, reduction, scatter
        layout = tensor._ref.layout
        result = layout.contiguous(_shape_after(layout.shape, mesh.size(dims), reduction, scatter))
        task = make_task(on_worker.reduce, mesh._id, dims, reduction, scatter, layout, result)
        return issue_for_tensor(task, mesh, stream, result, [("", tensor, False)])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if gradients[0] is None:
            return None, None, None, None
        mesh, stream, dims, reduction, scatter = ctx.call
        gradient = _distributed(gradients[0], mesh, stream)
        if reduction == "stack":
            result = gradient.reduce(dims, "stack" if scatter else "sum", scatter=True)
        elif scatter:
            result = gradient.reduce(dims, "stack")
            if reduction == "avg":
                result = result / mesh.size(dims)
        else:
            result = gradient.reduce(dims, reduction)
        return result, None, None, None


def _distributed(gradient: torch.Tensor, mesh: DeviceMesh, stream: Stream) -> Any:
    """A gradient that torch has made by itself, as one of zeros, is a local tensor."""
    return gradient if isinstance(gradient, TensorProxy) else copy_to_procs(gradient, mesh, stream)


class MeshSlice:
    """A mesh slice is the part of a distributed tensor that some procs of its mesh hold."""

    def __init__(self, tensor: TensorProxy, procs: DeviceMesh) -> None:
        self._tensor = tensor
        self._procs = procs

    def to_mesh(
        self, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None, *, _warns: bool = False
    ) -> "Tensor":
        """Copies it to each proc of `mesh`, from the proc with the same coordinates."""
        placement_of("to_mesh", [("the tensor", self._tensor, False)])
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
        route = _MeshRoute(source, target, False, target, stream or self._tensor.stream)
        return _ToMesh.apply(self._tensor, route)  # type: ignore[no-any-return, no-untyped-call]


class _MeshRoute(NamedTuple):
    """A route says between which meshes a tensor moves, and where the result is."""

    source: DeviceMesh
    target: DeviceMesh
    is_backward: bool  # gradients go from the target to the source
    result_mesh: DeviceMesh
    result_stream: Stream


class _ToMesh(torch.autograd.Function):
    """This is a transfer between meshes. Its gradient is the same transfer, reversed."""

    @staticmethod
    def forward(ctx: Any, tensor: TensorProxy, route: _MeshRoute) -> "Tensor":
        source, target, is_backward, mesh, stream = route
        ctx.set_materialize_grads(False)
        ctx.route = route
        ctx.reverse = _MeshRoute(source, target, not is_backward, tensor.mesh, tensor.stream)
        layout = tensor._ref.layout.contiguous()
        task = make_task(on_worker.transfer, source._id, target._id, layout, is_backward)
        operands = [("", tensor, False)]
        moved = issue_for_tensor(task, mesh, tensor.stream, layout, operands, (source, target))
        return moved if stream is tensor.stream else alias_on_stream(moved, stream)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if gradients[0] is None:
            return None, None
        gradient = _distributed(gradients[0], ctx.route.result_mesh, ctx.route.result_stream)
        return _ToMesh.apply(gradient, ctx.reverse), None  # type: ignore[no-untyped-call]
