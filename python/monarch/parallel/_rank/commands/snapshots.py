"""These commands take a snapshot of a trainer's state in memory, and give one to new ranks."""

from dataclasses import dataclass
from typing import TypeVar

from monarch._runtime.serialization.pickling import PickledValue
from monarch._training.snapshot_store import SnapshotStore
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.checks.split_check import check_before_start
from monarch.parallel._rank.commands.base import Command
from monarch.parallel._rank.state.snapshots import (
    ShardReader,
    SnapshotHeader,
    SnapshotSource,
    WrittenShard,
)
from monarch.parallel._rank.worker import TrainerWorker

_R = TypeVar("_R")


@dataclass
class Capture(Command[WrittenShard]):
    """`Capture` has each rank write its shard of a snapshot into the store of its host."""

    snapshot: int
    #: One for each host, in the order of the ranks.
    stores: list[SnapshotStore]

    def run(self, worker: TrainerWorker) -> WrittenShard:
        state = worker.portable_state()
        engine = worker.unchecked_engine
        metadata = state.gather_metadata(engine.world)
        store = self.stores[engine.rank * len(self.stores) // engine.world.size()]
        written = worker.shard_writer.write(state, metadata, store, self.snapshot)
        if engine.rank == 0:
            settings = engine.config.clip, engine.frozen, engine.watched is not None
            header = SnapshotHeader(metadata, engine.layout.split_report, *settings)
            written.header = PickledValue.of(header)
        return written


@dataclass
class Restore(Command[None]):
    """`Restore` has new ranks build the model, and take the state of a snapshot."""

    layout: RankLayout
    source: SnapshotSource
    #: Whether the snapshot was taken under this plan, which then needs no check.
    is_same_plan: bool

    def run(self, worker: TrainerWorker) -> None:
        header: SnapshotHeader = self.source.header.open()
        engine = worker.build_for(header.metadata, self.layout)
        worker.fill(header.metadata, ShardReader(self.source, engine.rank).fill)
        if self.is_same_plan:
            engine.layout.split_report = header.split_report
        else:
            check_before_start(engine)
        engine.config.clip, engine.frozen = header.clip, header.frozen
        if header.is_watched:
            engine.watch(worker.baseline)


@dataclass
class Watch(Command[tuple[_R, bool]]):
    """`Watch` runs an inference, and also tells whether that has changed a buffer or attribute."""

    command: Command[_R]

    def run(self, worker: TrainerWorker) -> tuple[_R, bool]:
        result = self.command.run(worker)
        before = worker.snapshot
        assert before
        changes = worker.unchecked_engine.buffers.changes_since(before)
        return result, any(changes) or before.attributes.has_changed()
