"""`RemoteProcessGroup` is the script's handle to a process group for remote functions."""

from typing import TYPE_CHECKING, Any

from monarch.tensor_engine._arguments import OpaqueRef, reduce_handle
from monarch.tensor_engine._controller.instruction_queue import issue_state, new_id
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._controller.tasks import OPAQUE_OUTPUT, issue_task
from monarch.tensor_engine._worker.process_groups import form_user_group
from monarch.tensor_engine._worker.worker import make_task

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh


class RemoteProcessGroup:
    """A remote function that is passed this handle gets a group of `torch.distributed`."""

    def __init__(self, mesh: "DeviceMesh", dims: tuple[str, ...]) -> None:
        self.mesh = mesh
        self.dims = dims
        self._id = new_id()
        engine = mesh._engine
        task = make_task(form_user_group, self._id, mesh._id, dims, not engine.has_default_group)
        engine.has_default_group = True
        [self._ref] = issue_task(task, mesh, get_active_stream(), outputs=[OPAQUE_OUTPUT])

    @staticmethod
    def of(mesh: "DeviceMesh", dims: tuple[str, ...]) -> "RemoteProcessGroup":
        """Returns a cached group. Each stream has its own, as two threads cannot share one."""
        key = dims, get_active_stream(), issue_state.discard_count
        if key not in mesh._groups:
            mesh._groups[key] = RemoteProcessGroup(mesh, dims)
        return mesh._groups[key]

    def size(self) -> int:
        return self.mesh.size(self.dims)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return reduce_handle(self)


def group_ids_among(handles: list[Any]) -> list[int]:
    """Returns the groups that a call may use: those it is given, and those in its `OpaqueRef`s."""
    ids = set()
    for handle in handles:
        if isinstance(handle, RemoteProcessGroup):
            ids.add(handle._id)
        elif isinstance(handle, OpaqueRef):
            ids.update(handle._group_ids)
    return sorted(ids)
