"""Where the tensors of one rank of a publisher lie in its shard. It needs no torch."""

import math
from collections import defaultdict
from typing import NamedTuple

Sizes = tuple[int, ...]
#: The names of the pickles of a state dict's `_metadata` begin with this.
METADATA = "._metadata."
#: Depots fetch whole blocks. A shard has at most so many, of at least so many bytes.
BLOCKS_MAX, BLOCK_BYTES_MIN = 1 << 20, 256


class Piece(NamedTuple):
    """A box of a tensor, stored densely."""

    name: str
    dtype: str
    shape: Sizes  # of the whole tensor
    offset: Sizes
    size: Sizes
    start: int  # in bytes. Tied weights have the same
    is_pickle: bool = False  # of a value that is no tensor, such as a module's extra state


Layout = list[Piece]


class Team(NamedTuple):
    """One rank's part in one publish or pull of a sharded model."""

    name: str
    turn: int
    member: int
    members: int


def block_bytes(shard_bytes: int) -> int:
    return max(BLOCK_BYTES_MIN, 1 << (max(shard_bytes - 1, 0) // BLOCKS_MAX).bit_length())


def block_count(shard_bytes: int) -> int:
    return -(-shard_bytes // block_bytes(shard_bytes))


def require_whole(layouts: list[Layout]) -> None:
    """Raises `ValueError` unless the ranks together have each element once, apart from copies."""
    kinds: dict[str, set[tuple[str, Sizes]]] = defaultdict(set)
    boxes: dict[str, set[tuple[Sizes, Sizes]]] = defaultdict(set)
    for piece in (each for layout in layouts for each in layout if not each.is_pickle):
        kinds[piece.name].add((piece.dtype, piece.shape))
        boxes[piece.name].add((piece.offset, piece.size))
    for name, own in kinds.items():
        if len(own) > 1:
            raise ValueError(
                f"the ranks publish {name} with different types or shapes: {sorted(own)}"
            )
        count, wanted = sum(math.prod(size) for _, size in boxes[name]), math.prod(min(own)[1])
        if count != wanted:
            raise ValueError(
                f"the ranks together publish {count} elements of {name}, which has {wanted}"
            )


def require_same_copies(layouts: list[Layout], checksums: list[list[int]]) -> None:
    """Raises `ValueError` if two ranks have different values for one part of a tensor.

    A rank has a checksum for each of its pieces, or none at all.
    """
    first: dict[tuple[str, Sizes], tuple[int, int]] = {}
    for rank, (layout, own) in enumerate(zip(layouts, checksums, strict=True)):
        for piece, checksum in zip(layout, own, strict=False):
            other, expected = first.setdefault((piece.name, piece.offset), (rank, checksum))
            if checksum != expected and 0 not in piece.size:
                raise ValueError(
                    f"ranks {other} and {rank} of the group publish different values for "
                    f"{piece.name}. Give each tensor its name in the whole model, make shards "
                    "DTensors, and of several replicas let only one publish"
                )
