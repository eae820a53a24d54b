"""This module pickles a tensor as its layout and a buffer, to copy its elements only once."""

import copyreg
import pickle
import sys
from typing import Any

from monarch import _native
from monarch._runtime.serialization.overlaps import BORROW_BYTES_MIN, Sent, SharedView
from monarch._torch.tensors import (
    as_plain_tensor,
    has_own_pickling,
    is_zero_tensor,
    reduce_as_subclass,
    reduce_gpu_storage,
    set_lazy_flags,
    without_dispatch,
)


def reduce(value: Any, sent: list[Sent]) -> tuple[Any, ...] | None:
    """Reduces a plain dense tensor, and returns None for all else.

    Torch pickles most other kinds of tensor in terms of plain ones.
    """
    torch: Any = sys.modules.get("torch")
    # It may not be imported, or another thread may be halfway through importing it.
    if type(value) is getattr(torch, "TypedStorage", None):
        return reduce_gpu_storage(value)  # type: ignore[no-any-return]
    tensor_class = getattr(torch, "Tensor", ())
    if type(value) is not tensor_class:
        return _reduce_subclass(value, sent) if isinstance(value, tensor_class) else None
    if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
        return None
    data = value.detach().cpu().resolve_conj().resolve_neg()
    is_zeros = is_zero_tensor(data)  # autograd's zeros have no memory
    if is_zeros:
        data = data.clone()
    if data.numel() and not data.untyped_storage().nbytes():
        raise ValueError(
            f"cannot send a tensor of {tuple(data.shape)} whose storage has been freed"
        )
    if not data.is_contiguous():
        # This keeps the strides of a permuted tensor, and packs a view with gaps or repeats.
        order = sorted(range(data.dim()), key=data.stride, reverse=True)
        data = data if data.permute(order).is_contiguous() else data.contiguous()
    size = data.nbytes
    memory: Any = (
        pickle.PickleBuffer(_native.memory_at(data.data_ptr(), size, data)) if size else b""
    )
    if size and (value.is_cpu or value.is_cuda or value.is_xpu) and not is_zeros:
        sent.append((memory, value, True, False))
    dtype = str(data.dtype).removeprefix("torch.")
    layout = dtype, tuple(data.shape), data.stride(), value.requires_grad
    return _rebuild, (memory, *layout), vars(value) or None, None, None, _set_attributes


def _reduce_subclass(value: Any, sent: list[Sent]) -> tuple[Any, ...] | None:
    """Reduces a subclass that leaves its pickling to torch, which would send a whole storage."""
    kind = type(value)
    if kind in copyreg.dispatch_table or has_own_pickling(kind):
        return None
    reduced = reduce(as_plain_tensor(value), sent)
    return None if reduced is None else reduce_as_subclass(value, reduced[0], reduced[1])


def _rebuild(
    memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    import torch

    with without_dispatch():  # or under an active mesh it would be distributed
        tensor = torch.empty(0, dtype=getattr(torch, dtype), device="cpu")
        if type(memory) is SharedView:
            _set_to_view(tensor, memory, shape, strides)
            if memory.elements is not None:
                _fill(tensor, _rebuild(memory.elements, dtype, shape, strides, False))
        elif len(memory) == 0:
            tensor = tensor.new_empty(shape)
        else:
            tensor.set_(_storage_of(memory), 0, shape, strides)
        return tensor.requires_grad_(requires_grad)


def _storage_of(memory: Any, may_be_copied: bool = True) -> Any:
    torch = sys.modules["torch"]
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    return storage.clone() if may_be_copied and len(memory) < BORROW_BYTES_MIN else storage


def _set_to_view(
    tensor: Any, view: SharedView, shape: tuple[int, ...], strides: tuple[int, ...]
) -> None:
    block = view.block
    if block.storage is None:
        block.storage = _storage_of(block.memory, block.may_be_copied)
    offset, odd_bytes = divmod(view.offset_bytes, tensor.element_size())
    storage = block.storage[odd_bytes:] if odd_bytes else block.storage
    tensor.set_(storage, offset, shape, view.strides or strides)
    set_lazy_flags(tensor, view.is_conjugate, view.is_negative)


def _fill(tensor: Any, elements: Any) -> None:
    """Copies the elements in, but only once along a dimension of stride 0, as torch demands."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[once].copy_(elements[once])


def _set_attributes(tensor: Any, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)
