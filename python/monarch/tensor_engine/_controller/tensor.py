"""`Tensor` is the public class of distributed tensors."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from monarch import _native
from monarch._torch import pytree
from monarch.actor import ProcMesh
from monarch.tensor_engine._arguments import reduce_handle
from monarch.tensor_engine._controller.communication import MeshSlice, reduce_tensor
from monarch.tensor_engine._controller.dispatch import dispatch
from monarch.tensor_engine._controller.fetch import fetch_common_value
from monarch.tensor_engine._controller.mesh import DeviceMesh, Dims
from monarch.tensor_engine._controller.proxy import TensorProxy, set_proxy_class
from monarch.tensor_engine._controller.shape_inference import traits_of
from monarch.tensor_engine._controller.streams import Stream
from monarch.tensor_engine._controller.tasks import last_misuse
from monarch.tensor_engine._errors import callers_line

_DATA: Any = torch.Tensor.data  # the descriptor that `Tensor.data` below overrides
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"
_BITWISE = "and", "or", "xor", "lshift", "rshift"
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


class Tensor(TensorProxy):
    """A distributed tensor stands for one tensor on each proc of a mesh.

    Its shape, dtype and device are those of each proc's own tensor. It has no elements.
    """

    __torch_dispatch__: Any = classmethod(dispatch)

    def __new__(cls, *args: object, **kwargs: object) -> "Tensor":
        raise TypeError("distributed tensors come from torch's functions, under procs.activate()")

    @property
    def dropped(self) -> bool:
        return bool(self._ref.storage.dropped_at or self.mesh._engine.failure)

    def drop(self) -> None:
        """Frees the tensor and all its views now."""
        if self._ref.storage.borrowers or self._ref.storage.read_only:
            raise RuntimeError("this tensor is part of a borrow: drop that instead")
        self._ref.drop(callers_line())

    def reduce(
        self,
        dims: Dims,
        reduction: str = "sum",
        scatter: bool = False,
        mesh: None = None,
        out: "Tensor | None" = None,
    ) -> "Tensor":
        """Combines the tensors of the procs that differ only in `dims`, or with `()`, of all."""
        if mesh is not None:
            raise NotImplementedError("reduce takes no mesh: call to_mesh on its result")
        return reduce_tensor(self, dims, reduction, scatter, out)

    def reduce_(
        self, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: None = None
    ) -> "Tensor":
        """Does `reduce` in place."""
        if scatter:
            raise ValueError("reduce_ cannot scatter, since that changes the shape: use reduce")
        return self.reduce(dims, reduction, scatter, mesh, out=self)

    def to_mesh(self, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None) -> "Tensor":
        """Copies the tensor to each proc of `mesh`, from the proc with the same coordinates."""
        return self.slice_mesh().to_mesh(mesh, stream, _warns=True)

    def slice_mesh(self, **coordinates: int | slice) -> MeshSlice:
        """Picks the procs that `to_mesh` copies from."""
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
        return fetch_common_value("tolist()", torch.Tensor.tolist, (self,), {})

    def numpy(self, *, force: bool = False) -> Any:
        raise TypeError("a distributed tensor has no elements here: fetch it with monarch.inspect")

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Tensor":
        if not self.is_leaf:
            raise RuntimeError("only a leaf of autograd's graph can be copied deeply")
        clone = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        clone.grad = copy.deepcopy(self.grad, memo)
        vars(clone).update(copy.deepcopy(vars(self), memo))
        return clone  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_handle(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        grad = ", requires_grad=True" if self.requires_grad else ""
        return f"monarch.Tensor({self._ref.layout}, mesh={self.mesh.extent}{grad})"


def _reporting_misuse(operator: Callable[[Tensor, Any], Any]) -> Callable[[Tensor, Any], Any]:
    """Torch's binary operators turn a `TypeError` into `NotImplemented`. This raises ours again."""

    def apply(self: Tensor, other: Any) -> Any:
        last_misuse.error = None
        result = operator(self, other)
        if result is NotImplemented and last_misuse.error:
            raise last_misuse.error
        return result

    return apply


def _wrap_binary_operators() -> None:
    names = [f"__{form}{name}__" for name in _ARITHMETIC + _BITWISE for form in ("", "r", "i")]
    names += [f"__{name}__" for name in _COMPARISONS]
    for name in names:
        if hasattr(Tensor, name):
            setattr(Tensor, name, _reporting_misuse(getattr(Tensor, name)))


def _native_traits(op: Any) -> tuple[bool, bool]:
    traits = traits_of(op)
    return traits.takes_immediates, traits.sees_storage


_wrap_binary_operators()
set_proxy_class(Tensor)
_native.set_up_tensors(Tensor, _native_traits)


def _map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function once to each tensor or slice, so that a tied weight is reduced once."""
    results: dict[int, Any] = {}

    def apply(leaf: Any) -> Any:
        if id(leaf) not in results:
            results[id(leaf)] = function(leaf)
        return results[id(leaf)]

    return pytree.tree_map_only((Tensor, MeshSlice), apply, value)


def reduce(
    tensors: Any, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: None = None
) -> Any:
    """Applies `Tensor.reduce` to each tensor of a nested structure."""
    return _map_tensors(lambda tensor: tensor.reduce(dims, reduction, scatter, mesh), tensors)


def reduce_(
    tensors: Any, dims: Dims, reduction: str = "sum", scatter: bool = False, mesh: None = None
) -> Any:
    """Applies `Tensor.reduce_` to each tensor of a nested structure."""
    return _map_tensors(lambda tensor: tensor.reduce_(dims, reduction, scatter, mesh), tensors)


def to_mesh(tensors: Any, mesh: DeviceMesh | ProcMesh, stream: Stream | None = None) -> Any:
    """Applies `to_mesh` to each tensor, or result of `slice_mesh`, of a nested structure."""
    return _map_tensors(lambda tensor: tensor.to_mesh(mesh, stream), tensors)


def slice_mesh(tensors: Any, **coordinates: int | slice) -> Any:
    """Applies `Tensor.slice_mesh` to each tensor of a nested structure."""
    return _map_tensors(lambda tensor: tensor.slice_mesh(**coordinates), tensors)
