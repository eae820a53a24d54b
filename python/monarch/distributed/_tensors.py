"""This module finds the memory of CPU tensors, for code that knows only addresses and sizes."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from monarch._native import DataType
from monarch._torch.storage import storage_id

Tensors = Sequence[Tensor]
Spans = list[tuple[int, int]]
#: Outputs, and the contiguous staging copies that are written in their place.
Copies = list[tuple[Tensor, Tensor]]

_PLAIN = Tensor, torch.nn.Parameter
_NO_MEMORY = (
    "a tensor has no memory of its own: its storage was freed, or it wraps another "
    "(for a DTensor, use to_local())"
)


@functools.cache
def data_type(dtype: torch.dtype) -> DataType:
    return DataType(str(dtype).removeprefix("torch."), dtype.itemsize)


def spans(tensors: Tensors, dtype: torch.dtype, held: list[object], copies: Copies | None) -> Spans:
    """Returns the address and the size of each tensor's elements, in order and without gaps.

    They are valid for as long as what this adds to `held` lives. `copies` is None for inputs.
    """
    found = []
    for tensor in tensors:
        if type(tensor) not in _PLAIN and hasattr(tensor, "trigger_wait"):
            tensor = tensor.trigger_wait()  # the result of a functional collective
        if tensor.dtype is not dtype or not tensor.is_cpu or tensor.layout is not torch.strided:
            raise ValueError(
                f"expected dense {dtype} tensors on the CPU, like the first, but one is "
                f"{tensor.layout} {tensor.dtype} on {tensor.device}"
            )
        storage, size = tensor.untyped_storage(), tensor.nbytes
        available = storage.nbytes() - tensor.storage_offset() * dtype.itemsize
        address = tensor.data_ptr() if available > 0 else 0
        if size and not address:
            raise ValueError(_NO_MEMORY)
        if not is_direct(tensor):
            tensor = _make_staging(tensor.detach(), copies)
            storage, address = tensor.untyped_storage(), tensor.data_ptr()
        elif size and size > available:
            raise ValueError(_NO_MEMORY)
        held.append(storage)
        found.append((address, size))
    return found


def is_direct(tensor: Tensor) -> bool:
    """Returns whether the native group can work on its own memory, without a staging copy."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def share_memory(some: Tensors, others: Tensors) -> bool:
    storages = {storage_id(tensor.untyped_storage()) for tensor in some}
    return any(storage_id(tensor.untyped_storage()) in storages for tensor in others)


def copy_back(copies: Copies) -> None:
    """Writes the outputs from their staging copies. Each pair leaves the list only after that."""
    with torch.inference_mode():  # which may write to any tensor, with or without a gradient
        while copies:
            output, staging = copies[-1]
            output.copy_(staging)
            copies.pop()


def _make_staging(tensor: Tensor, copies: Copies | None) -> Tensor:
    staging = tensor.clone(memory_format=torch.contiguous_format)
    if copies is not None:
        if any(size > 1 and not tensor.stride(dim) for dim, size in enumerate(tensor.shape)):
            raise ValueError("an expanded tensor cannot take a result: clone it first")
        copies.append((tensor, staging))
    return staging
