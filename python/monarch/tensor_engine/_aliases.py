"""These functions find and preserve aliasing, which is when tensors share their elements."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from monarch._native import find_memory_overlaps
from monarch._torch.storage import storage_id

#: An output has this in the place of an input's index if it is a view of none.
NO_BASE = -1


def base_of(output: Tensor, inputs: Sequence[object]) -> int:
    """Returns the index of the input whose storage `output` shares, or `NO_BASE`."""
    storage = storage_id(output.untyped_storage())
    for index, value in enumerate(inputs):
        if isinstance(value, Tensor) and storage_id(value.untyped_storage()) == storage:
            return index
    return NO_BASE


def copy_together(tensors: Sequence[Tensor], copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Copies tensors so that those which overlap, as tied weights do, still share their elements.

    `copy` is given each tensor that overlaps no other, and one flat tensor for each group that do.
    """
    group_of = {index: group for group in _overlapping_groups(tensors) for index in group[0]}
    copies: dict[int, Tensor] = {}
    for index, tensor in enumerate(tensors):
        if index not in group_of:
            copies[index] = copy(tensor)
        elif index not in copies:
            members, begin, end = group_of[index]
            flat = copy(tensor.detach().as_strided([end - begin], [1], begin))
            for member in members:
                source = tensors[member]
                offset = source.storage_offset() - begin
                copies[member] = flat.as_strided(source.shape, source.stride(), offset).detach()
    return [copies[index] for index in range(len(tensors))]


def _overlapping_groups(tensors: Sequence[Tensor]) -> list[tuple[list[int], int, int]]:
    """Each group has its members' indices, and the range of storage offsets that they span."""
    by_storage = defaultdict(list)
    for index, tensor in enumerate(tensors):
        if _is_plain_view(tensor):
            by_storage[storage_id(tensor.untyped_storage()), tensor.dtype].append(index)
    groups = []
    for indices in by_storage.values():
        if len(indices) > 1:
            sharers = [tensors[index] for index in indices]
            # They have one storage and one dtype, so an element can count as one byte.
            views = [(int(t.storage_offset()), 1, t.shape, t.stride(), 1) for t in sharers]
            for members, begin, end in find_memory_overlaps(views):
                groups.append(([indices[member] for member in members], begin, end))
    return groups


def _is_plain_view(tensor: Tensor) -> bool:
    """Tells whether `as_strided` can rebuild the tensor from its storage."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    return tensor.numel() > 0 and not tensor.is_conj() and not tensor.is_neg()
