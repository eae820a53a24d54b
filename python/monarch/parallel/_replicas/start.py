"""This module starts one rank of a trainer's replica, by the plan that all replicas share."""

import math
import threading
from dataclasses import dataclass

import torch.distributed as dist

from monarch import ft
from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor import ActorError
from monarch.parallel._cluster import Cluster
from monarch.parallel._plan import Plan
from monarch.parallel._rank import commands
from monarch.parallel._rank.failures import RankFailure
from monarch.parallel._replicas.collector import START, Collector
from monarch.parallel._replicas.member import ReplicaMember
from monarch.parallel._replicas.replicated_worker import ReplicatedWorker
from monarch.parallel._strategy import Strategy


@dataclass
class ReplicaSetup:
    """A `ReplicaSetup` has what a replica needs in order to build its model."""

    collector: Collector
    config: PickledValue  # a `TrainerConfig`
    device: str
    requested: Strategy | Plan
    cluster: Cluster | None
    replicas: int
    replicas_per_host: int


def serve_commands(setup: ReplicaSetup, replica: ft.Replica) -> None:
    """Is the training function of the run."""
    config = setup.config.open()
    state = ReplicatedWorker(config)
    member = ReplicaMember(replica, state, setup.collector)
    try:
        rows = config.sample.rows_to_plan(dist.get_world_size() * setup.replicas)
        _build(setup, replica, state, rows)
    except (UsageError, ActorError) as error:
        if isinstance(error, ActorError):
            failure = RankFailure(error, is_secondary=False)
        else:
            failure = RankFailure.of(error, replica.rank)
        if member.answer(START, failure):
            threading.Event().wait()  # `parallelize` raises it, and ends the run
        raise RuntimeError(f"it could not build the model: {error}") from None
    member.answer(START, None)
    member.serve()


def _build(setup: ReplicaSetup, replica: ft.Replica, state: ReplicatedWorker, rows: int) -> None:
    """The replica with the index 0 makes the plan, unless there is one already."""
    collector, is_first_rank = setup.collector, replica.rank == 0
    join = commands.Join(str(replica.device) if setup.device == "auto" else setup.device)
    known = collector.layout.call_one(replica.index > 0).get() if is_first_rank else None
    layout = gather(dist.group.WORLD, known)[0]
    state.run_or_raise(join)
    if layout is None:
        share = math.ceil(rows / setup.replicas)
        planned = state.run_or_raise(
            commands.MakePlan(setup.requested, setup.cluster, share, setup.replicas_per_host)
        )
        if planned:
            collector.set_layout.call_one(planned.layout).get()
        layout = gather(dist.group.WORLD, planned)[0].layout
    state.run_or_raise(commands.Start(layout))
