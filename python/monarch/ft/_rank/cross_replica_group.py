"""The process group between the same rank of all members."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from monarch._groups.actor_store import ActorStore
from monarch.distributed import ProcessGroupMonarch
from monarch.ft._protocol import Order
from monarch.ft._rank.supervisor_client import SupervisorClient


class CrossReplicaGroup:
    """Its waits have no time-out of their own: the coordinator's progress clock ends them."""

    def __init__(self, client: SupervisorClient, device: torch.device) -> None:
        self._client, self._device = client, device
        self._group = ProcessGroupMonarch(timeout=timedelta(days=365))
        self._scope = 0
        self._store: ActorStore | None = None  # torch does not keep it alive
        self._lock = threading.Lock()
        self._forming: threading.Thread | None = None
        self._error: RuntimeError | None = None
        client.on_abandon = self._abandon

    def enter(self, order: Order) -> None:
        """If the members have changed, they meet in the background."""
        if order.scope == self._scope:
            return
        if self._forming:
            self._forming.join()
        with self._lock:
            self._scope, self._error = order.scope, None
        self._forming = threading.Thread(target=self._form, args=[order], daemon=True)
        self._forming.start()

    def is_ready(self) -> bool:
        return not (self._error or (self._forming and self._forming.is_alive()))

    def add(self, tensor: torch.Tensor) -> Any:
        """Starts a sum in place, and returns its `Work`."""
        return self.group().allreduce([tensor], dist.AllreduceOptions())

    def group(self) -> ProcessGroupMonarch:
        """Waits until it has formed. Raises if it has failed."""
        if self._forming:
            self._forming.join()
        if error := self._error or self._group.errored():
            raise dist.DistBackendError(str(error))
        return self._group

    def abort(self) -> None:
        """Afterwards no operation touches its tensors."""
        self._group.abort()

    def _form(self, order: Order) -> None:
        store = ActorStore(self._client.store, order.scope)
        try:
            own = PrefixStore(str(self._client.rank), store)
            self._group.reform(own, order.position, order.members)
            if self._device.type != "cpu":  # NCCL connects in its first call, which blocks
                torch.cuda.set_device(self._device)
                self._group.allreduce([torch.zeros(1, device=self._device)]).wait()
        except RuntimeError as error:
            self._error = error
        self._store = store

    def _abandon(self, scope: int) -> None:
        with self._lock:
            if self._scope <= scope:
                self._group.abort()
