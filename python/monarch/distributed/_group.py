"""This module has the process group that torch is given, and says how it forms and ends."""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import PrefixStore, Store

from monarch._torch.c10d import backend_of
from monarch.distributed import _gpu
from monarch.distributed._collectives import Collectives
from monarch.distributed._cpu import CpuGroup
from monarch.distributed._rendezvous import Rendezvous


class ProcessGroupMonarch(Collectives):
    """A `ProcessGroupMonarch` is one rank's process group of the backend "monarch".

    Making one blocks until all `size` ranks have made theirs on the same store. Without a store, it
    is a group of one.

    `nccl_options` are `ProcessGroupNCCL.Options`, for the tensors that are on a GPU.
    """

    def __init__(
        self,
        store: Store | None = None,
        rank: int = 0,
        size: int = 1,
        timeout: timedelta = timedelta(minutes=30),
        *,
        nccl_options: Any = None,
    ) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]  # the stub lacks this form
        self._timeout = timeout
        self._nccl_options = nccl_options
        self._name = self._description = ""
        self._form(HashStore() if store is None else store, rank, size)

    def _form(self, store: Store, rank: int, size: int) -> None:
        self._cpu = cpu = CpuGroup(rank, size, self._timeout)  # from here, `abort` reaches it
        cpu.form(Rendezvous(store, rank, size, self._timeout))
        self._store = store
        self._rank = rank
        self._size = size
        self._coalesced = None
        # NCCL never erases its keys, and would take those of an earlier group for its own.
        gpu_store = PrefixStore(f"monarch/gpu/{cpu.unique_name}", store)
        self._gpu = _gpu.GpuGroup(
            cpu.native, gpu_store, rank, size, self._timeout, self._nccl_options, cpu.unique_name
        )
        self._close = weakref.finalize(self, _close, cpu, self._gpu, os.getpid())

    def reform(self, store: Store, rank: int, size: int) -> None:
        """Leaves the group, and forms it again with whoever else does so on `store`."""
        self.shutdown()
        self._form(store, rank, size)

    def abort(self) -> None:
        """Ends every operation of the group, on every rank, with an error. Any thread."""
        self._abort("aborted the group")

    def _abort(self, reason: str) -> None:
        """The ranks' errors give `reason` after the name of this rank."""
        self._cpu.native.abort(reason)
        self._close()

    def shutdown(self) -> None:
        self._close()

    def errored(self) -> Exception | None:
        """Returns the failure that has ended the group, if this rank knows of one."""
        failure = self._cpu.native.failure()
        return dist.DistBackendError(failure) if failure else None

    def _lost_peer(self) -> int | None:
        """Returns the rank whose death or broken link this rank has seen as the group's failure."""
        return self._cpu.native.lost_peer()

    def routes(self) -> list[str]:
        """Returns the route to each rank: "copy", "shared_memory" or "tls"."""
        return list(self._cpu.routes)

    def _skip_resize_guard(self) -> None:
        """Saves time in a group whose callers never resize a storage that an operation is using.

        It holds until the group forms again.
        """
        self._cpu.may_be_resized = False

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._cpu.native.set_timeout(timeout.total_seconds())
        self._gpu.set_timeout(timeout)

    # Torch's C++ calls the methods in camel case. Its own versions of all of these would answer
    # for the first forming only, or ask a backend, of which a group written in Python has none.

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    getRank, getSize = rank, size

    def get_group_store(self) -> Store:
        return self._store

    def getBackendName(self) -> str:
        return "monarch"

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        kinds = ["cpu", "cuda"] if _gpu.is_available() else ["cpu"]
        return [torch.device(kind) for kind in kinds]

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "cpu" else self._gpu.call(backend_of, device)

    get_backend = _get_backend

    # Torch asks these of the backend for the CPU, which is this object too.

    supports_coalescing = supports_shrinking = supports_splitting = supports_time_estimate = False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


def _close(cpu: CpuGroup, gpu: _gpu.GpuGroup, pid: int) -> None:
    if pid == os.getpid():  # a forked child must leave its parent's group alone
        gpu.close()
        cpu.close()
