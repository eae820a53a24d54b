"""This module finds the bytes of a tensor, an array or any other buffer."""

import sys
from dataclasses import dataclass
from typing import Any

from monarch._native import Span, address_of
from monarch._torch.storage import guard_words, owner_of_memory


@dataclass(frozen=True)
class Memory:
    """This is a run of bytes, with the objects that keep it alive."""

    span: Span
    writable: bool
    holder: Any  # a storage or a view, which keeps the bytes alive
    owner: Any = None  # keeps them alive also if the storage lets go of them

    def guards(self) -> list[int]:
        """Returns the addresses of words that change if the bytes are no longer the holder's.

        `resize_` and `share_memory_` do that to a tensor's storage, and FSDP2 does so at each step.
        """
        if isinstance(self.holder, memoryview):
            return []
        return guard_words(self.holder)


def of(data: Any, name: str, to_write: bool = False) -> Memory:
    """Raises ValueError for what is not one run of bytes."""
    torch: Any = sys.modules.get("torch")
    is_tensor = isinstance(data, getattr(torch, "Tensor", ()))
    memory = _of_tensor(torch, data, name) if is_tensor else _of_buffer(data, name)
    if to_write and not memory.writable:
        raise ValueError(f"{name} is read-only")
    return memory


def _of_tensor(torch: Any, tensor: Any, name: str) -> Memory:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_contiguous():
        raise ValueError(f"{name} must be dense and contiguous")
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{name} is a lazily conjugated or negated view: resolve it first")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name} must be on the CPU or a GPU, not on {tensor.device}")
    storage = tensor.untyped_storage()
    end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
    if tensor.nbytes and (not tensor.data_ptr() or storage.nbytes() < end):
        raise ValueError(
            f"{name} has no memory of its own: its storage was freed, or it wraps another tensor "
            "(for a DTensor, use to_local())"
        )
    if tensor.is_cpu:
        span = Span(tensor.data_ptr(), tensor.nbytes, None)
        return Memory(span, True, storage, owner_of_memory(storage))
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    gpu = torch.version.hip is not None, tensor.device.index, stream
    return Memory(Span(tensor.data_ptr(), tensor.nbytes, gpu), True, storage)


def _of_buffer(data: Any, name: str) -> Memory:
    try:
        view = memoryview(data)
    except TypeError:
        raise ValueError(
            f"{name} must be a tensor, an array or a memoryview, not {type(data).__name__}"
        ) from None
    if not view.c_contiguous:
        raise ValueError(f"{name} must be contiguous")
    if "O" in "".join(view.format.split(":")[::2]):  # the rest are the names of fields
        raise ValueError(f"{name} holds Python objects, which mean nothing in another process")
    return Memory(Span(address_of(view), view.nbytes, None), not view.readonly, view)
