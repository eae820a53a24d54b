"""How a member's state and sums reach a replica that heals. The member runs no code for a read."""

import warnings

from monarch import rdma
from monarch._native import ALL_STEPS
from monarch._training.tensor_tree import Packed, new_block
from monarch.ft._rank.state.replicated import Snapshot
from monarch.ft._rank.supervisor_client import SupervisorClient

_STATE = -1  # in the place of a step
# The progress clock bounds a transfer.
_TIMEOUT_S = 365 * 24 * 3600


class RecoveryTransport:
    def __init__(self, client: SupervisorClient) -> None:
        self._client = client
        self._scope = 0
        self._kept: dict[int, list[rdma.RDMABuffer]] = {}

    @property
    def is_open(self) -> bool:
        return self._scope != 0

    def open(self, scope: int, state: Snapshot) -> None:
        self._scope = scope
        self.publish(_STATE, state)

    def publish(self, step: int, entry: Snapshot) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rdma.RDMATcpFallbackWarning)
            handles = {n: (each.skeleton, rdma.RDMABuffer(each.block)) for n, each in entry.items()}
        self._kept[step] = [buffer for _, buffer in handles.values()]
        self._client.post(self._scope, f"{self._client.rank}/{step}", handles)

    def release(self, before: int) -> None:
        for step in [step for step in self._kept if step < before]:
            for buffer in self._kept.pop(step):
                buffer.drop()
        if before == ALL_STEPS:
            self._scope = 0

    def fetch(self, scope: int, step: int = _STATE) -> Snapshot:
        """Raises `Closed` or `RDMATransferError` if the member has gone."""
        with self._client.waiting():
            (handles,) = self._client.store("get", scope, [f"{self._client.rank}/{step}"])
        entry, action = {}, rdma.RDMAAction()
        for name, (skeleton, buffer) in handles.items():
            entry[name] = Packed(skeleton, new_block(buffer.size()))
            action.read_remote(entry[name].block, buffer)
        if entry:
            action.submit(timeout=_TIMEOUT_S).get()
        return entry
