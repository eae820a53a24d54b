"""This module has the process group in which replicas sum their gradients."""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from monarch._groups.store_client import ActorStore
from monarch._native import Order
from monarch._training.tensor_tree import PackedTree, new_block
from monarch.distributed import ProcessGroupMonarch
from monarch.ft._rank.supervisor_client import SupervisorClient


class CrossReplicaGroup:
    """A `CrossReplicaGroup` joins the ranks of the same number in all member replicas.

    When the members change, the coordinator abandons their scope, which aborts the group. The next
    order names a new scope, in which the group forms again. Its waits have no time-out of their
    own: the coordinator's progress clock ends them.
    """

    def __init__(self, client: SupervisorClient, device: torch.device) -> None:
        self._client = client
        self._device = device
        self._group = ProcessGroupMonarch(timeout=timedelta(days=365))
        self._scope = 0
        self._lock = threading.Lock()
        self._forming: threading.Thread | None = None
        self._forming_error: RuntimeError | None = None
        client.on_abandon = self._abandon

    def enter(self, order: Order) -> None:
        """Begins to form the group again in the background, if the order has a new scope."""
        if order.scope == self._scope:
            return
        if self._forming:
            self._forming.join()
        with self._lock:
            self._scope = order.scope
            self._forming_error = None
        self._forming = threading.Thread(target=self._reform, args=[order], daemon=True)
        self._forming.start()

    def is_ready(self) -> bool:
        """Returns whether the group has formed, so that `start_sum` would not block."""
        return not (self._forming_error or (self._forming and self._forming.is_alive()))

    def start_sum(self, tensor: torch.Tensor) -> dist.Work:
        """Starts an all-reduce in place."""
        return self.group().allreduce([tensor], dist.AllreduceOptions())

    def broadcast(self, value: Any, source: int) -> Any:
        """Returns the value of the member at that position, with its tensors on the CPU."""
        group = self.group()
        is_source = group.rank() == source
        options = dist.BroadcastOptions()
        options.rootRank = source
        packed = PackedTree.of(value if is_source else None)
        skeleton = torch.frombuffer(bytearray(packed.skeleton), dtype=torch.uint8)
        block = packed.block
        sizes = torch.tensor([len(skeleton), len(block)], device="cpu")
        group.broadcast([sizes], options).wait()
        if not is_source:
            skeleton, block = map(new_block, sizes.tolist())
        for work in [group.broadcast([each], options) for each in (skeleton, block)]:
            work.wait()
        return PackedTree(skeleton.numpy().tobytes(), block).open()

    def group(self) -> ProcessGroupMonarch:
        """Waits until the group has formed. Raises `DistBackendError` if it has failed."""
        if self._forming:
            self._forming.join()
        if error := self._forming_error or self._group.errored():
            raise dist.DistBackendError(str(error))
        return self._group

    def lost_peer(self) -> int | None:
        """If the group has failed because this rank lost another member, returns its position."""
        return self._group._lost_peer()

    def abort(self) -> None:
        """Ends the group's operations, so that none touches its tensors afterwards."""
        self._group.abort()

    def _reform(self, order: Order) -> None:
        store = ActorStore(self._client.supervisor, order.scope, prefix=f"{self._client.rank}/")
        try:
            self._group.reform(store, order.position, order.members)
            if self._device.type != "cpu":  # NCCL connects in its first call, which blocks
                torch.cuda.set_device(self._device)
                self._group.allreduce([torch.zeros(1, device=self._device)]).wait()
        except RuntimeError as error:
            self._forming_error = error

    def _abandon(self, scope: int) -> None:
        with self._lock:
            if self._scope <= scope:
                self._group.abort()
