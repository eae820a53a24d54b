"""This module knows the active mesh, and decides on which mesh and stream an operation runs."""

import threading
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

from monarch._torch.autograd import in_backward
from monarch.tensor_engine._arguments import Operand
from monarch.tensor_engine._controller.streams import Stream, get_active_stream
from monarch.tensor_engine._controller.tasks import require_usable

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import Activation, DeviceMesh


class _ThreadPlacement(threading.local):
    """This is the part of the active mesh that belongs to a thread."""

    #: The mesh of an `activate()` that has no `with` block.
    mesh: "DeviceMesh | None" = None
    #: There is one of these for each forward pass that activation checkpointing is running again.
    recomputations: "tuple[Activation, ...]" = ()


thread_state = _ThreadPlacement()
#: The mesh of the innermost `with` block, which each asyncio task has for itself. It is in a tuple,
#: so that a block of `no_mesh` can be told from no block.
block_mesh: "ContextVar[tuple[DeviceMesh | None] | None]" = ContextVar("monarch_mesh", default=None)


def active_mesh() -> "DeviceMesh | None":
    block = block_mesh.get()
    return block[0] if block else thread_state.mesh


def get_active_mesh() -> "DeviceMesh":
    """Returns the mesh on which new tensors are made."""
    mesh = active_mesh()
    if mesh is None:
        raise ValueError("no mesh is active: put this inside `with procs.activate():`")
    return mesh


def placement_of(
    what: object, operands: Sequence[Operand], any_stream: bool = False
) -> "tuple[DeviceMesh, Stream]":
    """Checks an operation's operands, and returns their mesh and stream, or else the active ones.

    They must be on the active stream, except with `any_stream` or in a backward pass.
    """
    active_stream = get_active_stream()
    first = require_usable(what, operands, None if any_stream or in_backward() else active_stream)
    if first is None:
        return get_active_mesh(), active_stream
    return first.mesh, first.stream
