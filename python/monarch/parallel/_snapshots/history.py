"""This module has what the controller keeps of each snapshot, and the commands since the oldest."""

import collections
from dataclasses import dataclass
from typing import Any

from monarch._runtime.serialization.pickling import PickledValue
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.commands import Command
from monarch.parallel._rank.state.snapshots import WrittenShard

#: Once the commands since the newest snapshot are larger than this, another is taken at once.
_LOG_BYTES_MAX = 1 << 30


@dataclass
class TakenSnapshot:
    """A `TakenSnapshot` is all of a snapshot but the values of its sharded tensors."""

    steps: int
    layout: RankLayout
    header: PickledValue
    #: Each rank's encoded `ShardLayout`.
    shard_layouts: list[bytes]
    #: How many commands had been logged before it.
    position: int


class SnapshotHistory:
    """A `SnapshotHistory` can lead from any snapshot that it has to the present state."""

    def __init__(self) -> None:
        self.snapshots: dict[int, TakenSnapshot] = {}
        self._log: collections.deque[Command[Any]] = collections.deque()
        self._logged = 0
        self._new_bytes = 0

    def add(self, number: int, layout: RankLayout, shards: list[WrittenShard]) -> None:
        header, layouts = shards[0].header, [each.layout for each in shards]
        assert header
        self.snapshots[number] = TakenSnapshot(
            shards[0].steps, layout, header, layouts, self._logged
        )
        self._new_bytes = 0

    def drop(self, number: int) -> None:
        self.snapshots.pop(number, None)
        oldest = min((each.position for each in self.snapshots.values()), default=self._logged)
        while len(self._log) > self._logged - oldest:
            self._log.popleft()

    def log(self, command: Command[Any]) -> bool:
        """Keeps a command that has changed the state. Returns whether there is room for more."""
        if self.snapshots:
            self._log.append(command)
            self._logged += 1
            self._new_bytes += PickledValue.of(command).size
        return self._new_bytes <= _LOG_BYTES_MAX

    def since(self, number: int) -> list[Command[Any]]:
        count = self._logged - self.snapshots[number].position
        return [*self._log][len(self._log) - count :]
