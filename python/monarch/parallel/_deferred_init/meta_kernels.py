"""This module runs recorded operations on the meta device, and remembers their results' layouts.

Torch's meta kernels are mostly slow Python, and a model's blocks call them with the same layouts.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from monarch._torch.operators import GROUPED_MM, schema_of
from monarch._torch.storage import storage_id
from monarch.parallel._deferred_init.replay import Operation, View, map_arguments

#: The shape, the strides and the type of a new tensor.
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


class MetaKernels:
    """`MetaKernels` gives an operation's results as meta tensors."""

    def __init__(self) -> None:
        self._layouts: dict[Any, _Layout] = {}

    def run(self, operation: Operation, metas: dict[View, Tensor]) -> Any:
        """If it calls the kernel, `metas` gets the tensor that has stood for each input."""
        func = operation.function
        key = func, torch.get_default_dtype(), _described(operation.arguments)
        if layout := self._layouts.get(key):
            return _new_tensor(*layout)
        metas |= {view: view.on(view.storage.meta) for view in operation.inputs}
        args, kwargs = map_arguments(View, metas.__getitem__, operation.arguments)
        if any(each.name == "device" and each.kwarg_only for each in schema_of(func).arguments):
            kwargs["device"] = torch.device("meta")
            kwargs.pop("pin_memory", None)
        result = (_grouped_mm if func.overloadpacket is GROUPED_MM else func)(*args, **kwargs)
        if func.namespace == "aten" and not operation.changes and _is_new(result, operation):
            self._layouts[key] = result.shape, result.stride(), result.dtype
        return result


def _grouped_mm(one: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Torch's own meta kernel takes only bfloat16, though its real ones take more."""
    offsets = args[0] if args else kwargs.get("offs")
    groups = [] if one.dim() != other.dim() else [len(one if offsets is None else offsets)]
    return one.new_empty(*groups, one.shape[-2], other.shape[-1], dtype=kwargs.get("out_dtype"))


def _new_tensor(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _is_new(result: Any, operation: Operation) -> bool:
    """Tells whether it is one plain tensor with its own storage, as `_new_tensor` makes them."""
    if type(result) is not Tensor or result.layout is not torch.strided or not result.is_meta:
        return False
    storage = result.untyped_storage()
    if any(storage_id(storage) == storage_id(view.storage.meta) for view in operation.inputs):
        return False
    usual = _new_tensor(result.shape, result.stride(), result.dtype).untyped_storage()
    is_lazy = result.is_conj() or result.is_neg()
    return storage.nbytes() == usual.nbytes() and not (result.storage_offset() or is_lazy)


def _described(value: Any) -> Any:
    """Returns all that a meta kernel can see of its arguments, in a form that can be hashed."""
    kind = type(value)
    if kind is View:
        return value.dtype, value.shape, value.strides, value.offset, value.is_conj, value.is_neg
    if isinstance(value, list | tuple):
        return (*map(_described, value),)
    if kind is dict:
        return _described([*value.items()])
    return kind, value if isinstance(value, Hashable) else object()
