"""Puts the problem to the planner, and its answer into a `Plan`."""

import dataclasses
import math
import time

import torch

from monarch import _native
from monarch._base.errors import UsageError
from monarch.parallel._analysis.model_analysis import ModelAnalysis
from monarch.parallel._analysis.profile import Pass
from monarch.parallel._cluster import Cluster, Link
from monarch.parallel._plan import Block, Plan, RunnerUp, Stage
from monarch.parallel._strategy import DIMENSIONS, Strategy

_TENSOR_RANKS_MAX = 16  # that the planner tries by itself
_RUNNERS_UP_MAX = 32


def tensor_sizes(requested: Strategy | Plan, procs: int) -> list[int]:
    """Those that may be wanted. It refuses sizes that cannot make up the procs."""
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
    _refuse_obstacles(analysis, strategy)
    wished = dataclasses.replace(strategy, **dict.fromkeys(analysis.obstacles, 1))  # type: ignore[arg-type]
    if analysis.statistics and (wished.micro_batches or 1) == 1:
        wished, rows = dataclasses.replace(wished, micro_batches=1), analysis.sample_rows
    sizes = (getattr(wished, name) for name in (*DIMENSIONS, "micro_batches"))
    problem = _native.Problem(
        _native_cluster(cluster, analysis.precision is None and analysis.dtype.itemsize >= 4),
        {size: _profile(analysis, size) for size in analysis.costs},
        rows,
        analysis.rows_min,
        _native.Wishes(*sizes, wished.recompute, wished.reshard),  # type: ignore[call-arg]
    )
    began = time.perf_counter()
    candidates = _native.search(problem)
    took = time.perf_counter() - began
    if not candidates:
        reasons = "".join(f". {name} must be 1: {why}" for name, why in analysis.obstacles.items())
        raise UsageError(
            f"{strategy} cannot spread the model's {len(analysis.blocks)} blocks over "
            f"{len(cluster.devices)} procs{reasons}"
        )
    best = candidates[0]
    if not best.fits():
        reasons = "".join(f". {name} must be 1: {why}" for name, why in analysis.obstacles.items())
        if analysis.statistics and strategy.micro_batches is None:
            reasons += (
                f". Micro-batches would change {' and '.join(analysis.statistics)}: to allow that, "
                "give the strategy a number of micro_batches"
            )
        raise UsageError(_native.what_is_missing(problem, best) + reasons)

    def strategy_of(candidate: _native.Candidate) -> Strategy:
        sizes = dict(zip(DIMENSIONS, candidate.grid, strict=True))
        return dataclasses.replace(strategy, **sizes, micro_batches=candidate.micro_batches)  # type: ignore[arg-type]

    _, shard, tensor, _ = best.grid
    owners = _native.place_tables(_weights(analysis, tensor), shard)
    plan = Plan(
        strategy_of(best),
        best.rows,
        [_stage(analysis, each) for each in best.stages],
        {
            name: owner
            for (name, weight), owner in zip(analysis.weights.items(), owners, strict=True)
            if weight.storage == "table" and shard > 1
        },
        _splits(analysis, tensor),
        best.seconds,
        best.sent_bytes,
        str(cluster),
        min(each.memory for each in cluster.devices),
        took,
        [
            RunnerUp(
                strategy_of(each),
                sum(each.seconds.values()),
                max(sum(stage.memory.values()) for stage in each.stages),
                each.fits(),
                _native.why_not(each, best),
            )
            for place, each in enumerate(candidates[1:])
            if place < _RUNNERS_UP_MAX or each.grid.count(1) == 3
        ],
    )
    return dataclasses.replace(plan, notes=analysis.notes(plan))


def check_plan(analysis: ModelAnalysis, plan: Plan) -> None:
    """For one that was made earlier."""
    _refuse_obstacles(analysis, plan.strategy)
    names = [block.name for stage in plan.stages for block in stage.blocks]
    tables = [name for name, each in analysis.weights.items() if each.storage == "table"]
    if names != analysis.blocks or (plan.strategy.shard != 1 and {*plan.tables} != {*tables}):
        differing = sorted({*names, *plan.tables} ^ {*analysis.blocks, *tables})[:3]
        raise UsageError(
            f"the plan is for another model: they differ in {differing or 'their order'}"
        )
    for stage in plan.stages:
        if reason := analysis.barriers.get(names.index(first := stage.blocks[0].name)):
            raise UsageError(f"no stage can begin at {first}: {reason}")


def _refuse_obstacles(analysis: ModelAnalysis, strategy: Strategy) -> None:
    for name, reason in analysis.obstacles.items():
        if (size := getattr(strategy, name) or 1) > 1:
            raise UsageError(f"{name}={size} cannot work: {reason}")
    if (strategy.pipeline or 1) > (most := len(analysis.blocks) - len(analysis.barriers)):
        names = ", ".join(name or "itself" for name in analysis.blocks[:8])
        reasons = "".join(
            f". {reason}" for reason in list(dict.fromkeys(analysis.barriers.values()))[:3]
        )
        raise UsageError(
            f"pipeline={strategy.pipeline} cannot work: the model has {most} "
            f"stage{'s' * (most > 1)} at most. Its blocks, each called once, are {names}"
            f"{', ...' * (len(analysis.blocks) > 8)}{reasons}"
        )


def _stage(analysis: ModelAnalysis, cost: _native.StageCost) -> Stage:
    named = zip(analysis.blocks[cost.begin :], cost.choices, strict=False)
    return Stage([Block(name, *choice) for name, choice in named], cost.seconds, cost.memory)


def _splits(analysis: ModelAnalysis, tensor: int) -> dict[str, str]:
    splits = {}
    for name, weight in analysis.weights.items() if tensor > 1 else ():
        if len(weight.shape) < 2 or weight.storage == "table":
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
    def link(each: Link) -> _native.Link:
        return _native.Link(each.latency, each.bandwidth)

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
            _native.Storage[weight.storage],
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
            index not in analysis.barriers,
        )
        for index, cost in enumerate(analysis.costs[tensor])
    ]
    return _native.Profile(blocks, _weights(analysis, tensor))
