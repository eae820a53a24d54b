"""The process group that torch is given: its forming, its end and its identity."""

import os
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store

from monarch.distributed import _gpu
from monarch.distributed._collectives import Collectives
from monarch.distributed._engine import Engine
from monarch.distributed._rendezvous import Rendezvous


class ProcessGroupMonarch(Collectives):
    """Blocks until all `size` ranks have made theirs on the same store. Without one, it is alone.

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
        self._timeout, self._nccl_options = timeout, nccl_options
        self._name = self._description = ""
        self._form(HashStore() if store is None else store, rank, size)

    def _form(self, store: Store, rank: int, size: int) -> None:
        self._engine = engine = Engine(rank, size, self._timeout)  # from here, `abort` reaches it
        engine.form(Rendezvous(store, rank, size, self._timeout))
        self._store, self._rank, self._size = store, rank, size
        self._coalesced = None
        # NCCL never erases its keys, and would take those of an earlier group for its own.
        gpu_store = PrefixStore(f"monarch/gpu/{engine.forming}", store)
        self._gpu = _gpu.GpuGroup(
            engine.native, gpu_store, rank, size, self._timeout, self._nccl_options, engine.forming
        )
        self._close = weakref.finalize(self, _close, engine, self._gpu, os.getpid())

    def reform(self, store: Store, rank: int, size: int) -> None:
        """Leaves the group, and forms it again with whoever else does so on `store`."""
        self.shutdown()
        self._form(store, rank, size)

    def abort(self) -> None:
        """Ends every operation of the group, on every rank, with an error. Any thread."""
        self._engine.native.abort("aborted the group")
        self._close()

    def shutdown(self) -> None:
        self._close()

    def errored(self) -> Exception | None:
        """The failure that has ended the group, if this rank knows of one."""
        failure = self._engine.native.failure()
        return dist.DistBackendError(failure) if failure else None

    def routes(self) -> list[str]:
        """To each rank: "copy", "shared_memory" or "tls"."""
        return list(self._engine.routes)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        self._engine.native.set_timeout(timeout.total_seconds())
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
        return self if device.type == "cpu" else self._gpu.call("_get_backend", device)

    get_backend = _get_backend

    # What torch asks of the backend for the CPU.

    supports_coalescing = supports_shrinking = supports_splitting = supports_time_estimate = False

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False


def _close(engine: Engine, gpu: _gpu.GpuGroup, pid: int) -> None:
    if pid == os.getpid():
        gpu.close()
        engine.close()
