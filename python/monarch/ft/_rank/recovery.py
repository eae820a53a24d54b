"""This module carries a member's state and gradient sums to a replica that heals."""

import warnings

from monarch import rdma
from monarch._groups.store_actor import store_answer
from monarch._native import ALL_STEPS
from monarch._training.tensor_tree import PackedTree, new_block
from monarch.ft._rank.state.replicated import Snapshot
from monarch.ft._rank.supervisor_client import SupervisorClient

_STATE = -1  # the number under which the state is published, in the place of a step
# A transfer needs no time-out, because the coordinator's progress clock bounds it.
_TIMEOUT_S = 365 * 24 * 3600


class RecoveryTransport:
    """A `RecoveryTransport` publishes one rank's data as RDMA buffers, or fetches another's.

    The buffers' handles go through the supervisor's store. The member runs no code for a read, so
    it goes on training.
    """

    def __init__(self, client: SupervisorClient) -> None:
        self._client = client
        self._scope = 0
        self._published: dict[int, list[rdma.RDMABuffer]] = {}

    @property
    def is_open(self) -> bool:
        return self._scope != 0

    def open(self, scope: int, state: Snapshot) -> None:
        """Publishes the state in that scope of the store, in which the sums will follow."""
        self._scope = scope
        self.publish(_STATE, state)

    def publish(self, step: int, entry: Snapshot) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rdma.RDMATcpFallbackWarning)
            handles = {n: (each.skeleton, rdma.RDMABuffer(each.block)) for n, each in entry.items()}
        self._published[step] = [buffer for _, buffer in handles.values()]
        self._client.supervisor.set_key.broadcast(self._scope, self._key(step), handles)

    def release(self, before: int) -> None:
        """Drops the state and the sums of the earlier steps. `ALL_STEPS` ends the publishing."""
        for step in [step for step in self._published if step < before]:
            for buffer in self._published.pop(step):
                buffer.drop()
        if before == ALL_STEPS:
            self._scope = 0

    def fetch(self, scope: int, step: int = _STATE) -> Snapshot:
        """Reads the state, or the sums of a step.

        Raises `ScopeClosed` or `RDMATransferError` if the member has gone.
        """
        with self._client.waiting():
            call = self._client.supervisor.get_keys.call_one(scope, [self._key(step)])
            (handles,) = store_answer(call)
        entry = {}
        action = rdma.RDMAAction()
        for name, (skeleton, buffer) in handles.items():
            entry[name] = PackedTree(skeleton, new_block(buffer.size()))
            action.read_remote(entry[name].block, buffer)
        if entry:
            action.submit(timeout=_TIMEOUT_S).get()
        return entry

    def _key(self, step: int) -> str:
        return f"{self._client.rank}/{step}"
