"""This module holds the actor that keeps a store's versions on one host."""

import asyncio
import hashlib
import itertools
import logging
import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from monarch._base.memory import MemoryAddress
from monarch._native import shard_block_bytes
from monarch.actor import Actor, ActorError, SupervisionError, concurrent_endpoint
from monarch.rdma._buffer import RDMAAction, RDMABuffer
from monarch.rdma._service import RDMATcpFallbackWarning, RDMATransferError
from monarch.rdma._weights.protocol import (
    Participant,
    PublishedShard,
    PublishGrant,
    PullGrant,
    RetainedVersions,
    ShardReport,
)
from monarch.rdma.shard_memory import ShardMemory

if TYPE_CHECKING:
    from monarch.rdma._weights.registry import VersionRegistry

_WATCH_INTERVAL_S = 0.2  # how soon the memory of a dead client is freed
# A transfer may take a minute, plus the time that it needs at the slowest rate.
_TIMEOUT_S = 60
_SLOWEST_BYTES_PER_S = 10 << 20
_ALL_BLOCKS = -1


@dataclass
class _CachedShard:
    """This is the host's copy of a shard, of which some blocks may be missing."""

    memory: ShardMemory
    blocks: int  # as little-endian bytes, one for each block, which is 1 if the block is here
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _Operation:
    """An operation is a client's publish or pull that is under way."""

    pid: int
    version: int = 0  # of a pull
    shards: list[PublishedShard] = field(default_factory=list)
    is_pinned: bool = False  # at the registry
    is_busy: bool = False  # an endpoint is using it, so its client's death must not end it yet
    memory: ShardMemory | None = None  # of a publish, until a version owns it


class HostCache(Actor):
    """A host cache holds a store's shards on one host, and fetches those that its readers lack.

    The host's procs map its memory, so a publish and a pull are one copy each. It has a proc of its
    own, so a version outlives the proc that published it.
    """

    def __init__(self, cache_id: int, registry: "VersionRegistry") -> None:
        warnings.simplefilter("ignore", RDMATcpFallbackWarning)
        logging.getLogger("monarch.rdma").setLevel(logging.WARNING)
        self._id = cache_id
        self._registry = registry
        self._operation_ids = itertools.count(1)
        self._cached: dict[tuple[int, int], _CachedShard] = {}  # by cache id and publish id
        self._versions: dict[int, set[PublishedShard]] = defaultdict(set)
        # The memory of one retired version is kept for the next, since new pages are slow.
        self._spares: list[ShardMemory] = []
        self._operations: dict[int, _Operation] = {}
        self._groups: dict[int, set[str]] = defaultdict(set)  # by the pid of a rank
        self._retained = RetainedVersions(0, [])
        self._destroying: set[asyncio.Task[None]] = set()

    @concurrent_endpoint
    async def watch(self) -> None:
        """Ends the operations of clients that have died.

        It never returns, so the call's error tells the registry that this proc has ended.
        """
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_S)
            pids = {operation.pid for operation in self._operations.values()} | self._groups.keys()
            for pid in pids:
                if not os.path.exists(f"/proc/{pid}"):
                    self._forget_client(pid)

    def _forget_client(self, pid: int) -> None:
        if groups := self._groups.pop(pid, None):
            self._registry.abort_groups.broadcast(groups)
        for operation_id, operation in list(self._operations.items()):
            if operation.pid == pid and not operation.is_busy:
                self._end(operation_id)

    @concurrent_endpoint
    async def begin_publish(self, pid: int, size: int, participant: Participant) -> PublishGrant:
        self._note_group(pid, participant)
        operation_id = next(self._operation_ids)
        memory = self._allocate(size)
        self._operations[operation_id] = _Operation(pid, memory=memory)
        return PublishGrant(operation_id, memory.address)

    @concurrent_endpoint
    async def commit(self, operation_id: int, report: ShardReport, participant: Participant) -> int:
        """Adds the shard that has been written to a version, and returns that when it is whole."""
        operation = self._operations[operation_id]
        assert operation.memory
        shard = PublishedShard(
            report.layout_digest, operation.memory.address.size, self._id, operation_id
        )
        self._cached[_key(shard)] = _CachedShard(operation.memory, _ALL_BLOCKS)
        operation.is_busy = True
        try:
            version, shards, retained = await self._registry.commit.call_one(
                shard, report, participant
            )
            if shard in shards:  # it is not if the version had been published before
                self._versions[version].update(shards)
                operation.memory = None
            if retained.newest > self._retained.newest:
                self._retained = retained
            return version
        finally:
            if operation.memory:
                del self._cached[_key(shard)]
            self._end(operation_id)

    @concurrent_endpoint
    async def begin_pull(self, pid: int, participant: Participant) -> PullGrant:
        self._note_group(pid, participant)
        version, shards = await self._registry.acquire.call_one(self._id, participant)
        operation_id = next(self._operation_ids)
        self._operations[operation_id] = _Operation(pid, version, shards, is_pinned=True)
        self._versions[version].update(shards)
        addresses = [
            self._cached[_key(shard)].memory.address if shard.cache_id == self._id else None
            for shard in shards
        ]
        if all(addresses):  # then no other host needs to keep the version for this pull
            self._unpin(self._operations[operation_id])
        return PullGrant(operation_id, version, shards, addresses)

    @concurrent_endpoint
    async def fetch(self, operation_id: int, masks: dict[int, bytes]) -> dict[int, MemoryAddress]:
        """Brings blocks of some shards to this host. A mask has a 1 for each block to bring."""
        operation = self._operations[operation_id]
        operation.is_busy = True
        fetches = (
            self._fetch(operation.version, index, operation.shards[index], mask)
            for index, mask in masks.items()
        )
        outcomes = await asyncio.gather(*fetches, return_exceptions=True)
        operation.is_busy = False
        self._unpin(operation)
        addresses = {}
        for index, outcome in zip(masks, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                raise outcome
            addresses[index] = outcome
        return addresses

    async def _fetch(
        self, version: int, index: int, shard: PublishedShard, mask: bytes
    ) -> MemoryAddress:
        if _key(shard) not in self._cached:
            self._cached[_key(shard)] = _CachedShard(self._allocate(shard.size), 0)
        cached = self._cached[_key(shard)]
        async with cached.fetching:
            missing = int.from_bytes(mask, "little") & ~cached.blocks
            if missing:
                missing_mask = missing.to_bytes(len(mask), "little")
                await self._read(version, index, shard, cached.memory, missing_mask)
                cached.blocks |= missing
        return cached.memory.address

    async def _read(
        self, version: int, index: int, shard: PublishedShard, memory: ShardMemory, mask: bytes
    ) -> None:
        """Reads the blocks from the hosts that the registry names, until one of them succeeds."""
        part = hashlib.sha1(mask).hexdigest()
        block = shard_block_bytes(shard.size)
        runs = [(run.start() * block, run.end() * block) for run in re.finditer(b"\x01+", mask)]
        timeout_s = _TIMEOUT_S + mask.count(1) * block // _SLOWEST_BYTES_PER_S
        tried: list[int] = []
        cause = "its host was lost"
        while source := await self._registry.source.call_one(version, index, part, self._id, tried):
            source_id, source_cache = source
            tried.append(source_id)
            try:
                buffer = await source_cache.expose.call_one(shard, mask)
                action = RDMAAction()
                for first, end in runs:
                    action.read_remote(memory.view[first:end], buffer, offset=first)
                return await action.submit(timeout=timeout_s)
            except (ActorError, SupervisionError, RDMATransferError) as error:
                cause = str(getattr(error, "exception", error))
        raise RuntimeError(f"no host can give version {version} any more: {cause}")

    @concurrent_endpoint
    async def expose(self, shard: PublishedShard, mask: bytes) -> RDMABuffer:
        """Gives another host cache a buffer of the shard, once these blocks are here."""
        cached = self._cached[_key(shard)]
        wanted = int.from_bytes(mask, "little")
        if wanted & ~cached.blocks:
            async with cached.fetching:
                if wanted & ~cached.blocks:
                    raise RuntimeError("the host that was to pass it on could not get it")
        return cached.memory.exposed()

    @concurrent_endpoint
    async def end(self, operation_id: int) -> None:
        self._end(operation_id)

    @concurrent_endpoint
    async def retain_only(self, retained: RetainedVersions) -> None:
        if retained.newest >= self._retained.newest:
            self._retained = retained
            self._free_old_versions()

    def _note_group(self, pid: int, participant: Participant) -> None:
        if participant.group_size > 1:
            self._groups[pid].add(participant.group)

    def _unpin(self, operation: _Operation) -> None:
        if operation.is_pinned:
            operation.is_pinned = False
            self._registry.release.broadcast(self._id, operation.version)

    def _end(self, operation_id: int) -> None:
        if operation := self._operations.pop(operation_id, None):
            self._unpin(operation)
            if operation.memory:
                self._destroy(self._spares)
                self._spares = [operation.memory]
            self._free_old_versions()

    def _allocate(self, size: int) -> ShardMemory:
        for spare in self._spares:
            if spare.address.size == size:
                self._spares.remove(spare)
                return spare
        self._destroy(self._spares)
        return ShardMemory(size)

    def _free_old_versions(self) -> None:
        operations = self._operations.values()
        kept = {*self._retained.versions, *(operation.version for operation in operations)}
        for version in list(self._versions):
            if version >= self._retained.newest or version in kept:
                continue
            shards = self._versions[version]
            if any(s.cache_id == self._id and s.publish_id in self._operations for s in shards):
                continue  # its publisher has yet to hear that it is whole
            del self._versions[version]
            keys = [key for key in map(_key, shards) if key in self._cached]
            memories = [self._cached.pop(key).memory for key in keys]
            if any(operation.memory and not operation.is_busy for operation in operations):
                self._destroy(memories)  # the next version is being written to other memory
            elif memories:
                self._destroy(self._spares)
                self._spares = memories

    def _destroy(self, memories: list[ShardMemory]) -> None:
        """Empties the list, and frees its memory in the background."""
        while memories:
            task = asyncio.create_task(memories.pop().destroy())
            self._destroying.add(task)
            task.add_done_callback(self._destroying.discard)

    async def __cleanup__(self, error: Exception | None) -> None:
        if not self._operations:  # otherwise a client may be in the middle of a copy
            self._destroy(self._spares + [cached.memory for cached in self._cached.values()])
            await asyncio.gather(*self._destroying)

    def _handle_undeliverable_message(self, message: object) -> bool:
        return True


def _key(shard: PublishedShard) -> tuple[int, int]:
    return shard.cache_id, shard.publish_id
