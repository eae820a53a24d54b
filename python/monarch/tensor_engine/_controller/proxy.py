"""`TensorProxy` is the base of `Tensor`: its state, without the methods that issue operations.

The modules that implement those methods depend only on this class.
"""

import functools
from typing import TYPE_CHECKING

import torch

from monarch._native import TensorLayout, TensorRef
from monarch._torch.dispatch import (
    DISABLED_TORCH_FUNCTION,
    make_wrapper_subclass,
    set_wrapper_layout,
)
from monarch.tensor_engine._controller.instruction_queue import issue_state
from monarch.tensor_engine._layout import StridedLayout

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh
    from monarch.tensor_engine._controller.streams import Stream
    from monarch.tensor_engine._controller.tensor import Tensor


class TensorProxy(torch.Tensor):
    """A proxy stands for one tensor on each proc of a mesh. It has no elements."""

    __slots__ = ("_ref",)
    #: The workers free their tensors when this goes. Native code reads it by its name.
    _ref: TensorRef
    __torch_function__ = DISABLED_TORCH_FUNCTION

    @property
    def mesh(self) -> "DeviceMesh":
        return self._ref.mesh  # type: ignore[no-any-return]

    @property
    def stream(self) -> "Stream":
        return self._ref.stream  # type: ignore[no-any-return]


_proxy_class = TensorProxy


def set_proxy_class(subclass: type[TensorProxy]) -> None:
    """Makes every new proxy an instance of this class."""
    global _proxy_class
    _proxy_class = subclass


def native_layout(layout: StridedLayout) -> TensorLayout:
    """Returns the form of a layout with which native code looks up operators and makes proxies."""
    fields = layout.shape, layout.strides, layout.offset, None, layout.dtype, torch.strided
    make = functools.partial(make_wrapper_subclass, _proxy_class, *fields, layout.device)
    keys = repr(layout.view_key()), repr(layout.storage_key())
    if layout.is_conj or layout.is_neg:
        return TensorLayout(layout, lambda: layout.set_flags_of(make()), *keys)
    return TensorLayout(layout, make, *keys)


def wrap(ref: TensorRef) -> "Tensor":
    """Makes a new proxy for a tensor on the workers."""
    with torch.inference_mode(False):  # or it could not have views
        tensor: Tensor = ref.make()
    tensor._ref = ref
    return tensor


def change_layout(tensor: TensorProxy, layout: StridedLayout) -> None:
    """Updates a proxy after an operation that changes a shape or strides in place."""
    if issue_state.coalescing_depth:
        issue_state.undo_log.append(functools.partial(_set_layout, tensor, tensor._ref.layout))
    _set_layout(tensor, layout)


def _set_layout(tensor: TensorProxy, layout: StridedLayout) -> None:
    tensor._ref.set_layout(native_layout(layout))
    storage = tensor._ref.make().untyped_storage()
    set_wrapper_layout(tensor, storage, layout.offset, layout.shape, layout.strides)
