"""This module holds one process's side of a store: the steps of a publish and of a pull."""

import functools
import hashlib
import itertools
import mmap
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
import torch.distributed as dist

from monarch._base.memory import MemoryAddress
from monarch._native import ReadPlan, ShardLayout, VersionLayout
from monarch._torch.c10d import default_store
from monarch.actor import ActorError, Future, SupervisionError, context, this_host
from monarch.rdma._weights import copying
from monarch.rdma._weights.host_cache import HostCache
from monarch.rdma._weights.loaders import Loader
from monarch.rdma._weights.protocol import Participant, PublishGrant, PullGrant, ShardReport
from monarch.rdma._weights.pull_guard import PullGuard
from monarch.rdma._weights.registry import VersionRegistry
from monarch.rdma._weights.state_dicts import LocalTensors

_CANCEL_POLL_S = 0.1
_MAPPINGS_MAX = 256  # that are kept for the next time

_Grant = TypeVar("_Grant", PublishGrant, PullGrant)


class CacheClient:
    """A client publishes and pulls for one process, through its host's cache."""

    def __init__(self, registry: VersionRegistry) -> None:
        self._registry = registry
        self._cache: tuple[int, HostCache | None] = 0, None  # with its id
        self._name = uuid.uuid4().hex
        self._sequences = Counter[str]()  # by group
        self._lock = threading.Lock()
        self._mappings: dict[MemoryAddress, mmap.mmap] = {}
        self._layouts: dict[bytes, ShardLayout] = {}  # by digest; the registry has them all
        self._version_layout = functools.lru_cache(1)(self._load_version_layout)
        self._newest_seen = 0
        self.last_publish: threading.Thread | None = None

    def next_participant(self, what: str, ranks: list[int]) -> Participant:
        """Names this rank's part in the next publish or pull of these ranks.

        They agree on a name through their default group's store, without waiting for each other.
        """
        name = self._name
        rank = 0
        if len(ranks) > 1:
            key = f"monarch/weights/{hashlib.sha1(repr(ranks).encode()).hexdigest()}"
            store = default_store()
            name = store.compare_set(key, "", name).decode() + key
            rank = ranks.index(dist.get_rank())
        group = name + what
        with self._lock:
            self._sequences[group] += 1
            return Participant(group, self._sequences[group], rank, max(len(ranks), 1))

    @contextmanager
    def aborting_on_error(self, participant: Participant) -> Iterator[None]:
        """Makes the other ranks fail too after an error in the block, so that all stay in step."""
        try:
            yield
        except Exception as error:
            if participant.group_size > 1:
                with suppress(RuntimeError):
                    self._registry.abort.call_one(participant, repr(error))
            raise

    def publish(
        self,
        tensors: LocalTensors,
        streams: list[torch.cuda.Stream],
        participant: Participant,
        version: int | None,
        has_checksums: bool,
        after_snapshot: Callable[[], None],
    ) -> int:
        layout = copying.arrange_shard(tensors)
        encoded = layout.to_bytes()
        digest = hashlib.sha1(encoded).digest()
        with self._operation(
            lambda cache: cache.begin_publish.call_one(os.getpid(), layout.size, participant)
        ) as (cache, grant):
            memory = self._mapped(grant.address)
            copying.copy_all(copying.copies_to_shard(tensors, layout, memory), streams)
            after_snapshot()
            checksums = copying.checksums(tensors, layout, memory) if has_checksums else []
            is_known = digest in self._layouts
            report = ShardReport(digest, None if is_known else encoded, version, checksums)
            version = cache.commit.call_one(grant.operation_id, report, participant).get()
        self._layouts[digest] = layout
        return version

    def pull(self, loader: Loader, guard: PullGuard, participant: Participant) -> int:
        self._await_version(guard.min_version, guard.is_wanted)
        guard.await_earlier_pulls()
        with self._operation(lambda cache: cache.begin_pull.call_one(os.getpid(), participant)) as (
            cache,
            grant,
        ):
            layout = self._version_layout(tuple(shard.layout_digest for shard in grant.shards))
            tensors = loader.destinations(layout)
            plan = copying.plan_reads(tensors, layout)
            copies = copying.copies_from_shards(tensors, plan, self._fetch(cache, grant, plan))
            self._barrier(participant)
            guard.begin_loading()
            with loader.loading(copies):
                self._barrier(participant)
            return grant.version

    def _fetch(self, cache: HostCache, grant: PullGrant, plan: ReadPlan) -> dict[int, mmap.mmap]:
        """Brings to this host what the plan reads, and maps those shards."""
        shards = plan.shards()
        addresses = {index: address for index, address in enumerate(grant.addresses) if address}
        if not all(grant.addresses):
            masks = {index: plan.blocks(index) for index in shards if index not in addresses}
            addresses |= cache.fetch.call_one(grant.operation_id, masks).get()
        return {index: self._mapped(addresses[index]) for index in shards}

    def _barrier(self, participant: Participant) -> None:
        """Raises unless every rank comes this far, so that all load a version or none does."""
        if participant.group_size > 1:
            self._registry.barrier.call_one(participant).get()

    def _await_version(self, min_version: int, is_wanted: Callable[[], bool]) -> None:
        if self._newest_seen >= min_version:
            return
        waiting = self._registry.await_version.call_one(min_version)
        while True:
            with suppress(TimeoutError):
                self._newest_seen = waiting.get(timeout=_CANCEL_POLL_S)
                return
            if not is_wanted():
                waiting.cancel()  # so that the next `get` raises

    @contextmanager
    def _operation(
        self, begin: Callable[[HostCache], Future[_Grant]]
    ) -> Iterator[tuple[HostCache, _Grant]]:
        """Holds a publish or a pull open at this host's cache, and replaces a cache that died."""
        for tries in itertools.count():
            cache_id, cache = self._cache
            try:
                if cache is not None:
                    grant = begin(cache).get()
                    break
            except SupervisionError:
                self._mappings = {}
                if tries > 1:
                    raise
            host_id = context()._mailbox.address.host
            self._cache = self._registry.cache_on.call_one(
                this_host(), host_id, self._registry, cache_id
            ).get()
        assert cache is not None
        try:
            yield cache, grant
        finally:
            with suppress(ActorError, SupervisionError):
                cache.end.call_one(grant.operation_id).get()

    def _mapped(self, address: MemoryAddress) -> mmap.mmap:
        with self._lock:
            if address not in self._mappings:
                # Memory that its cache has destroyed has a size of 0.
                living = [(key, each) for key, each in self._mappings.items() if each.size()]
                self._mappings = dict(living[-_MAPPINGS_MAX:]) | {address: address.mapped()}
            return self._mappings[address]

    def _load_version_layout(self, digests: tuple[bytes, ...]) -> VersionLayout:
        if unknown := list(set(digests) - self._layouts.keys()):
            encoded = self._registry.layouts.call_one(unknown).get()
            self._layouts.update(zip(unknown, map(ShardLayout.from_bytes, encoded), strict=True))
        return VersionLayout([self._layouts[digest] for digest in digests])
