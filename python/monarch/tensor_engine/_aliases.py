"""Copies tensors so that those whose elements overlap, as tied weights do, still share them."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def copy_together(tensors: Sequence[Tensor], copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """`copy` is given each tensor that overlaps no other, and one flat tensor for each group."""
    copies: dict[int, Tensor] = {}
    for group in _groups(tensors):
        first = tensors[group[0]]
        if len(group) == 1:
            copies[group[0]] = copy(first)
            continue
        start, end = first.storage_offset(), max(_end(tensors[index]) for index in group)
        whole = copy(first.detach().as_strided([end - start], [1]))
        for index in group:
            own = tensors[index]
            view = whole.as_strided(own.shape, own.stride(), own.storage_offset() - start)
            copies[index] = view.detach()
    return [copies[index] for index in range(len(tensors))]


def _groups(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Of indices. Each begins with the tensor that begins first."""
    by_storage = defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_storage[_storage_key(tensor) or index].append(index)
    groups: list[list[int]] = []
    for indices in by_storage.values():
        if len(indices) == 1:
            groups.append(indices)
            continue
        end = 0
        for index in sorted(indices, key=lambda index: tensors[index].storage_offset()):
            if tensors[index].storage_offset() >= end:
                groups.append([])
            groups[-1].append(index)
            end = max(end, _end(tensors[index]))
    return groups


def _storage_key(tensor: Tensor) -> object:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_plain or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return None
    return tensor.untyped_storage()._cdata, tensor.dtype


def _end(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int(tensor.storage_offset()) + 1 + sum((size - 1) * step for size, step in steps)
