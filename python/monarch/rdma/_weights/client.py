"""One process's side of one store."""

import hashlib
import itertools
import mmap
import os
import pickle
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist

from monarch.actor import ActorError, SupervisionError, context, this_host
from monarch.rdma._weights import moves
from monarch.rdma._weights.claims import Claim
from monarch.rdma._weights.host_cache import Offer
from monarch.rdma._weights.layout import Layout, Team
from monarch.rdma._weights.loaders import Loader
from monarch.rdma._weights.registry import Manifest
from monarch.rdma._weights.slabs import Address
from monarch.rdma._weights.tensors import Boxes, laid_out

_CANCEL_POLL_S = 0.1
_MAPPINGS_MAX = 256  # that are kept for the next time


class Client:
    def __init__(self, registrar: Any) -> None:
        self._registrar = registrar
        self._depot: tuple[int, Any] = 0, None
        self._name, self._turns = uuid.uuid4().hex, Counter[str]()
        self._lock = threading.Lock()
        self._mappings: dict[Address, mmap.mmap] = {}
        self._layouts: dict[bytes, Layout] = {}  # that the registrar has
        self._newest = 0  # that it has heard of
        self._masks: dict[object, bytes] = {}
        self.last_publish: threading.Thread | None = None

    def team(self, what: str, ranks: list[int]) -> Team:
        """Its ranks agree on a name through their default group's store, without waiting."""
        name, member = self._name, 0
        if len(ranks) > 1:
            key = f"monarch/weights/{hashlib.sha1(repr(ranks).encode()).hexdigest()}"
            store = dist.distributed_c10d._get_default_store()
            name, member = (
                store.compare_set(key, "", name).decode() + key,
                ranks.index(dist.get_rank()),
            )
        with self._lock:
            self._turns[name + what] += 1
            return Team(name + what, self._turns[name + what], member, len(ranks) or 1)

    @contextmanager
    def taking_part(self, team: Team) -> Iterator[None]:
        """After an error here, the other ranks fail too, so that all stay in step."""
        try:
            yield
        except Exception as error:
            if team.members > 1:
                with suppress(RuntimeError):
                    self._registrar.call_off.call_one(team, repr(error))
            raise

    def publish(
        self,
        boxes: Boxes,
        streams: list[Any],
        team: Team,
        version: int | None,
        has_checksums: bool,
        after_snapshot: Callable[[], None],
    ) -> int:
        layout, copies, size = laid_out(boxes)
        digest = hashlib.sha1(repr(layout).encode()).digest()
        with self._lease("begin_publish", size, team) as (depot, (number, address)):
            memory = self._mapped(address)
            moves.copy_all([(moves.view(memory, piece), local) for piece, local in copies], streams)
            after_snapshot()
            checksums = [moves.checksum(memory, piece) for piece in layout if has_checksums]
            unknown = None if digest in self._layouts else layout
            manifest = Manifest(digest, unknown, version, checksums)
            version = depot.commit.call_one(number, manifest, team).get()
        self._layouts[digest] = layout
        return int(version)

    def pull(self, loader: Loader, claim: Claim, team: Team) -> int:
        self._await_version(claim.min_version, claim.is_wanted)
        claim.await_earlier_pulls()
        with self._lease("begin_pull", team) as (depot, offer):
            pieces = moves.pieces_of(self._layouts_of(offer))
            boxes = loader.boxes_for(pieces)
            pairs = self._fetch(depot, offer, boxes, moves.plan(boxes, pieces))
            self._agree(team)
            claim.begin_loading()
            with loader.loading(pairs):
                self._agree(team)
            return int(offer.version)

    def _fetch(self, depot: Any, offer: Offer, boxes: Boxes, plan: list[moves.Move]) -> moves.Pairs:
        """Brings to this host what the plan reads."""
        by_shard = defaultdict(list)
        for move in plan:
            by_shard[move.shard].append(move)
        addresses: dict[int, Any] = dict(enumerate(offer.addresses))
        if not all(offer.addresses):
            far = (index for index in by_shard if not addresses[index])
            masks = {i: self._mask(by_shard[i], offer.shards[i].size) for i in far}
            addresses |= depot.fetch.call_one(offer.lease, masks).get()
        memories = {index: self._mapped(addresses[index]) for index in by_shard}
        return moves.pairs(boxes, plan, memories)

    def _agree(self, team: Team) -> None:
        """Raises unless every rank comes this far, so that all load a version or none does."""
        if team.members > 1:
            self._registrar.agree.call_one(team).get()

    def _await_version(self, least: int, is_wanted: Callable[[], bool]) -> None:
        waiting = self._newest < least and self._registrar.await_version.call_one(least)
        while waiting:
            with suppress(TimeoutError):
                self._newest = waiting.get(timeout=_CANCEL_POLL_S)
                return
            if not is_wanted():
                waiting.cancel()

    @contextmanager
    def _lease(self, method: str, *arguments: Any) -> Iterator[tuple[Any, Any]]:
        """If this host's depot has died, it gets a new one."""
        for tries in itertools.count():
            number, depot = self._depot
            try:
                if depot is not None:
                    answer = getattr(depot, method).call_one(os.getpid(), *arguments).get()
                    break
            except SupervisionError:
                self._mappings = {}
                if tries > 1:
                    raise
            place = this_host(), context()._mailbox.address.host
            self._depot = self._registrar.depot_on.call_one(*place, self._registrar, number).get()
        try:
            yield depot, answer
        finally:
            with suppress(ActorError, SupervisionError):
                depot.end.call_one(answer[0]).get()

    def _mapped(self, address: Address) -> mmap.mmap:
        with self._lock:
            if address not in self._mappings:
                living = [(key, each) for key, each in self._mappings.items() if each.size()]
                self._mappings = dict(living[-_MAPPINGS_MAX:]) | {address: address.mapped()}
            return self._mappings[address]

    def _layouts_of(self, offer: Offer) -> list[Layout]:
        if unknown := list({shard.layout for shard in offer.shards} - self._layouts.keys()):
            self._layouts.update(
                zip(unknown, self._registrar.layouts.call_one(unknown).get(), strict=True)
            )
        return [self._layouts[shard.layout] for shard in offer.shards]

    def _mask(self, own: list[moves.Move], size: int) -> bytes:
        key = hashlib.sha1(pickle.dumps((own, size))).digest()
        if len(self._masks) > _MAPPINGS_MAX:
            self._masks.clear()
        return self._masks.get(key) or self._masks.setdefault(key, moves.blocks_of(own, size))
