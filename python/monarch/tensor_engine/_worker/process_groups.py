"""This module forms the process groups of remote functions, and repairs them after a failure."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore

from monarch._groups.groups import any_rank
from monarch.tensor_engine._worker.worker import TaskContext, TaskResult, unconditional


@unconditional
def form_user_group(
    context: TaskContext, group_id: int, mesh_id: int, dims: tuple[str, ...], is_first: bool
) -> TaskResult:
    """With an engine's first group, all its procs also form torch's default group."""
    worker = context.worker
    if is_first and not dist.is_initialized():  # so that `src` and `dst` are the engine's ranks
        store = PrefixStore("default", worker.store)
        dist.init_process_group(
            "monarch", store=store, rank=worker.rank, world_size=len(worker.procs)
        )
        worker.shared.default_group = dist.group.WORLD
    if not context.is_member:
        return None
    return [worker.groups().form(_name(group_id), worker.peers(mesh_id, dims))]


@contextlib.contextmanager
def repairing_groups(context: TaskContext, group_ids: list[int]) -> Iterator[None]:
    """Surrounds a remote function, so that one rank's failure leaves no other waiting.

    A rank that raises, or that skips the call after a fault, aborts the groups. The members of each
    then agree on whether any of them did, and if so form the group again.
    """
    worker = context.worker
    has_failed = True
    try:
        yield
        has_failed = context.fault is not None
    finally:
        names = [_name(group_id) for group_id in group_ids]
        if has_failed and names:
            worker.groups().abort(names)
        for name in names:
            members = tuple(worker.groups().members(name))
            if any_rank(worker.group(members), has_failed):
                worker.groups().reform(name)


def _name(group_id: int) -> str:
    return f"user{group_id}"
