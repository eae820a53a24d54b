"""All that the controller knows of a tensor."""

from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    is_conj: bool
    is_neg: bool
    offset: int
    storage_size: int  # in elements

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NotImplementedError("a distributed tensor cannot be sparse, nested or quantized")
        device = tensor.device
        return Layout(
            tuple(tensor.shape),
            tensor.stride(),
            tensor.dtype,
            device if device.type in ("cpu", "meta") else torch.device(device.type, 0),
            tensor.is_conj(),
            tensor.is_neg(),
            int(tensor.storage_offset()),
            tensor.untyped_storage().nbytes() // tensor.element_size(),
        )

    def dense(self, shape: tuple[int, ...] | None = None) -> "Layout":
        """Of a new contiguous tensor."""
        like = torch.empty(self.shape if shape is None else shape, dtype=self.dtype, device="meta")
        return Layout.of(like)._replace(device=self.device)

    def empty(self, device: torch.device | str | None = None) -> Tensor:
        """By default it is on the current GPU, since a layout calls each proc's own number 0."""
        storage = torch.empty(
            self.storage_size, dtype=self.dtype, device=device or self.device.type
        )
        return self.with_bits(storage.as_strided(self.shape, self.strides, self.offset))

    def with_bits(self, tensor: Tensor) -> Tensor:
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor

    def impose_on(self, tensor: object, what: str) -> Tensor:
        """A real result with these strides, on which later views count. Mostly it has them."""
        if not isinstance(tensor, Tensor):
            if 0 in self.shape and tensor is None:
                return self.empty()
            raise TypeError(f"{what} gave {type(tensor).__name__}, where a tensor was expected")
        real = Layout.of(tensor)
        if (real.shape, real.dtype, real.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(f"{what} gave {real}, where {self} was expected")
        strides = zip(self.shape, self.strides, real.strides, strict=True)
        is_alike = real[4:7] == self[4:7] and all(n < 2 or a == b for n, a, b in strides)
        return tensor if is_alike or 0 in self.shape else self.empty(tensor.device).copy_(tensor)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)} on {self.device.type}"
