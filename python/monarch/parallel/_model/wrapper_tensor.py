"""This module defines tensors that have a shape but no memory, since their values are elsewhere."""

from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from monarch._base.errors import UsageError
from monarch._torch.dispatch import make_wrapper_subclass, no_subclass_torch_function
from monarch._torch.tensors import PARAMETER_FLAG

_T = TypeVar("_T", bound="WrapperTensor")

#: Every wrapper tensor answers these functions by itself, since they need no values.
METADATA = frozenset(
    """__hash__ __len__ _base _version device dim dtype element_size get_device grad_fn
    is_complex is_conj is_contiguous is_cpu is_cuda is_floating_point is_leaf is_meta
    is_mkldnn is_mps is_neg is_nested is_quantized is_sparse is_xpu itemsize layout nbytes
    ndim ndimension nelement numel requires_grad shape size storage_offset stride""".split()  # noqa: SIM905
)


def name_of(function: Any) -> str:
    """Returns the name of a function that `__torch_function__` is given, or of its property."""
    name: str = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", "") if name == "__get__" else name


def tensors_in(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors that torch's functions look at: arguments, and the items of sequences."""
    found = []
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += tensors_in(each, {})
    return found


class WrapperTensor(Tensor):
    """A wrapper tensor has only metadata. It refuses any function that `handle` does not define."""

    #: Whether it handles a function before the other kinds of wrapper among the arguments do.
    goes_first: ClassVar[bool] = False
    #: How error messages refer to it.
    description: str

    @classmethod
    def of(
        cls: type[_T],
        description: str,
        shape: Any,
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool = False,
    ) -> _T:
        made: Any = make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device, requires_grad=requires_grad
        )
        made.description = description
        return made  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(func)) in METADATA:
            with no_subclass_torch_function():
                return func(*args, **kwargs or {})
        if not cls.goes_first and any(getattr(each, "goes_first", False) for each in types):
            return NotImplemented
        return cls.handle(name, func, args, kwargs or {})

    @classmethod
    def handle(cls, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        own = next(each for each in tensors_in(args, kwargs) if isinstance(each, cls))
        raise UsageError(f"{name} cannot use {own.description}")

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return WrapperTensor.handle(str(func), func, args, kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{self.description}>"


def is_placeholder(tensor: Tensor) -> bool:
    return type(tensor) is WrapperTensor


def placeholder(
    name: str, shape: Any, dtype: torch.dtype, device: torch.device, requires_grad: bool = False
) -> Tensor:
    """Makes a tensor that stands for one on another pipeline stage, and raises if it is used."""
    description = (
        f"{name}, which an earlier or later stage has. The sample took another path through the "
        "model: give one that takes this path too, or use pipeline=1"
    )
    return WrapperTensor.of(description, shape, dtype, device, requires_grad)


def as_parameter(tensor: Any) -> Any:
    """Marks a wrapper tensor so that `isinstance(tensor, nn.Parameter)` holds."""
    setattr(tensor, PARAMETER_FLAG, True)
    return tensor
