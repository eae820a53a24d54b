"""This module has the memory in which a store's proc keeps one shard. It is not a public API."""

from monarch._base.memory import SharedMemory
from monarch.rdma._buffer import RDMABuffer


class ShardMemory(SharedMemory):
    """This is shared memory that other hosts can read too."""

    _buffer: RDMABuffer | None = None

    def exposed(self) -> RDMABuffer:
        """Returns a buffer from which other hosts can read it."""
        if self._buffer is None:
            self._buffer = RDMABuffer(self.view.toreadonly())
        return self._buffer

    async def destroy(self) -> None:
        if self._buffer:
            await self._buffer.drop()
        self.free()
