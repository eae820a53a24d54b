"""`DeviceMesh` is a set of procs that tensors are on. Activating one makes new tensors there."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from monarch._native import Shape
from monarch._runtime.mesh_view import MeshView, table_of
from monarch.actor import ProcMesh
from monarch.tensor_engine._controller.constants import rank_tensor
from monarch.tensor_engine._controller.dispatch import acquire_factory_mode, release_factory_mode
from monarch.tensor_engine._controller.engine import TensorEngine
from monarch.tensor_engine._controller.instruction_queue import new_id
from monarch.tensor_engine._controller.placement import block_mesh, thread_state
from monarch.tensor_engine._controller.process_groups import RemoteProcessGroup

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.tensor import Tensor

Dims = str | Sequence[str]


class Activation(contextlib.AbstractContextManager[Any]):
    """An activation makes a mesh active as soon as it is created, and None makes none active.

    If it is used in a `with` statement, it ends with that block.
    """

    def __init__(self, mesh: "DeviceMesh | None") -> None:
        self._mesh = mesh
        self._previous_thread_mesh = thread_state.mesh
        self._outer_block = block_mesh.get()
        self._holds_mode = mesh is not None
        if self._holds_mode:
            acquire_factory_mode()
        if self._outer_block:
            block_mesh.set((mesh,))
        else:
            thread_state.mesh = mesh

    def __enter__(self) -> Any:
        thread_state.mesh = self._previous_thread_mesh
        block_mesh.set((self._mesh,))
        return self._mesh

    def __exit__(self, *error: object) -> None:
        block_mesh.set(self._outer_block)
        if self._holds_mode:
            self._holds_mode = False
            release_factory_mode()


class DeviceMesh(MeshView):
    """A device mesh is a view of some procs of one engine. Equal views are the same object."""

    def __init__(self, engine: TensorEngine, shape: Shape) -> None:
        self._engine = engine
        self._shape = shape
        self._id = new_id()  # native code reads it by this name
        self._ranks = frozenset(shape.ranks())
        self._groups: dict[object, RemoteProcessGroup] = {}

    @staticmethod
    def of(mesh: "DeviceMesh | ProcMesh") -> "DeviceMesh":
        """Returns the device mesh of these procs, and starts an engine if they have none."""
        if isinstance(mesh, DeviceMesh):
            return mesh
        if not isinstance(mesh, ProcMesh):
            raise TypeError(f"expected a mesh of procs, not {mesh!r}")
        mesh._require_running()
        return _view(TensorEngine.of(mesh._members, mesh._whole), mesh._shape)

    def _with_shape(self, shape: Shape) -> "DeviceMesh":
        return _view(self._engine, shape)

    def activate(self) -> Activation:
        """Makes torch create new tensors on this mesh."""
        return Activation(self)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._shape.labels)

    def rank(self, dims: Dims) -> "Tensor":
        """Returns an int64 scalar with each proc's index in `dims`, the last changing fastest."""
        return rank_tensor(self, self._checked_dims(dims))

    @property
    def ranks(self) -> dict[str, "Tensor"]:
        return {name: self.rank(name) for name in self.names}

    def process_group(self, dims: Dims) -> RemoteProcessGroup:
        """Returns, for remote functions, the group of the procs that differ only in `dims`."""
        return RemoteProcessGroup.of(self, self._checked_dims(dims) or self.names)

    def to_table(self) -> str:
        return table_of(self._shape)

    def exit(self) -> None:
        """Finishes what was issued, and frees every tensor of this engine. The procs stay."""
        if self._engine.close("this mesh's distributed tensors were ended by exit()"):
            for stopping in self._engine.stop_actors():
                stopping.get()

    def _checked_dims(self, dims: Dims) -> tuple[str, ...]:
        names = (dims,) if isinstance(dims, str) else tuple(dims)
        self.size(names)  # raises for an unknown dimension
        if len(set(names)) != len(names):
            raise ValueError(f"a dimension is repeated in {names}")
        return names

    def _contains(self, other: "DeviceMesh") -> bool:
        return other._engine is self._engine and other._ranks <= self._ranks

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ProcMesh):
            return self._engine.is_on(other._members) and other._shape == self._shape
        return self is other

    def __hash__(self) -> int:
        return self._id

    def __repr__(self) -> str:
        return f"DeviceMesh({self.extent}, from rank {self._shape.ndslice.offset})"


def _view(engine: TensorEngine, shape: Shape) -> DeviceMesh:
    return engine.meshes.get(shape) or engine.meshes.setdefault(shape, DeviceMesh(engine, shape))


class _NoMesh:
    """This is the class of `no_mesh`."""

    def activate(self) -> Activation:
        """Makes torch create local tensors again."""
        return Activation(None)


no_mesh = _NoMesh()
#: Monarch has this name in `monarch.mesh_controller`.
spawn_tensor_engine = DeviceMesh.of
