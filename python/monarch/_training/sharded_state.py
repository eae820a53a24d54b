"""A `ShardedState` is one rank's share of a training state, in terms of the whole tensors.

`monarch.ft` captures one from tensors and DTensors, and `monarch.parallel` from a plan's shardings.
No plan or device mesh shows in it, so what one layout of ranks has saved, any other can load.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from monarch._native import Piece, Sharding
from monarch._torch.dtensor import local_shard, pieces_of
from monarch._training.resharding import piece_view


@dataclass
class TensorPieces:
    """`TensorPieces` are the parts of one whole tensor that a rank holds."""

    #: The shape of the whole tensor.
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: Each piece, by its offset in the whole. It is a view of the rank's tensor, and not empty.
    views: dict[tuple[int, ...], Tensor]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorPieces":
        """Describes a DTensor, or a plain tensor, which is its own only piece."""
        shape, shard = tuple(tensor.shape), local_shard(tensor).detach()
        if isinstance(tensor, DTensor):
            return cls._of_pieces(shard, shape, pieces_of(tensor))
        return cls(shape, shard.dtype, {(0,) * len(shape): shard} if shard.numel() else {})

    @classmethod
    def of_shard(cls, shard: Tensor, sharding: Sharding, rank: int) -> "TensorPieces":
        """Describes the tensor that `rank` holds under `sharding`."""
        return cls._of_pieces(shard, sharding.shape, sharding.pieces(rank))

    @classmethod
    def _of_pieces(
        cls, shard: Tensor, shape: Sequence[int], pieces: Iterable[Piece]
    ) -> "TensorPieces":
        views = {
            tuple(each.offset): piece_view(shard, each.local_offset, each.size) for each in pieces
        }
        return cls(tuple(shape), shard.dtype, views)

    def copy_from(self, whole: Tensor) -> None:
        for offset, view in self.views.items():
            view.copy_(piece_view(whole, offset, view.shape))

    def copy_into(self, whole: Tensor) -> None:
        for offset, view in self.views.items():
            piece_view(whole, offset, view.shape).copy_(view)


@dataclass
class ShardedState:
    """A `ShardedState` is what one rank contributes to a checkpoint."""

    #: By key, such as `model.0.weight`. Of a piece that several ranks give, one copy is saved.
    tensors: dict[str, TensorPieces]
    #: A pickle of all the rest, which names the tensors by their keys. Rank 0 must give one, and
    #: the other ranks give one only if theirs may differ.
    skeleton: bytes | None
