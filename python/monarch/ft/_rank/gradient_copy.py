"""This module tells whether a gradient was edited, in whichever way, since its sum began.

Version counters miss edits through `.data` and NumPy. A copy does not, and torch's copy-on-write
makes it free: the two share their memory until something asks to write to it.
"""

import contextlib

import torch
from torch import Tensor

from monarch._torch.dtensor import local_shard
from monarch._torch.tensors import lazy_clone, read_only_address
from monarch._training.tensor_tree import is_plain


class GradientCopy:
    """A `GradientCopy` remembers the value of a gradient, for a later comparison."""

    def __init__(self, gradient: Tensor | None) -> None:
        self._copy = None if gradient is None else _copy_on_write(local_shard(gradient).detach())

    def differs_from(self, gradient: Tensor | None) -> bool:
        if self._copy is None or gradient is None:
            return self._copy is not gradient
        one, other = self._copy, local_shard(gradient)
        if is_plain(one) and is_plain(other) and _view_identity(one) == _view_identity(other):
            return False
        return not torch.equal(one.to_dense(), other.to_dense())


def memory_of(gradient: Tensor | None) -> int:
    """Returns the address of its storage, which FSDP2's gradients share, or 0 if it has none."""
    if gradient is None or not is_plain(gradient):
        return 0
    return read_only_address(local_shard(gradient))


def _copy_on_write(tensor: Tensor) -> Tensor:
    # A NumPy view writes without asking. Torch marks memory that has one as not resizable.
    if is_plain(tensor) and tensor.untyped_storage().resizable():
        with contextlib.suppress(RuntimeError):  # as for pinned memory
            return lazy_clone(tensor)
    return tensor.clone()


def _view_identity(tensor: Tensor) -> tuple[object, ...]:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()
