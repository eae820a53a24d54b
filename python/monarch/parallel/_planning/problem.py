"""This module states the problem for the native planner, and turns its answer into a `Plan`."""

import dataclasses
import math
import time

import torch

from monarch import _native
from monarch._base.errors import UsageError
from monarch.parallel._analysis.profile import Pass
from monarch.parallel._analysis.results import ModelAnalysis, Storage
from monarch.parallel._cluster import Cluster, Link
from monarch.parallel._plan import Block, Plan, RunnerUp, Stage
from monarch.parallel._strategy import DIMENSIONS, Strategy

#: The planner tries no larger tensor group, unless the strategy asks for one.
_TENSOR_RANKS_MAX = 16
_RUNNERS_UP_MAX = 32
_NATIVE_STORAGE = {
    Storage.BLOCK: _native.Storage.block,
    Storage.STAGE: _native.Storage.stage,
    Storage.REPLICATED: _native.Storage.whole,
    Storage.TABLE: _native.Storage.table,
}


def tensor_sizes(requested: Strategy | Plan, procs: int) -> list[int]:
    """Returns the sizes that a tensor group may have. It refuses sizes that do not fit `procs`."""
    strategy = requested.strategy if isinstance(requested, Plan) else requested
    sizes = [getattr(strategy, name) for name in DIMENSIONS]
    product = math.prod(size or 1 for size in sizes)
    if procs % product or (None not in sizes and product != procs):
        raise UsageError(
            f"{strategy} is for {product} procs, but there are {procs}: data, shard, tensor and "
            "pipeline must multiply to that"
        )
    if strategy.tensor:
        return [strategy.tensor]
    if sizes.count(None) == 1:
        return [procs // product]
    return [size for size in range(1, _TENSOR_RANKS_MAX + 1) if procs // product % size == 0]


def make_plan(analysis: ModelAnalysis, cluster: Cluster, rows: int, strategy: Strategy) -> Plan:
    """Returns the fastest plan that fits in memory, for batches of `rows`."""
    _refuse_unsupported(analysis, strategy)
    allowed = dataclasses.replace(strategy, **dict.fromkeys(analysis.unsupported_dimensions, 1))  # type: ignore[arg-type]
    if analysis.statistics and (allowed.micro_batches or 1) == 1:
        allowed = dataclasses.replace(allowed, micro_batches=1)
        rows = analysis.sample_rows
    sizes = (getattr(allowed, name) for name in (*DIMENSIONS, "micro_batches"))
    problem = _native.Problem(
        _native_cluster(cluster, analysis.precision is None and analysis.dtype.itemsize >= 4),
        {size: _profile(analysis, size) for size in analysis.costs},
        rows,
        analysis.rows_min,
        _native.Constraints(*sizes, allowed.recompute, allowed.reshard),  # type: ignore[call-arg]
    )
    began = time.perf_counter()
    candidates = _native.search(problem)
    took = time.perf_counter() - began
    reasons = "".join(
        f". {name} must be 1: {why}" for name, why in analysis.unsupported_dimensions.items()
    )
    if not candidates:
        raise UsageError(
            f"{strategy} cannot spread the model's {len(analysis.blocks)} blocks over "
            f"{len(cluster.devices)} procs{reasons}"
        )
    best = candidates[0]
    if not best.fits():
        if analysis.statistics and strategy.micro_batches is None:
            reasons += (
                f". Micro-batches would change {analysis.describe_statistics()}: to allow that, "
                "give the strategy a number of micro_batches"
            )
        raise UsageError(_native.what_is_missing(problem, best) + reasons)

    def strategy_of(candidate: _native.Candidate) -> Strategy:
        sizes = dict(zip(DIMENSIONS, candidate.grid, strict=True))
        return dataclasses.replace(strategy, **sizes, micro_batches=candidate.micro_batches)  # type: ignore[arg-type]

    _, shard, tensor, _ = best.grid
    owners = _native.place_tables(_weights(analysis, tensor), shard)
    tables = {
        name: owner
        for (name, weight), owner in zip(analysis.weights.items(), owners, strict=True)
        if weight.is_table and shard > 1
    }
    runners_up = []
    for position, candidate in enumerate(candidates[1:]):
        has_one_kind_of_parallelism = candidate.grid.count(1) == 3
        if position < _RUNNERS_UP_MAX or has_one_kind_of_parallelism:
            runners_up.append(
                RunnerUp(
                    strategy=strategy_of(candidate),
                    seconds=sum(candidate.seconds.values()),
                    memory=max(sum(stage.memory.values()) for stage in candidate.stages),
                    fits=candidate.fits(),
                    reason=_native.why_not(candidate, best),
                )
            )
    plan = Plan(
        strategy=strategy_of(best),
        rows=best.rows,
        stages=[_stage(analysis, each) for each in best.stages],
        tables=tables,
        splits=_describe_splits(analysis, tensor),
        breakdown=best.seconds,
        sent_bytes=best.sent_bytes,
        cluster=str(cluster),
        capacity=min(each.memory for each in cluster.devices),
        search_seconds=took,
        runners_up=runners_up,
    )
    return dataclasses.replace(plan, notes=analysis.notes(plan))


def check_plan(analysis: ModelAnalysis, plan: Plan) -> None:
    """Refuses a plan that was made earlier, if it does not suit this model."""
    _refuse_unsupported(analysis, plan.strategy)
    names = [block.name for stage in plan.stages for block in stage.blocks]
    tables = [name for name, each in analysis.weights.items() if each.is_table]
    if names != analysis.blocks or (plan.strategy.shard != 1 and {*plan.tables} != {*tables}):
        differing = sorted({*names, *plan.tables} ^ {*analysis.blocks, *tables})[:3]
        raise UsageError(
            f"the plan is for another model: they differ in {differing or 'their order'}"
        )
    for stage in plan.stages:
        first = stage.blocks[0].name
        if reason := analysis.forbidden_cuts.get(names.index(first)):
            raise UsageError(f"no stage can begin at {first}: {reason}")


def _refuse_unsupported(analysis: ModelAnalysis, strategy: Strategy) -> None:
    for name, reason in analysis.unsupported_dimensions.items():
        if (size := getattr(strategy, name) or 1) > 1:
            raise UsageError(f"{name}={size} cannot work: {reason}")
    most = len(analysis.blocks) - len(analysis.forbidden_cuts)
    if (strategy.pipeline or 1) > most:
        names = ", ".join(name or "itself" for name in analysis.blocks[:8])
        if len(analysis.blocks) > 8:
            names += ", ..."
        distinct = list(dict.fromkeys(analysis.forbidden_cuts.values()))
        reasons = "".join(f". {reason}" for reason in distinct[:3])
        stages = "stages" if most > 1 else "stage"
        raise UsageError(
            f"pipeline={strategy.pipeline} cannot work: the model has {most} {stages} at most. "
            f"Its blocks, each called once, are {names}{reasons}"
        )


def _stage(analysis: ModelAnalysis, cost: _native.StageCost) -> Stage:
    named = zip(analysis.blocks[cost.begin :], cost.choices, strict=False)
    return Stage([Block(name, *choice) for name, choice in named], cost.seconds, cost.memory)


def _describe_splits(analysis: ModelAnalysis, tensor: int) -> dict[str, str]:
    """Describes, for the user, how tensor parallelism splits each matrix."""
    if tensor == 1:
        return {}
    splits = {}
    for name, weight in analysis.weights.items():
        if len(weight.shape) < 2 or weight.is_table:
            continue
        splits[name] = "not split"
        if shard_spec := analysis.shard_specs[tensor].get(name):
            splits[name] = (
                f"dimension {shard_spec.axis}"
                + (f", as {shard_spec.repeats} matrices" if shard_spec.repeats > 1 else "")
                + (", and its result is gathered" if shard_spec.gathers else "")
            )
    return splits


def _native_cluster(cluster: Cluster, is_float32: bool) -> _native.Cluster:
    def link(each: Link) -> _native.Interconnect:
        return _native.Interconnect(each.latency, each.bandwidth)

    devices = [
        _native.Device(
            each.host,
            each.memory,
            each.flops * (each.float32_share if is_float32 else 1),
            each.bandwidth,
            each.overhead,
            each.is_gpu,
        )
        for each in cluster.devices
    ]
    links = {(min(hosts), max(hosts)): link(each) for hosts, each in cluster.links.items()}
    return _native.Cluster(devices, link(cluster.inner), link(cluster.outer), links, cluster.jitter)


def _weights(analysis: ModelAnalysis, tensor: int) -> list[_native.Weight]:
    return [
        _native.Weight(
            _NATIVE_STORAGE[weight.storage],
            weight.blocks,
            torch.Size(weight.shape).numel()
            * weight.dtype.itemsize
            / (tensor if name in analysis.shard_specs[tensor] else 1),
            weight.is_trained,
            weight.state_ratio,
            weight.lookup_bytes,
        )
        for name, weight in analysis.weights.items()
    ]


def _profile(analysis: ModelAnalysis, tensor: int) -> _native.Profile:
    def native(each: Pass) -> _native.Pass:
        return _native.Pass(*dataclasses.astuple(each))

    blocks = [
        _native.BlockProfile(
            native(cost.forward),
            native(cost.backward),
            cost.kept_bytes,
            cost.recomputable_bytes,
            cost.scratch_bytes,
            cost.arriving_bytes,
            cost.returning_bytes,
            cost.cast_bytes,
            index not in analysis.forbidden_cuts,
        )
        for index, cost in enumerate(analysis.costs[tensor])
    ]
    return _native.Profile(blocks, _weights(analysis, tensor))
