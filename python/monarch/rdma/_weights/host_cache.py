"""The actor that holds a store's memory on one host, and fetches from other hosts what it lacks."""

import asyncio
import hashlib
import itertools
import logging
import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monarch.actor import Actor, ActorError, SupervisionError, concurrent_endpoint
from monarch.rdma._buffer import RDMAAction, RDMABuffer
from monarch.rdma._service import RDMATcpFallbackWarning, RDMATransferError
from monarch.rdma._weights.layout import Team, block_bytes
from monarch.rdma._weights.registry import Manifest, Needed, Shard
from monarch.rdma._weights.slabs import Address, Slab

_WATCH_S = 0.2  # how soon a dead user's memory is freed
# A transfer gets a minute, and a second for each so many bytes.
_TIMEOUT_S, _SLOWEST_BYTES_PER_S = 60, 10 << 20


class Offer(NamedTuple):
    lease: int
    version: int
    shards: list[Shard]
    addresses: list[Address | None]  # of those that were published on this host


@dataclass
class _Copy:
    """Of a shard."""

    slab: Slab
    blocks: int  # a byte for each, which is 1 if it is here. -1 for all
    fetching: asyncio.Lock = field(default_factory=asyncio.Lock)


@dataclass
class _Lease:
    """A publish or a pull that is under way."""

    pid: int
    version: int = 0  # of a pull
    shards: list[Shard] = field(default_factory=list)
    is_pinned: bool = False  # at the registrar
    is_busy: bool = False  # in a call of ours, which its user's death does not end
    slab: Slab | None = None  # of a publish


class HostCache(Actor):
    def __init__(self, number: int, registrar: Any) -> None:
        warnings.simplefilter("ignore", RDMATcpFallbackWarning)
        logging.getLogger("monarch.rdma").setLevel(logging.WARNING)
        self._number, self._registrar, self._numbers = number, registrar, itertools.count(1)
        self._copies: dict[tuple[int, int], _Copy] = {}  # by the depot and slab of the original
        self._versions: dict[int, set[Shard]] = defaultdict(set)
        self._spares: list[Slab] = []  # those of one retired version: new pages are slow
        self._leases: dict[int, _Lease] = {}
        self._teams: dict[int, set[str]] = defaultdict(set)  # by pid
        self._needed = Needed(0, [])
        self._chores: set[asyncio.Task[None]] = set()

    @concurrent_endpoint
    async def watch(self) -> None:
        """It never returns, so its error tells the registrar of this proc's end."""
        while True:
            await asyncio.sleep(_WATCH_S)
            pids = {lease.pid for lease in self._leases.values()} | self._teams.keys()
            for pid in (each for each in pids if not os.path.exists(f"/proc/{each}")):
                if teams := self._teams.pop(pid, None):
                    self._registrar.disband.broadcast(teams)
                for number, lease in list(self._leases.items()):
                    if lease.pid == pid and not lease.is_busy:
                        self._end(number)

    @concurrent_endpoint
    async def begin_publish(self, pid: int, size: int, team: Team) -> tuple[int, Address]:
        self._note(pid, team)
        self._leases[number := next(self._numbers)] = _Lease(pid, slab=(slab := self._slab(size)))
        return number, slab.address

    @concurrent_endpoint
    async def commit(self, number: int, manifest: Manifest, team: Team) -> int:
        lease = self._leases[number]
        assert lease.slab
        shard = Shard(manifest.digest, lease.slab.address.size, self._number, number)
        self._copies[self._number, number], lease.is_busy = _Copy(lease.slab, -1), True
        try:
            newest, shards, needed = await self._registrar.commit.call_one(shard, manifest, team)
            if shard in shards:
                self._versions[newest].update(shards)
                lease.slab = None
            self._needed = max(self._needed, needed, key=lambda each: each.newest)
            return int(newest)
        finally:
            if lease.slab:
                del self._copies[self._number, number]
            self._end(number)

    @concurrent_endpoint
    async def begin_pull(self, pid: int, team: Team) -> Offer:
        self._note(pid, team)
        version, shards = await self._registrar.acquire.call_one(self._number, team)
        self._leases[number := next(self._numbers)] = _Lease(pid, version, shards, is_pinned=True)
        self._versions[version].update(shards)
        own = [
            self._copies[s.depot, s.slab].slab.address if s.depot == self._number else None
            for s in shards
        ]
        if all(own):
            self._unpin(self._leases[number])
        return Offer(number, version, shards, own)

    @concurrent_endpoint
    async def fetch(self, number: int, wanted: dict[int, bytes]) -> dict[int, Address]:
        """`wanted` has a byte for each block of some shards."""
        lease = self._leases[number]
        lease.is_busy = True
        work = (
            self._fetch(lease.version, index, lease.shards[index], mask)
            for index, mask in wanted.items()
        )
        outcomes = await asyncio.gather(*work, return_exceptions=True)
        lease.is_busy = False
        self._unpin(lease)
        for error in (each for each in outcomes if isinstance(each, BaseException)):
            raise error
        return dict(zip(wanted, outcomes, strict=True))  # type: ignore[arg-type]

    async def _fetch(self, version: int, index: int, shard: Shard, mask: bytes) -> Address:
        key = shard.depot, shard.slab
        copy = self._copies[key] = self._copies.get(key) or _Copy(self._slab(shard.size), 0)
        async with copy.fetching:
            missing = int.from_bytes(mask, "little") & ~copy.blocks
            if missing:
                await self._read(
                    version, index, shard, copy.slab, missing.to_bytes(len(mask), "little")
                )
                copy.blocks |= missing
        return copy.slab.address

    async def _read(self, version: int, index: int, shard: Shard, slab: Slab, mask: bytes) -> None:
        part, block = hashlib.sha1(mask).hexdigest(), block_bytes(shard.size)
        failed: list[int] = []
        runs = [(run.start() * block, run.end() * block) for run in re.finditer(b"\x01+", mask)]
        timeout_s = _TIMEOUT_S + mask.count(1) * block // _SLOWEST_BYTES_PER_S
        cause = "its host was lost"
        while source := await self._registrar.source.call_one(
            version, index, part, self._number, failed
        ):
            failed.append(source[0])
            try:
                buffer, action = await source[1].expose.call_one(shard, mask), RDMAAction()
                for first, end in runs:
                    action.read_remote(slab.memory[first:end], buffer, offset=first)
                return await action.submit(timeout=timeout_s)
            except (ActorError, SupervisionError, RDMATransferError) as error:
                cause = str(getattr(error, "exception", error))
        raise RuntimeError(f"no host can give version {version} any more: {cause}")

    @concurrent_endpoint
    async def expose(self, shard: Shard, mask: bytes) -> RDMABuffer:
        """For another depot, once these blocks are here."""
        copy, wanted = self._copies[shard.depot, shard.slab], int.from_bytes(mask, "little")
        if wanted & ~copy.blocks:
            async with copy.fetching:
                if wanted & ~copy.blocks:
                    raise RuntimeError("the host that was to pass it on could not get it")
        return copy.slab.exposed()

    @concurrent_endpoint
    async def end(self, number: int) -> None:
        self._end(number)

    @concurrent_endpoint
    async def retire(self, needed: Needed) -> None:
        if needed.newest >= self._needed.newest:
            self._needed = needed
            self._tidy()

    def _note(self, pid: int, team: Team) -> None:
        if team.members > 1:
            self._teams[pid].add(team.name)

    def _unpin(self, lease: _Lease) -> None:
        if lease.is_pinned:
            lease.is_pinned = False
            self._registrar.release.broadcast(self._number, lease.version)

    def _end(self, number: int) -> None:
        if lease := self._leases.pop(number, None):
            self._unpin(lease)
            if lease.slab:
                self._destroy(self._spares)
                self._spares = [lease.slab]
            self._tidy()

    def _slab(self, size: int) -> Slab:
        for spare in self._spares:
            if spare.address.size == size:
                self._spares.remove(spare)
                return spare
        self._destroy(self._spares)
        return Slab(size)

    def _tidy(self) -> None:
        kept = {*self._needed.all, *(lease.version for lease in self._leases.values())}
        for version in [v for v in self._versions if v < self._needed.newest and v not in kept]:
            keys = [(shard.depot, shard.slab) for shard in self._versions[version]]
            if any(depot == self._number and slab in self._leases for depot, slab in keys):
                continue  # its publisher has yet to hear that it is whole
            del self._versions[version]
            slabs = [self._copies.pop(key).slab for key in keys if key in self._copies]
            if any(lease.slab and not lease.is_busy for lease in self._leases.values()):
                self._destroy(slabs)  # since the next version is being written already
            elif slabs:
                self._destroy(self._spares)
                self._spares = slabs

    def _destroy(self, slabs: list[Slab]) -> None:
        while slabs:
            self._chores.add(chore := asyncio.create_task(slabs.pop().destroy()))
            chore.add_done_callback(self._chores.discard)

    async def __cleanup__(self, error: Exception | None) -> None:
        if not self._leases:  # whose users may be in the middle of a copy
            self._destroy(self._spares + [copy.slab for copy in self._copies.values()])
            await asyncio.gather(*self._chores)

    def _handle_undeliverable_message(self, message: object) -> bool:
        return True
