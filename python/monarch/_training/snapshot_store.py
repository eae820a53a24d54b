"""This module has the actor that holds snapshots of a trainer's state on one host.

It has a proc of its own, so a snapshot outlives the ranks. It needs no torch, so that proc is small
and starts quickly. A snapshot has one *shard* for each rank: a run of memory with its tensors.
"""

import asyncio
import logging
import os
import time
import warnings
from typing import NamedTuple

from monarch._base.errors import UsageError
from monarch._base.memory import MemoryAddress, free_memory
from monarch._native import in_units
from monarch.actor import Actor, concurrent_endpoint
from monarch.rdma import RDMAAction, RDMABuffer, RDMATcpFallbackWarning
from monarch.rdma.shard_memory import ShardMemory

# Sizes are rounded up to this, so that a shard that has grown a little still fits its memory.
_GRAIN_BYTES = 1 << 16
_SLOWEST_BYTES_PER_S = 10 << 20


def transfer_timeout(size: int, patience: float) -> int:
    """Returns the seconds after which a read of so many bytes from a store has failed."""
    return int(patience) + 1 + size // _SLOWEST_BYTES_PER_S


def quiet_rdma() -> None:
    """The user has not asked for these transfers, and so is not told about each."""
    warnings.simplefilter("ignore", RDMATcpFallbackWarning)
    logging.getLogger("monarch.rdma").setLevel(logging.WARNING)


class StoreMemory(NamedTuple):
    """These are the bytes that are free on a store's host, and those that the store has taken."""

    free: int = 0
    held: int = 0


class SnapshotStore(Actor):
    """A `SnapshotStore` gives its host's ranks memory to write to, and copies other hosts' shards.

    It reuses the memory of the snapshot that it has dropped last, since new pages are slow.
    """

    def __init__(self) -> None:
        quiet_rdma()
        self._shards: dict[tuple[int, int], ShardMemory] = {}  # by snapshot and rank
        self._unused: dict[int, ShardMemory] = {}  # by rank
        self._changing = asyncio.Lock()
        #: Each is destroyed by its `fetch` if it is dropped meanwhile.
        self._being_filled: set[ShardMemory] = set()

    @concurrent_endpoint
    async def watch(self) -> None:
        """Never returns, so the call's error tells at once that this proc has ended."""
        await asyncio.Event().wait()

    @concurrent_endpoint
    async def ping(self) -> StoreMemory:
        held = (*self._shards.values(), *self._unused.values())
        return StoreMemory(free_memory(), sum(each.address.size for each in held))

    @concurrent_endpoint
    async def reserve(self, snapshot: int, rank: int, size: int) -> MemoryAddress:
        async with self._changing:
            return (await self._reserve(snapshot, rank, size)).address

    @concurrent_endpoint
    async def expose(self, snapshot: int, ranks: range) -> list[RDMABuffer]:
        return [self._shards[snapshot, rank].exposed() for rank in ranks]

    @concurrent_endpoint
    async def fetch(
        self, snapshot: int, ranks: range, source: "SnapshotStore", patience: float
    ) -> float:
        """Copies these ranks' shards here. Returns the seconds that all cores have spent on it."""
        buffers = await source.expose.call_one(snapshot, ranks)
        action, memories = RDMAAction(), set()
        is_whole = False
        try:
            async with self._changing:
                for rank, buffer in zip(ranks, buffers, strict=True):
                    memory = await self._reserve(snapshot, rank, buffer.size())
                    memories.add(memory)
                    action.read_remote(memory.view, buffer)
                self._being_filled |= memories
            began = time.process_time()
            await action.submit(timeout=transfer_timeout(sum(b.size() for b in buffers), patience))
            is_whole = True
            # The source works about as much as this end does.
            return 2 * (time.process_time() - began) / len(os.sched_getaffinity(0))
        finally:
            self._being_filled -= memories
            if not is_whole:
                self._shards = {k: each for k, each in self._shards.items() if each not in memories}
            for memory in memories.difference(self._shards.values()):
                await memory.destroy()

    @concurrent_endpoint
    async def drop(self, snapshot: int, kept: list[int]) -> None:
        """Drops this snapshot, and whatever is left of any earlier one that is not `kept`."""
        async with self._changing:
            keys = [key for key in self._shards if key[0] <= snapshot and key[0] not in kept]
            if not keys:
                return
            retired, self._unused = [*self._unused.values()], {}
            for key in keys:
                memory = self._shards.pop(key)
                is_idle = memory not in self._being_filled
                if is_idle and self._unused.setdefault(key[1], memory) is not memory:
                    retired.append(memory)
            for memory in retired:
                await memory.destroy()

    async def _reserve(self, snapshot: int, rank: int, size: int) -> ShardMemory:
        size = -(-size // _GRAIN_BYTES) * _GRAIN_BYTES
        memory = self._shards.pop((snapshot, rank), None) or self._unused.pop(rank, None)
        if memory is None or memory.address.size != size:
            if memory:
                await memory.destroy()
            if size > (free := free_memory()):
                raise UsageError(
                    f"{os.uname().nodename} has {in_units(free)} free, and the shard of rank "
                    f"{rank} needs {in_units(size)}"
                )
            memory = ShardMemory(size)
            await asyncio.to_thread(memory.allocate_pages)
        self._shards[snapshot, rank] = memory
        return memory
