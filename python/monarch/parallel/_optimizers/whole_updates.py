"""This module serves an optimizer that needs whole matrices, as Muon does, when they are split.

One of the ranks that have a piece of such a weight is its *updater*. For each step it gathers the
weight and its gradient, runs the user's optimizer on them, and sends the pieces back. Only it has
that weight's optimizer state.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from monarch._native import PieceTransfer, Sharding, reshard
from monarch._training.resharding import piece_view
from monarch.parallel._model.all_to_all import AllToAll


class Update(NamedTuple):
    """This says where one weight's pieces are in one copy of the model, and who updates it."""

    pieces: Sharding
    whole: Sharding


class WholeUpdates:
    """This moves one rank's `shards` to their updaters and back. All ranks make the same calls."""

    def __init__(
        self,
        updates: Mapping[str, Update],
        shards: Mapping[str, Tensor],
        world: AllToAll,
        device: torch.device,
    ) -> None:
        self._shards = shards
        self._world = world
        self._device = device
        rank = world.rank
        self._inward = {n: reshard(each.pieces, each.whole, 0, rank) for n, each in updates.items()}
        self._outward = {
            n: reshard(each.whole, each.pieces, 0, rank) for n, each in updates.items()
        }
        self._wholes = {
            name: shards[name].new_empty(each.whole.shape)
            for name, each in updates.items()
            if each.whole.holds(rank)
        }
        #: The tensors on which this rank's optimizers work.
        self.updated = {n: each for n, each in shards.items() if n not in updates} | self._wholes

    def gather_weights(self) -> None:
        self._move(self._inward, self._shards, self._wholes)

    def gather_gradients(self, sums: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns a gradient for each tensor of `updated` whose weight has one in `sums`."""
        wholes = {name: torch.empty_like(t) for name, t in self._wholes.items() if name in sums}
        self._move({n: moves for n, moves in self._inward.items() if n in sums}, sums, wholes)
        return {name: each for name, each in sums.items() if name not in self._inward} | wholes

    def scatter_weights(self) -> None:
        self._move(self._outward, self._wholes, self._shards)

    def _move(
        self,
        moves: Mapping[str, Sequence[PieceTransfer]],
        sources: Mapping[str, Tensor],
        targets: Mapping[str, Tensor],
    ) -> None:
        """Sends the bytes of all pieces in one all-to-all."""
        rank, size = self._world.rank, self._world.size
        outgoing: list[list[Tensor]] = [[] for _ in range(size)]
        incoming: list[list[Tensor]] = [[] for _ in range(size)]
        for name, move in ((name, move) for name, own in moves.items() for move in own):
            if move.sender == rank:
                sent = piece_view(sources[name], move.sender_offset, move.size)
            if move.receiver != rank:
                outgoing[move.receiver].append(sent)
                continue
            target = piece_view(targets[name], move.receiver_offset, move.size)
            if move.sender == rank:
                target.copy_(sent)
            else:
                incoming[move.sender].append(target)
        counts = [[sum(map(_padded_bytes, own)) for own in side] for side in (outgoing, incoming)]
        packed = torch.empty(sum(counts[0]), dtype=torch.uint8, device=self._device)
        for piece, place in _places(outgoing, packed):
            place.copy_(piece)
        for piece, place in _places(incoming, self._world.exchange(packed, *counts)):
            piece.copy_(place)


def _padded_bytes(piece: Tensor) -> int:
    """Pieces of any type then begin where a view of that type may."""
    return math.ceil(piece.nbytes / 16) * 16


def _places(pieces: list[list[Tensor]], packed: Tensor) -> list[tuple[Tensor, Tensor]]:
    flat = [piece for own in pieces for piece in own]
    places = packed.split([*map(_padded_bytes, flat)]) if flat else []  # type: ignore[no-untyped-call]
    return [
        (piece, place[: piece.nbytes].view(piece.dtype).view(piece.shape))
        for piece, place in zip(flat, places, strict=True)
    ]
