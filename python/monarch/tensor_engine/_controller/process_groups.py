"""Process groups for remote functions, in which one rank's failure leaves no other waiting."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from monarch.tensor_engine._arguments import OpaqueRef, placeholder
from monarch.tensor_engine._controller.engine import Holds, numbers
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.streams import get_active_stream
from monarch.tensor_engine._controller.tasks import add_task
from monarch.tensor_engine._worker.worker import Job, always


class RemoteProcessGroup:
    """It becomes a group of `torch.distributed` when it is passed to a remote function."""

    def __init__(self, mesh: DeviceMesh, dims: tuple[str, ...]) -> None:
        self.mesh, self.dims, self._id = mesh, dims, next(numbers)
        engine, stream = mesh._engine, get_active_stream()
        task = _form, self._id, mesh._id, dims, not engine.has_default_group
        engine.has_default_group = True
        [self._ref] = add_task(task, mesh, stream, outputs=[(None, -1)])

    @staticmethod
    def of(mesh: DeviceMesh, dims: tuple[str, ...]) -> "RemoteProcessGroup":
        """Each stream has its own, as two threads cannot share one."""
        key = dims, get_active_stream(), Holds.discards
        if key not in mesh._groups:
            mesh._groups[key] = RemoteProcessGroup(mesh, dims)
        return mesh._groups[key]

    def size(self) -> int:
        return self.mesh.size(self.dims)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return placeholder(self)


@always
def _form(job: Job, key: int, mesh: int, dims: tuple[str, ...], is_first: bool) -> Any:
    worker = job.worker
    if is_first and not dist.is_initialized():  # so that `src` and `dst` are the engine's ranks
        store = PrefixStore("default", worker.store)
        dist.init_process_group(
            "monarch", store=store, rank=worker.rank, world_size=len(worker.procs)
        )
        worker.share.default_group = dist.group.WORLD
    if not job.is_own:
        return None
    members = worker.peers(mesh, dims)
    worker.user_groups[key] = [worker.form(f"user{key}", members), members, 0]
    return [worker.user_groups[key][0]]


def groups_among(parts: list[Any]) -> list[int]:
    """Also those that went into the making of an `OpaqueRef`, which may hold them."""
    own = {part._id for part in parts if isinstance(part, RemoteProcessGroup)}
    return sorted(own.union(*(part._groups for part in parts if isinstance(part, OpaqueRef))))


@contextlib.contextmanager
def guarding(job: Job, keys: list[int]) -> Iterator[None]:
    """A rank that fails, or skips the call, aborts the groups. Afterwards all form them again."""
    worker, is_well = job.worker, False
    try:
        yield
        is_well = job.cause is None
    finally:
        for key in [] if is_well else keys:
            worker.user_groups[key][0].abort()
        for key in keys:
            group, members, formings = entry = worker.user_groups[key]
            failures = torch.tensor([int(not is_well)])
            worker.group(members).allreduce([failures]).wait()
            if failures.item():
                entry[2] = formings + 1
                store = PrefixStore(f"again/{key}/{members[0]}/{formings}", worker.store)
                group.reform(store, members.index(worker.rank), len(members))
