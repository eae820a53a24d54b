"""This module says which parts of a DTensor this rank holds, as the runtime's `Piece`s.

It does not import `torch.distributed.tensor`, which is slow: no DTensor exists before that is done.
"""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, cast

from monarch._native import Piece, Selection

Value = TypeVar("Value")

#: Returns a DTensor's local tensor itself. `to_local` is slower, and returns a view for autograd.
local_tensor_of: Callable[[Any], Any] = attrgetter("_local_tensor")
#: Returns a DTensor's mesh, placements and shape, in the form that its constructor takes.
spec_of: Callable[[Any], Any] = attrgetter("_spec")


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_shard(value: Value) -> Value:
    """Returns this rank's shard of a DTensor, and any other value as it is."""
    return cast(Value, local_tensor_of(value)) if is_dtensor(value) else value


def pieces_of(value: Any, name: str = "the DTensor") -> list[Piece]:
    """Returns the boxes of the whole tensor that this rank holds, none of which is empty.

    A `Shard` gives one box, as does FSDP2 over tensor parallelism. Other strided shards give
    several. `Partial` counts as `Replicate`. Raises `ValueError` if the local tensor has another
    shape than the placements say.
    """
    local = value._local_tensor
    if not local.numel():
        return []
    mesh = value.device_mesh
    selection = Selection(value.shape)
    for placement, index, count in zip(
        value.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        if not (placement.is_replicate() or placement.is_partial()):
            split_factor = int(getattr(placement, "split_factor", 1))
            selection.keep_chunk(placement.dim % value.dim(), index, count, split_factor)
    if selection.local_shape() != list(local.shape):
        raise ValueError(
            f"this rank's part of {name} has the shape {tuple(local.shape)}, but its placements "
            f"give {tuple(selection.local_shape())}"
        )
    return selection.pieces()


def is_replica(value: Any) -> bool:
    """Says whether a lower rank of a DTensor's mesh holds the same pieces as this one."""
    coordinate = value.device_mesh.get_coordinate()
    if coordinate is None:  # this rank is not in the mesh
        return False
    places = zip(value.placements, coordinate, strict=True)
    return any(placement.is_replicate() and index > 0 for placement, index in places)
