"""`transfer` sends a tensor's pieces between ranks, to turn one sharding of it into another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from monarch._native import Sharding, reshard

#: How a tensor is spread over the ranks, and this rank's shard of it, if it has one.
LocalShard = tuple[Sharding, Tensor | None]


def piece_view(tensor: Tensor, offset: Sequence[int], size: Sequence[int]) -> Tensor:
    """Returns a view of the piece of `tensor` that has this offset and size."""
    return tensor[tuple(slice(first, first + n) for first, n in zip(offset, size, strict=True))]


def transfer(group: Any, source: LocalShard, target: LocalShard, first_receiver: int = 0) -> None:
    """Fills the target's shards from the source's. It is collective over `group`.

    The target's rank 0 is the group's rank `first_receiver`. The data goes through CPU memory,
    since the two ends may share a GPU, which NCCL does not allow.
    """
    source_sharding, source_shard = source
    target_sharding, target_shard = target
    rank = group.rank()
    works = []
    staged: list[tuple[Tensor, Tensor]] = []
    for move in reshard(source_sharding, target_sharding, first_receiver, rank):
        if move.receiver != rank:
            assert source_shard is not None
            sent = piece_view(source_shard, move.sender_offset, move.size)
            works.append(group.send([sent.cpu().contiguous()], move.receiver, 0))
            continue
        assert target_shard is not None
        destination = piece_view(target_shard, move.receiver_offset, move.size)
        if move.sender == rank:
            assert source_shard is not None
            destination.copy_(piece_view(source_shard, move.sender_offset, move.size))
        elif destination.is_cpu and destination.is_contiguous():
            works.append(group.recv([destination], move.sender, 0))
        else:
            buffer = torch.empty(destination.shape, dtype=destination.dtype, device="cpu")
            staged.append((destination, buffer))
            works.append(group.recv([buffer], move.sender, 0))
    for work in works:
        work.wait()
    for destination, buffer in staged:
        destination.copy_(buffer)
