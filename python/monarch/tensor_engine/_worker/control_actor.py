"""`EngineControl` is the actor through which a proc's blocked streams can be reached."""

import torch.distributed as dist

from monarch._groups.store_actor import StoreActor
from monarch.actor import endpoint
from monarch.tensor_engine._worker.shared_state import SharedState

#: An engine uses only this scope of its store.
STORE_SCOPE = 0


class EngineControl(StoreActor):
    """This actor runs on each proc beside the streams, and answers while they are busy.

    The one on the first proc also serves the store through which the streams form their groups.
    """

    def __init__(self, engine_id: str) -> None:
        super().__init__("proc")
        self._engine_id = engine_id
        self._shared = SharedState.of(engine_id)

    @endpoint
    async def cancel_handoff(self, handoff_id: int) -> None:
        """Takes the place of a release message that could not be delivered."""
        self._shared.release_handoff(handoff_id, cancels_if_unclaimed=True)

    @endpoint
    async def abort(self, cause: str) -> None:
        """Ends every wait of this proc's streams, because the engine has failed."""
        self._close_scope(STORE_SCOPE)
        self._shared.abort(cause)

    async def __cleanup__(self, error: Exception | None) -> None:
        self._shared.abort("the distributed tensors have been stopped")
        default_group = self._shared.default_group
        if default_group is not None and default_group is dist.group.WORLD:
            dist.destroy_process_group()
        SharedState.forget(self._engine_id)
