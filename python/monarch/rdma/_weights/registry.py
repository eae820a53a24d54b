"""The one actor of a store that says which versions exist. No weights pass through it."""

import asyncio
import contextlib
import functools
import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monarch._native import Catalogue
from monarch.actor import Actor, HostMesh, MeshFailure, SupervisionError, concurrent_endpoint
from monarch.rdma._weights.layout import Layout, Team, require_same_copies, require_whole

#: The ranks of a sharded model wait this long for each other.
TEAM_TIMEOUT_S = 300
# The ranks of a pull meet to choose a version, when all have it, and when all can take it.
_PULL_MEETINGS = 3
_CAUSES_MAX = 256  # of failed meetings, which are kept for the ranks that come late


class Shard(NamedTuple):
    layout: bytes  # its digest
    size: int
    depot: int
    slab: int  # that depot's number for it


class Manifest(NamedTuple):
    """What one rank says of the shard that it publishes."""

    digest: bytes  # of its layout
    layout: Layout | None  # unless the registrar has it
    version: int | None
    checksums: list[int]  # of its pieces, or none


class Needed(NamedTuple):
    """A depot lets go of the versions before `newest` that are not among `all`."""

    newest: int
    all: list[int]


@dataclass
class _Meeting:
    """Of the ranks of one publish or pull."""

    outcome: "asyncio.Future[tuple[int, list[Shard]]]" = field(default_factory=asyncio.Future)
    depots: dict[int, int] = field(default_factory=dict)  # by member
    offers: dict[int, Any] = field(default_factory=dict)
    timer: asyncio.TimerHandle | None = None
    number: int = 1  # among those of one pull


class VersionRegistry(Actor):
    def __init__(self) -> None:
        self._catalogue, self._numbers = Catalogue(), itertools.count(1)
        self._news = asyncio.Event()
        self._depots: dict[int, Any] = {}
        self._depot_of: dict[int, int] = {}  # by host
        self._shards: dict[int, list[Shard]] = {}  # by version
        self._users: dict[int, set[int]] = {}  # the depots that may have each
        self._layouts: dict[bytes, Layout] = {}
        self._meetings: dict[tuple[str, int], _Meeting] = {}
        self._causes: dict[tuple[str, int], str] = {}
        self._turns: dict[str, int] = {}  # the last of each team
        self._check = functools.lru_cache(16)(self._require_whole)

    @concurrent_endpoint
    async def depot_on(
        self, host: HostMesh, key: int, itself: "VersionRegistry", broken: int
    ) -> tuple[int, Any]:
        from monarch.rdma._weights.host_cache import HostCache

        if self._depot_of.get(key) == broken:
            self._lose(broken)
        if self._depot_of.get(key) not in self._depots:
            number = self._depot_of[key] = next(self._numbers)
            procs = host.spawn_procs(name="weights")
            depot = self._depots[number] = procs.spawn("depot", HostCache, number, itself)

            def bury(life: "asyncio.Future[Any]") -> None:
                if not life.cancelled() and life.exception():
                    self._lose(number)
                    procs.stop()

            depot.watch.call_one().as_asyncio().add_done_callback(bury)
        return self._depot_of[key], self._depots[self._depot_of[key]]

    @concurrent_endpoint
    async def commit(
        self, shard: Shard, manifest: Manifest, team: Team
    ) -> tuple[int, list[Shard], Needed]:
        """The newest version when this one is whole, and its shards."""
        if manifest.layout is not None:
            self._layouts[shard.layout] = manifest.layout
        meeting = self._join(team, "publish", (shard, manifest))
        meeting.depots[team.member] = shard.depot
        if len(meeting.offers) == team.members:
            try:
                number = self._commit([offer for _, offer in sorted(meeting.offers.items())])
                self._end_meeting(team.name, team.turn, (number, self._shards[number]))
            except ValueError as error:
                self._end_meeting(team.name, team.turn, error)
        return *await asyncio.shield(meeting.outcome), self._needed()

    def _commit(self, members: list[tuple[Shard, Manifest]]) -> int:
        shards, numbers = [shard for shard, _ in members], {each.version for _, each in members}
        if len(numbers) > 1:
            raise ValueError(f"the ranks publish different versions: {numbers}")
        self._check(tuple(shard.layout for shard in shards))
        layouts = [self._layouts[shard.layout] for shard in shards]
        require_same_copies(layouts, [each.checksums for _, each in members])
        version = numbers.pop() or self._catalogue.newest + 1
        if self._catalogue.commit(version, origins := [shard.depot for shard in shards]):
            self._shards[version] = shards
            self._users.setdefault(version, set()).update(origins)
            self._news.set()
            self._news = asyncio.Event()
            self._retire()
        return version

    def _require_whole(self, digests: tuple[bytes, ...]) -> None:
        require_whole([self._layouts[digest] for digest in digests])

    @concurrent_endpoint
    async def await_version(self, least: int) -> int:
        while self._catalogue.newest < least:
            await self._news.wait()
        return self._catalogue.newest

    @concurrent_endpoint
    async def acquire(self, depot: int, team: Team) -> tuple[int, list[Shard]]:
        """Pins the version that is the newest when the whole team has come."""
        meeting = self._join(team, "pull", None)
        meeting.depots[team.member] = depot
        if len(meeting.offers) == team.members:
            version = self._catalogue.newest
            for each in filter(self._depots.__contains__, meeting.depots.values()):
                self._catalogue.pin(version, each)
                self._users[version].add(each)
            self._adjourn(team, (version, self._shards[version]))
        return await asyncio.shield(meeting.outcome)

    @concurrent_endpoint
    async def agree(self, team: Team) -> None:
        """Returns when every rank of a pull has come as far, and raises if one never will."""
        meeting = self._join(team, "pull", None)
        if len(meeting.offers) == team.members:
            self._adjourn(team, (0, []))
        await asyncio.shield(meeting.outcome)

    def _adjourn(self, team: Team, outcome: tuple[int, list[Shard]]) -> None:
        """The pull's next meeting opens at once, so that any rank's failure from now on ends it."""
        last = self._meetings[team.name, team.turn]
        self._end_meeting(team.name, team.turn, outcome)
        if team.members > 1 and last.number < _PULL_MEETINGS:
            following = _Meeting(depots=last.depots, number=last.number + 1)
            self._meetings[team.name, team.turn] = following

    @concurrent_endpoint
    async def call_off(self, team: Team, cause: str) -> None:
        """One rank will not come."""
        self._turns[team.name] = max(self._turns.get(team.name, 0), team.turn)
        self._meetings.setdefault((team.name, team.turn), _Meeting())
        self._end_meeting(
            team.name, team.turn, RuntimeError(f"rank {team.member} gave up: {cause}")
        )

    @concurrent_endpoint
    async def release(self, depot: int, version: int) -> None:
        self._catalogue.unpin(version, depot)
        self._retire()

    @concurrent_endpoint
    async def layouts(self, digests: list[bytes]) -> list[Layout]:
        return [self._layouts[digest] for digest in digests]

    @concurrent_endpoint
    async def source(
        self, version: int, shard: int, part: str, asker: int, failed: list[int]
    ) -> tuple[int, Any] | None:
        number = self._catalogue.source(version, shard, part, asker, failed)
        return None if number is None else (number, self._depots[number])

    @concurrent_endpoint
    async def disband(self, teams: set[str]) -> None:
        """A rank of each has died."""
        for name, turn in [key for key in self._meetings if key[0] in teams]:
            self._end_meeting(name, turn, RuntimeError("another rank has died"))

    def _join(self, team: Team, what: str, offer: object) -> _Meeting:
        key = team.name, team.turn
        if key not in self._meetings:
            if team.turn <= self._turns.get(team.name, 0):
                cause = self._causes.get(key, "another rank gave it up")
                raise RuntimeError(f"this rank came to a {what} that had failed: {cause}")
            self._meetings[key] = _Meeting()
        meeting = self._meetings[key]

        def give_up() -> None:
            absent = sorted({*range(team.members)} - {*meeting.offers})
            cause = f"ranks {absent} did not {what} within {TEAM_TIMEOUT_S} s"
            self._end_meeting(*key, TimeoutError(cause))

        if team.members > 1 and not meeting.timer:
            self._turns[team.name] = max(self._turns.get(team.name, 0), team.turn)
            meeting.timer = asyncio.get_running_loop().call_later(TEAM_TIMEOUT_S, give_up)
        meeting.offers[team.member] = offer
        return meeting

    def _end_meeting(
        self, name: str, turn: int, outcome: tuple[int, list[Shard]] | Exception
    ) -> None:
        meeting = self._meetings.pop((name, turn))
        if meeting.timer:
            meeting.timer.cancel()
        if isinstance(outcome, Exception):
            meeting.outcome.set_exception(outcome)
            meeting.outcome.exception()  # or asyncio would complain if no rank waits for it
            self._causes.setdefault((name, turn), str(outcome))
            if len(self._causes) > _CAUSES_MAX:
                del self._causes[next(iter(self._causes))]
        else:
            meeting.outcome.set_result(outcome)

    def _lose(self, depot: int) -> None:
        if self._depots.pop(depot, None) is None:
            return
        self._catalogue.lose(depot)
        for key, meeting in list(self._meetings.items()):
            if depot in meeting.depots.values():
                self._end_meeting(*key, RuntimeError("another rank's host was lost"))
        self._retire()

    def _needed(self) -> Needed:
        return Needed(self._catalogue.newest, self._catalogue.needed())

    def _retire(self) -> None:
        needed, users = self._needed(), set[int]()
        for version in self._shards.keys() - {*needed.all}:
            del self._shards[version]
            users |= self._users.pop(version)
        for depot in users & self._depots.keys():
            with contextlib.suppress(SupervisionError):
                self._depots[depot].retire.broadcast(needed)

    async def __supervise__(self, failure: MeshFailure) -> bool:
        return True  # `bury` deals with it

    def _handle_undeliverable_message(self, message: object) -> bool:
        return True
