"""`StridedLayout` is a tensor's metadata, which is all that the controller knows of it."""

from typing import NamedTuple

import torch
from torch import Tensor

from monarch._torch.tensors import set_lazy_flags


class StridedLayout(NamedTuple):
    """A layout gives the shape, strides, type and device of each proc's own tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device  # each proc's own GPU has the index 0 here
    is_conj: bool
    is_neg: bool
    offset: int
    storage_size: int  # in elements

    @staticmethod
    def of(tensor: Tensor) -> "StridedLayout":
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NotImplementedError("a distributed tensor cannot be sparse, nested or quantized")
        device = tensor.device
        return StridedLayout(
            tuple(tensor.shape),
            tensor.stride(),
            tensor.dtype,
            device if device.type in ("cpu", "meta") else torch.device(device.type, 0),
            tensor.is_conj(),
            tensor.is_neg(),
            int(tensor.storage_offset()),
            tensor.untyped_storage().nbytes() // tensor.element_size(),
        )

    def view_key(self) -> tuple[object, ...]:
        """Returns the fields that do not depend on where the tensor lies in its storage."""
        return self[:6]

    def storage_key(self) -> tuple[int, int]:
        """Returns the fields that say where the tensor lies in its storage."""
        return self[6:]

    def contiguous(self, shape: tuple[int, ...] | None = None) -> "StridedLayout":
        """Returns the layout of a new contiguous tensor, by default of the same shape."""
        like = torch.empty(self.shape if shape is None else shape, dtype=self.dtype, device="meta")
        return StridedLayout.of(like)._replace(device=self.device)

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        """Allocates a tensor with this layout. For a GPU, the default is the current one."""
        storage = torch.empty(
            self.storage_size, dtype=self.dtype, device=device or self.device.type
        )
        return self.set_flags_of(storage.as_strided(self.shape, self.strides, self.offset))

    def set_flags_of(self, tensor: Tensor) -> Tensor:
        """Gives the tensor this layout's flags for lazy conjugation and negation."""
        set_lazy_flags(tensor, self.is_conj, self.is_neg)
        return tensor

    def conform(self, result: object, what: str) -> Tensor:
        """Returns a real result with exactly this layout, on which later views rely.

        It is copied only if its strides, offset or flags differ, which is rare.
        """
        is_empty = 0 in self.shape
        if not isinstance(result, Tensor):
            if is_empty and result is None:
                return self.empty()
            raise TypeError(f"{what} gave {type(result).__name__}, where a tensor was expected")
        real = StridedLayout.of(result)
        if (real.shape, real.dtype, real.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(f"{what} gave {real}, where {self} was expected")
        if is_empty or self._addresses_alike(real):
            return result
        return self.empty(result.device).copy_(result)

    def _addresses_alike(self, other: "StridedLayout") -> bool:
        if (other.is_conj, other.is_neg, other.offset) != (self.is_conj, self.is_neg, self.offset):
            return False
        dims = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size < 2 or stride == other_stride for size, stride, other_stride in dims)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} on {self.device.type}"


#: An output of an operation has a layout, or None if it is an `OpaqueRef`. The number is the index
#: of the input that it is a view of, or `NO_BASE`.
Output = tuple[StridedLayout | None, int]
