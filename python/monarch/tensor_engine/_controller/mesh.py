"""The meshes that tensors are on, and which of them is active."""

import contextlib
import threading
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from monarch._native import Shape
from monarch._runtime.mesh_view import MeshView, table_of
from monarch.actor import ProcMesh
from monarch.tensor_engine._controller.engine import Engine, numbers

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.process_groups import RemoteProcessGroup
    from monarch.tensor_engine._controller.tensor import Tensor

Dims = str | Sequence[str]


class _Thread(threading.local):
    mesh: "DeviceMesh | None" = None  # outside any `with` block


_thread = _Thread()
# In a list, so that `no_mesh` can be told from no block. Each asyncio task has its own.
_in_block: ContextVar["list[DeviceMesh | None] | None"] = ContextVar("monarch_mesh", default=None)


def active_mesh() -> "DeviceMesh | None":
    return block[0] if (block := _in_block.get()) else _thread.mesh


class Activation(contextlib.AbstractContextManager[Any]):
    """It takes effect when it is made, and ends with its `with` block, if it has one."""

    def __init__(self, mesh: "DeviceMesh | None") -> None:
        from monarch.tensor_engine._controller.dispatch import catch_factories

        self._mesh, self._before, self._outer = mesh, _thread.mesh, _in_block.get()
        self._release = catch_factories() if mesh is not None else None
        if self._outer:
            _in_block.set([mesh])
        else:
            _thread.mesh = mesh

    def __enter__(self) -> Any:
        _thread.mesh = self._before
        _in_block.set([self._mesh])
        return self._mesh

    def __exit__(self, *error: object) -> None:
        _in_block.set(self._outer)
        if release := self._release:
            self._release = None
            release()


class DeviceMesh(MeshView):
    """Some procs of one engine. Equal views are the same object."""

    def __init__(self, engine: Engine, shape: Shape) -> None:
        self._engine, self._shape, self._id = engine, shape, next(numbers)
        self._ranks = frozenset(shape.ranks())
        self._groups: dict[object, RemoteProcessGroup] = {}

    @staticmethod
    def of(mesh: "DeviceMesh | ProcMesh") -> "DeviceMesh":
        """It starts the engine of a proc mesh that has none."""
        if isinstance(mesh, DeviceMesh):
            return mesh
        if not isinstance(mesh, ProcMesh):
            raise TypeError(f"expected a mesh of procs, not {mesh!r}")
        mesh._require_running()
        return _view(Engine.of(mesh._members, mesh._whole), mesh._shape)

    def _with_shape(self, shape: Shape) -> "DeviceMesh":
        return _view(self._engine, shape)

    def activate(self) -> Activation:
        """New tensors are made on this mesh."""
        return Activation(self)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._shape.labels)

    def rank(self, dims: Dims) -> "Tensor":
        """An int64 scalar with each proc's index in these dimensions, the last changing fastest."""
        from monarch.tensor_engine._controller.communication import rank_tensor

        return rank_tensor(self, self._dims(dims))

    @property
    def ranks(self) -> dict[str, "Tensor"]:
        return {name: self.rank(name) for name in self.names}

    def process_group(self, dims: Dims) -> "RemoteProcessGroup":
        """In a remote function, it is the group of the procs that differ only in `dims`."""
        from monarch.tensor_engine._controller.process_groups import RemoteProcessGroup

        return RemoteProcessGroup.of(self, self._dims(dims) or self.names)

    def to_table(self) -> str:
        return table_of(self._shape)

    def exit(self) -> None:
        """Finishes what was issued, and frees every tensor of this engine. The procs stay."""
        if self._engine.close("this mesh's distributed tensors were ended by exit()"):
            for stopping in self._engine.stop():
                stopping.get()

    def _dims(self, dims: Dims) -> tuple[str, ...]:
        names = (dims,) if isinstance(dims, str) else tuple(dims)
        self.size(names)
        if len(set(names)) != len(names):
            raise ValueError(f"a dimension is repeated in {names}")
        return names

    def _holds(self, other: "DeviceMesh") -> bool:
        return other._engine is self._engine and other._ranks <= self._ranks

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcMesh):
            return self is other
        return (
            other._members.mesh == self._engine.procs._members.mesh and other._shape == self._shape
        )

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"DeviceMesh({self.extent}, from rank {self._shape.ndslice.offset})"


def _view(engine: Engine, shape: Shape) -> DeviceMesh:
    return engine.meshes.get(shape) or engine.meshes.setdefault(shape, DeviceMesh(engine, shape))


class _NoMesh:
    def activate(self) -> Activation:
        """New tensors are local again."""
        return Activation(None)


no_mesh = _NoMesh()


def get_active_mesh() -> DeviceMesh:
    if (mesh := active_mesh()) is None:
        raise ValueError("no mesh is active: put this inside `with procs.activate():`")
    return mesh


spawn_tensor_engine = DeviceMesh.of
