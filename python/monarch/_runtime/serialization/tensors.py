"""This module pickles a tensor as its layout and a buffer, to copy its elements only once."""

import copyreg
import pickle
import sys
from typing import Any

from monarch import _native
from monarch._runtime.serialization.overlaps import BORROW_BYTES_MIN, Sent, SharedView


def reduce(value: Any, sent: list[Sent]) -> tuple[Any, ...] | None:
    """Reduces a plain dense tensor, and returns None for all else.

    Torch pickles most other kinds of tensor in terms of plain ones.
    """
    torch: Any = sys.modules.get("torch")
    # It may not be imported, or another thread may be halfway through importing it.
    if type(value) is getattr(torch, "TypedStorage", None):
        on_gpu = value._untyped_storage.device.type not in ("cpu", "meta")
        if not on_gpu:
            return None
        on_cpu = value._untyped_storage.cpu()
        return type(value)(wrap_storage=on_cpu, dtype=value.dtype, _internal=True).__reduce__()  # type: ignore[no-any-return]
    tensor_class = getattr(torch, "Tensor", ())
    if type(value) is not tensor_class:
        return _reduce_subclass(torch, value, sent) if isinstance(value, tensor_class) else None
    if value.layout != torch.strided or value.is_meta or value.is_quantized or value.is_nested:
        return None
    data = value.detach().cpu().resolve_conj().resolve_neg()
    is_zeros = data._is_zerotensor()  # autograd's zeros have no memory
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


def _reduce_subclass(torch: Any, value: Any, sent: list[Sent]) -> tuple[Any, ...] | None:
    """Reduces a subclass that leaves its pickling to torch, which would send a whole storage."""
    kind = type(value)
    base = torch.Tensor
    hooks = "__reduce_ex__", "__reduce__", "_reduce_ex_internal", "__torch_dispatch__"
    if kind in copyreg.dispatch_table or any(
        getattr(kind, hook) is not getattr(base, hook) for hook in hooks
    ):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        plain = value.detach().as_subclass(base).requires_grad_(value.requires_grad)
    if (reduced := reduce(plain, sent)) is None:
        return None
    state = torch._utils._get_obj_state(value)
    return torch._tensor._rebuild_from_type_v2, (reduced[0], kind, reduced[1], state)


def _rebuild(
    memory: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...], requires_grad: bool
) -> Any:
    import torch

    with torch._C._DisableTorchDispatch():  # or under an active mesh it would be distributed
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
    torch = sys.modules["torch"]
    block = view.block
    if block.storage is None:
        block.storage = _storage_of(block.memory, block.may_be_copied)
    offset, odd_bytes = divmod(view.offset_bytes, tensor.element_size())
    storage = block.storage[odd_bytes:] if odd_bytes else block.storage
    tensor.set_(storage, offset, shape, view.strides or strides)
    torch._C._set_conj(tensor, view.is_conjugate)
    torch._C._set_neg(tensor, view.is_negative)


def _fill(tensor: Any, elements: Any) -> None:
    """Copies the elements in, but only once along a dimension of stride 0, as torch demands."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor[once].copy_(elements[once])


def _set_attributes(tensor: Any, attributes: dict[str, object]) -> None:
    vars(tensor).update(attributes)
