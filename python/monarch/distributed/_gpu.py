"""Passes GPU tensors on to torch's NCCL or RCCL, whose fate is tied to the group's."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from monarch._native import Group

_WATCH_INTERVAL_S = 0.2


def is_available() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def make_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> tuple[str, Any]:
    """The type of device that it serves, and the backend. It waits for no other rank."""
    if not is_available():
        raise RuntimeError(
            'the backend "monarch" takes GPU tensors only where torch has NCCL or RCCL'
        )
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return "cuda", dist.ProcessGroupNCCL(store, rank, size, options)


class GpuGroup:
    def __init__(
        self, native: Group, store: dist.Store, rank: int, size: int, timeout: timedelta
    ) -> None:
        self._native = native
        device, self.backend = make_backend(store, rank, size, timeout)
        kind = dist.ProcessGroup.BackendType.NCCL
        self._device = torch.device(device)
        self._group = dist.ProcessGroup(store, rank, size)
        self._group._set_default_backend(kind)
        self._group._register_backend(self._device, kind, self.backend)
        self._batch_left = 0
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="monarch-gpu-watch", daemon=True)
        self._watcher.start()

    def forward(self, method: str, *arguments: Any) -> Any:
        if failure := self._native.failure():
            raise dist.DistBackendError(failure)
        work = getattr(self._group, method)(*arguments)
        if not self._batch_left:
            return work
        self._batch_left -= 1
        return None if self._batch_left else self._group._end_coalescing(self._device)

    def begin_batch(self, count: int) -> None:
        """NCCL must get crossing sends and receives together, or they wait for each other."""
        self._group._start_coalescing(self._device)
        self._batch_left = count

    def _watch(self) -> None:
        """NCCL itself would wait for a dead rank until its time-out."""
        while not self._native.fail_if_any_died():
            if self._closed.wait(_WATCH_INTERVAL_S):
                break
        self._group.abort() if self._native.failure() else self._group.shutdown()

    def close(self) -> None:
        self._closed.set()
        self._watcher.join()


def notice_batches() -> None:
    """`batch_isend_irecv` coalesces only for torch's own groups. This is the one call that it makes
    with the whole batch."""
    check = distributed_c10d._check_p2p_op_list

    def check_and_announce(operations: list[Any]) -> None:
        check(operations)
        group = operations[0].group or dist.group.WORLD
        if hasattr(group, "_gpu_group") and not any(each.tensor.is_cpu for each in operations):
            group._gpu_group().begin_batch(len(operations))

    vars(distributed_c10d)["_check_p2p_op_list"] = check_and_announce
