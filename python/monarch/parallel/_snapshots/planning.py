"""This module plans for the hosts that are left, and leaves room for the snapshots."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from monarch._base.errors import UsageError
from monarch._native import in_units
from monarch._training.snapshot_store import StoreMemory
from monarch.parallel._cluster import Cluster
from monarch.parallel._plan import Plan
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.results import Planned
from monarch.parallel._strategy import DIMENSIONS, Strategy


class HostPlan(NamedTuple):
    """A `HostPlan` is a plan for some number of hosts, and says whether snapshots fit beside it."""

    layout: RankLayout
    cluster: Cluster | None
    #: Why there can be no snapshots, or "".
    obstacle: str


def plan_with_room(
    plan_for: Callable[[Cluster | None], Planned],
    cluster: Cluster | None,
    stores: list[StoreMemory],
    copies: int,
) -> HostPlan:
    """Plans for the hosts of these stores. On CPUs, the snapshots take from the ranks' memory."""
    layout, known = plan_for(cluster)
    weights = layout.analysis.weights.values()
    state_bytes = sum(
        math.prod(each.shape) * each.dtype.itemsize * (1 + each.is_trained * each.state_ratio)
        for each in weights
    )
    needed = 2 * copies * state_bytes / len(stores)  # a snapshot stays until the next is whole
    has_room = all(needed <= each.free + each.held for each in stores)
    if known and not known.devices[0].is_gpu:
        # What a store holds already was not free when the cluster was measured.
        more = needed - (0 if cluster else min(each.held for each in stores))
        share = more * len(stores) / len(known.devices)
        least = min(each.memory for each in known.devices)
        has_room &= share < least
        if has_room and layout.plan.memory > least - share:
            try:
                layout, _ = plan_for(known.capped(least - share))
            except UsageError:
                has_room = False
    size = f"{in_units(needed)} of CPU memory on each host"
    obstacle = "" if has_room else f"they would need {size}, for which the plan leaves no room"
    note = f"Snapshots take {size}" if has_room else f"There are no snapshots: {obstacle}"
    layout.plan = dataclasses.replace(layout.plan, notes=[*layout.plan.notes, note])
    return HostPlan(layout, known, obstacle)


def strategies_for_another_size(requested: Strategy | Plan, present: RankLayout) -> list[Strategy]:
    """Returns what was asked for, and then the same with the sizes left to the planner."""
    if isinstance(requested, Plan):
        # Its micro-batches were the planner's choice, unless they decide the result.
        kept = requested.strategy.micro_batches if present.analysis.statistics else None
        requested = dataclasses.replace(requested.strategy, micro_batches=kept)
    open_sizes: dict[str, Any] = dict.fromkeys((*DIMENSIONS, "interleave"))
    any_sizes = dataclasses.replace(
        requested, sequence=None if requested.sequence else requested.sequence, **open_sizes
    )
    return [*dict.fromkeys([requested, any_sizes])]


def first_devices(cluster: Cluster, count: int) -> Cluster:
    """Returns a declared cluster with only so many of its devices."""
    devices = cluster.devices[:count]
    hosts = {each.host for each in devices}
    links = {pair: link for pair, link in cluster.links.items() if hosts.issuperset(pair)}
    return dataclasses.replace(cluster, devices=devices, links=links)
