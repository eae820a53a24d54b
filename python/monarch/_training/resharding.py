"""Carries out the moves that turn one sharding of a tensor into another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monarch._native import Sharding, reshard

Held = tuple[Sharding, Tensor | None]


def box(tensor: Tensor, offset: Sequence[int], size: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(first, first + n) for first, n in zip(offset, size, strict=True))]


def transfer(group: Any, source: Held, target: Held, first_receiver: int = 0) -> None:
    """Through CPU memory, since the two ends may share a GPU, which NCCL does not allow."""
    (old, held), (new, room), me = source, target, group.rank()
    works, arriving = [], []
    for move in reshard(old, new, first_receiver, me):
        sent = (
            held if move.sender != me or held is None else box(held, move.sender_offset, move.size)
        )
        if move.receiver != me:
            assert sent is not None
            works.append(group.send([sent.cpu().contiguous()], move.receiver, 0))
            continue
        assert room is not None
        place = box(room, move.receiver_offset, move.size)
        if move.sender == me:
            assert sent is not None
            place.copy_(sent)
            continue
        if not (place.is_cpu and place.is_contiguous()):
            arriving.append(
                (place, place := torch.empty(place.shape, dtype=place.dtype, device="cpu"))
            )
        works.append(group.recv([place], move.sender, 0))
    for work in works:
        work.wait()
    for place, staged in arriving:
        place.copy_(staged)
