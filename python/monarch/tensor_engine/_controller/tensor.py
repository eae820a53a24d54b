"""The controller's stand-in for one tensor on each proc of a mesh."""

import functools
from typing import TYPE_CHECKING, Any

import torch

from monarch import _native
from monarch._native import TensorLayout, TensorRef
from monarch.tensor_engine._controller.engine import Holds
from monarch.tensor_engine._errors import refusal, users_line
from monarch.tensor_engine._layout import Layout

if TYPE_CHECKING:
    from monarch.actor import ProcMesh
    from monarch.tensor_engine._controller.communication import MeshSlice
    from monarch.tensor_engine._controller.mesh import DeviceMesh, Dims
    from monarch.tensor_engine._controller.streams import Stream

_DATA: Any = torch._C.TensorBase.__dict__["data"]


class Tensor(torch.Tensor):
    """Its shape, dtype and device are those of each proc's own tensor. It has no elements."""

    __slots__ = ("_ref",)
    _ref: TensorRef
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, *args: object, **kwargs: object) -> "Tensor":
        raise TypeError("distributed tensors come from torch's functions, under procs.activate()")

    @property
    def mesh(self) -> "DeviceMesh":
        return self._ref.mesh  # type: ignore[no-any-return]

    @property
    def stream(self) -> "Stream":
        return self._ref.stream  # type: ignore[no-any-return]

    @property
    def dropped(self) -> bool:
        return bool(self._ref.storage.dropped_at or self.mesh._engine.failure)

    def drop(self) -> None:
        """Frees it and all its views now."""
        if self._ref.storage.borrowers or self._ref.storage.read_only:
            raise RuntimeError("this tensor is part of a borrow: drop that instead")
        self._ref.drop(users_line())

    def reduce(
        self,
        dims: "Dims",
        reduction: str = "sum",
        scatter: bool = False,
        mesh: None = None,
        out: "Tensor | None" = None,
    ) -> "Tensor":
        """Combines the tensors of the procs that differ only in `dims`, or with `()`, of all."""
        from monarch.tensor_engine._controller.communication import reduce_one

        return reduce_one(self, dims, reduction, scatter, mesh, out)

    def reduce_(
        self, dims: "Dims", reduction: str = "sum", scatter: bool = False, mesh: None = None
    ) -> "Tensor":
        if scatter:
            raise ValueError("reduce_ cannot scatter, since that changes the shape: use reduce")
        return self.reduce(dims, reduction, scatter, mesh, out=self)

    def to_mesh(self, mesh: "DeviceMesh | ProcMesh", stream: "Stream | None" = None) -> "Tensor":
        """A copy on each proc of `mesh`, from the proc with the same coordinates."""
        return self.slice_mesh().to_mesh(mesh, stream, _warns=True)

    def slice_mesh(self, **coordinates: int | slice) -> "MeshSlice":
        """Picks the procs that `to_mesh` copies from."""
        from monarch.tensor_engine._controller.communication import MeshSlice

        return MeshSlice(self, self.mesh.slice(**coordinates))

    @property
    def data(self) -> torch.Tensor:
        return _DATA.__get__(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError("LOCAL_TENSOR: the data of a distributed tensor must be distributed")
        alias: Any = other.detach()
        _DATA.__set__(self, alias)
        self._ref = alias._ref

    def tolist(self) -> Any:
        from monarch.tensor_engine._controller.fetch import agreed

        return agreed("tolist()", torch.Tensor.tolist, (self,), {})

    def numpy(self, *, force: bool = False) -> Any:
        raise TypeError("a distributed tensor has no elements here: fetch it with monarch.inspect")

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        import copy

        if not self.is_leaf:
            raise RuntimeError("only a leaf of autograd's graph can be copied deeply")
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        from monarch.tensor_engine._arguments import placeholder

        return placeholder(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        grad = ", requires_grad=True" if self.requires_grad else ""
        return f"monarch.Tensor({self._ref.layout}, mesh={self.mesh.extent}{grad})"


def _with_refusals(operator: Any) -> Any:
    def apply(self: Tensor, other: Any) -> Any:
        refusal.last = None
        if (result := operator(self, other)) is NotImplemented and refusal.last:
            raise refusal.last
        return result

    return apply


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]:
    for _method in f"__{_name}__", f"__r{_name}__", f"__i{_name}__":
        if hasattr(Tensor, _method):
            setattr(Tensor, _method, _with_refusals(getattr(Tensor, _method)))
for _name in ["eq", "ne", "lt", "le", "gt", "ge"]:
    setattr(Tensor, f"__{_name}__", _with_refusals(getattr(Tensor, f"__{_name}__")))


def native_layout(layout: Layout) -> TensorLayout:
    where = layout.shape, layout.strides, layout.offset, None, layout.dtype, torch.strided
    plain = functools.partial(torch.Tensor._make_wrapper_subclass, Tensor, *where, layout.device)
    make = (lambda: layout.with_bits(plain())) if layout.is_conj or layout.is_neg else plain
    return TensorLayout(layout, make, repr(layout[:6]), repr(layout[6:]))


def wrap(ref: TensorRef) -> Tensor:
    with torch.inference_mode(False):  # or it could not have views
        tensor: Tensor = ref.make()
    tensor._ref = ref
    return tensor


def relayout(tensor: Tensor, layout: Layout) -> None:
    """After an operation that changes a shape in place."""
    if Holds.coalescing:
        Holds.undoings.append(functools.partial(_set_layout, tensor, tensor._ref.layout))
    _set_layout(tensor, layout)


def _set_layout(tensor: Tensor, layout: Layout) -> None:
    tensor._ref.set_layout(native_layout(layout))
    storage = tensor._ref.make().untyped_storage()
    meta = torch._C.DispatchKeySet(torch._C.DispatchKey.Meta)
    with torch._C._DisableTorchDispatch():
        torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
            meta, tensor, storage, layout.offset, layout.shape, layout.strides
        )


def _traits(op: Any) -> tuple[bool, bool]:
    from monarch.tensor_engine._controller.shape_inference import traits_of

    return traits_of(op)[:2]


_native.set_up_tensors(Tensor, _traits)
