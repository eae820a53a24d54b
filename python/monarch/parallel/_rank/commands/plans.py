"""These commands start a trainer, recover it, and move it to another plan."""

from dataclasses import dataclass

from monarch.parallel._cluster import Cluster
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.commands.base import Command
from monarch.parallel._rank.results import Planned, ProcessId
from monarch.parallel._rank.state.sharded import StateMetadata
from monarch.parallel._rank.worker import TrainerWorker
from monarch.parallel._strategy import Strategy


@dataclass
class Join(Command[ProcessId]):
    """`Join` forms the group of all ranks, and takes a device."""

    device: str

    def run(self, worker: TrainerWorker) -> ProcessId:
        return worker.join(self.device)


@dataclass
class MakePlan(Command[Planned | None]):
    """`MakePlan` makes or checks a plan, which rank 0 gives."""

    requested: Strategy | Plan
    cluster: Cluster | None
    rows: int | None = None
    copies: int = 1

    def run(self, worker: TrainerWorker) -> Planned | None:
        return worker.plan(self.requested, self.cluster, self.rows, self.copies)


@dataclass
class Start(Command[None]):
    """`Start` builds and checks the model and its optimizers."""

    layout: RankLayout

    def run(self, worker: TrainerWorker) -> None:
        worker.start(self.layout)


class Recover(Command[None]):
    """`Recover` follows every command that has failed on any rank."""

    keeps_snapshot = True

    def run(self, worker: TrainerWorker) -> None:
        worker.recover()


class GetLayout(Command[RankLayout | None]):
    """`GetLayout` has rank 0 give the layout in use."""

    needs_state = False

    def run(self, worker: TrainerWorker) -> RankLayout | None:
        engine = worker.unchecked_engine
        return engine.layout if engine.rank == 0 else None


@dataclass
class Switch(Command[None]):
    """`Switch` moves the state to another plan on the same procs."""

    changes_state = True
    needs_state = False

    layout: RankLayout

    def run(self, worker: TrainerWorker) -> None:
        worker.switch(self.layout)


class GetCatalog(Command[StateMetadata | None]):
    """`GetCatalog` has rank 0 describe the state, for a move to other procs."""

    def run(self, worker: TrainerWorker) -> StateMetadata | None:
        return worker.metadata()


@dataclass
class HandOver(Command[None]):
    """`HandOver` sends the state to another mesh, which is given `TakeOver` at the same time."""

    metadata: StateMetadata
    layout: RankLayout
    receivers: int

    def run(self, worker: TrainerWorker) -> None:
        worker.hand_over(self.metadata, self.layout, self.receivers)


@dataclass
class TakeOver(Command[None]):
    """`TakeOver` receives the state from the mesh that is given `HandOver`."""

    metadata: StateMetadata
    old_layout: RankLayout
    layout: RankLayout
    senders: int

    def run(self, worker: TrainerWorker) -> None:
        worker.take_over(self.metadata, self.old_layout, self.layout, self.senders)
