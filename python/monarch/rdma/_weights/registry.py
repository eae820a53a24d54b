"""This module holds the one actor of a store that says which versions exist."""

import asyncio
import contextlib
import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

from monarch._native import ShardLayout, VersionCatalog, VersionLayout
from monarch.actor import Actor, HostMesh, MeshFailure, SupervisionError, concurrent_endpoint
from monarch.rdma._weights.host_cache import HostCache
from monarch.rdma._weights.protocol import (
    Participant,
    PublishedShard,
    RetainedVersions,
    ShardReport,
)

#: The ranks of a sharded model wait this long for each other.
BARRIER_TIMEOUT_S = 300
# The ranks of a pull meet three times: to choose a version, when all have fetched it, and when all
# can load it.
_PULL_BARRIERS = 3
# The causes of so many failed barriers are kept, for ranks that come late.
_CAUSES_MAX = 256

#: A version, and its shards.
_Version = tuple[int, list[PublishedShard]]
#: A group's name, and the sequence number of one of its calls.
_CallKey = tuple[str, int]


@dataclass
class _Barrier:
    """A barrier is where the ranks of one publish or pull wait for each other."""

    outcome: "asyncio.Future[_Version]" = field(default_factory=asyncio.Future)
    arrived: set[int] = field(default_factory=set)
    cache_ids: dict[int, int] = field(default_factory=dict)  # by rank
    #: What each rank has published.
    published: dict[int, tuple[PublishedShard, ShardReport]] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None
    number: int = 1  # among the barriers of one pull


class VersionRegistry(Actor):
    """The registry numbers a store's versions, starts its host caches, and keeps ranks in step.

    The native `VersionCatalog` decides which versions are kept, and which host fetches from which.
    No weights pass through the registry.
    """

    def __init__(self) -> None:
        self._catalog = VersionCatalog()
        self._version_added = asyncio.Event()
        self._cache_ids = itertools.count(1)
        self._caches: dict[int, HostCache] = {}
        self._cache_id_of_host: dict[int, int] = {}
        self._shards: dict[int, list[PublishedShard]] = {}  # by version
        self._holders: dict[int, set[int]] = {}  # by version, the caches that may have some of it
        self._layouts: dict[bytes, ShardLayout] = {}  # by digest
        self._barriers: dict[_CallKey, _Barrier] = {}
        self._causes: dict[_CallKey, str] = {}
        self._last_sequences: dict[str, int] = {}  # by group
        self._checked_layout = functools.lru_cache(16)(self._check_layout)

    @concurrent_endpoint
    async def cache_on(
        self, host: HostMesh, host_id: int, itself: "VersionRegistry", broken_id: int
    ) -> tuple[int, HostCache]:
        """Returns a host's cache and its id. It starts one if there is none, or it is broken."""
        if self._cache_id_of_host.get(host_id) == broken_id:
            self._lose(broken_id)
        if self._cache_id_of_host.get(host_id) not in self._caches:
            self._start_cache(host, host_id, itself)
        cache_id = self._cache_id_of_host[host_id]
        return cache_id, self._caches[cache_id]

    def _start_cache(self, host: HostMesh, host_id: int, itself: "VersionRegistry") -> None:
        cache_id = self._cache_id_of_host[host_id] = next(self._cache_ids)
        procs = host.spawn_procs(name="weights")
        cache = self._caches[cache_id] = procs.spawn("host_cache", HostCache, cache_id, itself)

        def on_cache_ended(watch: "asyncio.Future[Any]") -> None:
            if not watch.cancelled() and watch.exception():
                self._lose(cache_id)
                procs.stop()

        cache.watch.call_one().as_asyncio().add_done_callback(on_cache_ended)

    @concurrent_endpoint
    async def commit(
        self, shard: PublishedShard, report: ShardReport, participant: Participant
    ) -> tuple[int, list[PublishedShard], RetainedVersions]:
        """Waits until every rank has published its shard, and returns the version."""
        if report.layout is not None:
            self._layouts[shard.layout_digest] = ShardLayout.from_bytes(report.layout)
        barrier = self._arrive(participant, "publish")
        barrier.cache_ids[participant.rank] = shard.cache_id
        barrier.published[participant.rank] = shard, report
        if len(barrier.arrived) == participant.group_size:
            try:
                version = self._add_version([barrier.published[r] for r in sorted(barrier.arrived)])
                self._end_barrier(_call_key(participant), (version, self._shards[version]))
            except ValueError as error:
                self._end_barrier(_call_key(participant), error)
        version, shards = await asyncio.shield(barrier.outcome)
        return version, shards, self._retained()

    def _add_version(self, published: list[tuple[PublishedShard, ShardReport]]) -> int:
        """Raises `ValueError` unless the ranks' shards make one whole version."""
        shards = [shard for shard, _ in published]
        asked_for = {report.version for _, report in published}
        if len(asked_for) > 1:
            raise ValueError(f"the ranks publish different versions: {asked_for}")
        layout = self._checked_layout(tuple(shard.layout_digest for shard in shards))
        layout.check_replicas_agree([report.checksums for _, report in published])
        version = asked_for.pop() or self._catalog.newest + 1
        origins = [shard.cache_id for shard in shards]
        if self._catalog.commit(version, origins):
            self._shards[version] = shards
            self._holders.setdefault(version, set()).update(origins)
            self._version_added.set()
            self._version_added = asyncio.Event()
            self._retire_old_versions()
        return version

    def _check_layout(self, digests: tuple[bytes, ...]) -> VersionLayout:
        layout = VersionLayout([self._layouts[digest] for digest in digests])
        layout.check_complete()
        return layout

    @concurrent_endpoint
    async def await_version(self, min_version: int) -> int:
        while self._catalog.newest < min_version:
            await self._version_added.wait()
        return self._catalog.newest

    @concurrent_endpoint
    async def acquire(
        self, cache_id: int, participant: Participant
    ) -> tuple[int, list[PublishedShard]]:
        """Pins the version that is the newest when all ranks of the pull have arrived."""
        barrier = self._arrive(participant, "pull")
        barrier.cache_ids[participant.rank] = cache_id
        if len(barrier.arrived) == participant.group_size:
            version = self._catalog.newest
            for holder in barrier.cache_ids.values():
                if holder in self._caches:
                    self._catalog.pin(version, holder)
                    self._holders[version].add(holder)
            self._pass_pull_barrier(participant, (version, self._shards[version]))
        return await asyncio.shield(barrier.outcome)

    @concurrent_endpoint
    async def barrier(self, participant: Participant) -> None:
        """Returns when every rank of a pull has come as far, and raises if one never will."""
        barrier = self._arrive(participant, "pull")
        if len(barrier.arrived) == participant.group_size:
            self._pass_pull_barrier(participant, (0, []))
        await asyncio.shield(barrier.outcome)

    def _pass_pull_barrier(self, participant: Participant, outcome: _Version) -> None:
        """Opens the pull's next barrier at once, so that any rank's failure from now on ends it."""
        key = _call_key(participant)
        passed = self._barriers[key]
        self._end_barrier(key, outcome)
        if participant.group_size > 1 and passed.number < _PULL_BARRIERS:
            self._barriers[key] = _Barrier(cache_ids=passed.cache_ids, number=passed.number + 1)

    @concurrent_endpoint
    async def abort(self, participant: Participant, cause: str) -> None:
        """Fails a publish or a pull on all its ranks, because this one will not arrive."""
        self._note_sequence(participant)
        key = _call_key(participant)
        self._barriers.setdefault(key, _Barrier())
        self._end_barrier(key, RuntimeError(f"rank {participant.rank} gave up: {cause}"))

    @concurrent_endpoint
    async def abort_groups(self, groups: set[str]) -> None:
        """Fails the open calls of these groups, because a rank of each has died."""
        for group, sequence in list(self._barriers):
            if group in groups:
                self._end_barrier((group, sequence), RuntimeError("another rank has died"))

    @concurrent_endpoint
    async def release(self, cache_id: int, version: int) -> None:
        self._catalog.unpin(version, cache_id)
        self._retire_old_versions()

    @concurrent_endpoint
    async def layouts(self, digests: list[bytes]) -> list[bytes]:
        return [self._layouts[digest].to_bytes() for digest in digests]

    @concurrent_endpoint
    async def source(
        self, version: int, shard: int, part: str, asker: int, failed: list[int]
    ) -> tuple[int, HostCache] | None:
        """Returns the cache from which `asker` should fetch a part of a shard, if one is left."""
        cache_id = self._catalog.source(version, shard, part, asker, failed)
        return None if cache_id is None else (cache_id, self._caches[cache_id])

    def _arrive(self, participant: Participant, what: str) -> _Barrier:
        key = _call_key(participant)
        if key not in self._barriers:
            if participant.sequence <= self._last_sequences.get(participant.group, 0):
                cause = self._causes.get(key, "another rank gave it up")
                raise RuntimeError(f"this rank came to a {what} that had failed: {cause}")
            self._barriers[key] = _Barrier()
        barrier = self._barriers[key]

        def time_out() -> None:
            absent = sorted(set(range(participant.group_size)) - barrier.arrived)
            cause = f"ranks {absent} did not {what} within {BARRIER_TIMEOUT_S} s"
            self._end_barrier(key, TimeoutError(cause))

        if participant.group_size > 1 and not barrier.timer:
            self._note_sequence(participant)
            barrier.timer = asyncio.get_running_loop().call_later(BARRIER_TIMEOUT_S, time_out)
        barrier.arrived.add(participant.rank)
        return barrier

    def _note_sequence(self, participant: Participant) -> None:
        last = self._last_sequences.get(participant.group, 0)
        self._last_sequences[participant.group] = max(last, participant.sequence)

    def _end_barrier(self, key: _CallKey, outcome: _Version | Exception) -> None:
        barrier = self._barriers.pop(key)
        if barrier.timer:
            barrier.timer.cancel()
        if isinstance(outcome, Exception):
            barrier.outcome.set_exception(outcome)
            barrier.outcome.exception()  # or asyncio would complain if no rank waits for it
            self._causes.setdefault(key, str(outcome))
            if len(self._causes) > _CAUSES_MAX:
                del self._causes[next(iter(self._causes))]
        else:
            barrier.outcome.set_result(outcome)

    def _lose(self, cache_id: int) -> None:
        if self._caches.pop(cache_id, None) is None:
            return
        self._catalog.lose(cache_id)
        for key, barrier in list(self._barriers.items()):
            if cache_id in barrier.cache_ids.values():
                self._end_barrier(key, RuntimeError("another rank's host was lost"))
        self._retire_old_versions()

    def _retained(self) -> RetainedVersions:
        return RetainedVersions(self._catalog.newest, self._catalog.needed())

    def _retire_old_versions(self) -> None:
        retained = self._retained()
        holders: set[int] = set()
        for version in self._shards.keys() - set(retained.versions):
            del self._shards[version]
            holders |= self._holders.pop(version)
        for cache_id in holders & self._caches.keys():
            with contextlib.suppress(SupervisionError):
                self._caches[cache_id].retain_only.broadcast(retained)

    async def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # `on_cache_ended` deals with it

    def _handle_undeliverable_message(self, message: object) -> bool:
        return True


def _call_key(participant: Participant) -> _CallKey:
    return participant.group, participant.sequence
