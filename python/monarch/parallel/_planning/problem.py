"""This module states the problem for the native planner, and turns its answer into a `Plan`."""

import collections
import dataclasses
import itertools
import math
import time
from typing import Any

import torch

from monarch import _native
from monarch._base.errors import UsageError
from monarch.parallel._analysis.profile import Pass
from monarch.parallel._analysis.results import ModelAnalysis, Storage, Weight
from monarch.parallel._cluster import Cluster, Link
from monarch.parallel._experts.layers import Kind
from monarch.parallel._plan import Block, Plan, RunnerUp, Stage
from monarch.parallel._strategy import DIMENSIONS, Recompute, Strategy

_RUNNERS_UP_MAX = 32
_NATIVE_RECOMPUTE: dict[Recompute, _native.Recompute] = {
    False: _native.Recompute.none,
    "selective": _native.Recompute.selective,
    True: _native.Recompute.all,
}
_NATIVE_STORAGE = {
    Storage.BLOCK: _native.Storage.block,
    Storage.STAGE: _native.Storage.stage,
    Storage.REPLICATED: _native.Storage.whole,
    Storage.TABLE: _native.Storage.table,
}


class NothingFits(UsageError):
    """No plan that the strategy allows fits in memory."""


def make_plan(analysis: ModelAnalysis, cluster: Cluster, rows: int, strategy: Strategy) -> Plan:
    """Returns the fastest plan that fits in memory, for batches of `rows`."""
    _refuse_unsupported(analysis, strategy)
    ruled_out: dict[str, Any] = dict.fromkeys(_unsupported(analysis).keys() - {"sequence"}, 1)
    allowed = dataclasses.replace(strategy, sequence=None, **ruled_out)
    if analysis.statistics and (allowed.micro_batches or 1) == 1:
        allowed = dataclasses.replace(allowed, micro_batches=1)
        rows = analysis.sample_rows
    sizes = (getattr(allowed, name) for name in (*DIMENSIONS, "micro_batches", "interleave"))
    recompute = None if allowed.recompute is None else _NATIVE_RECOMPUTE[allowed.recompute]
    weights = {size: _weights(analysis, size) for size in analysis.shard_specs}
    problem = _native.Problem(
        _native_cluster(cluster, analysis.precision is None and analysis.dtype.itemsize >= 4),
        {key: _native.Profile(_blocks(analysis, key), weights[key[0]]) for key in analysis.costs},
        rows,
        analysis.rows_min,
        _native.Constraints(*sizes, recompute, allowed.reshard),  # type: ignore[call-arg]
        _expert_count(analysis),
    )
    began = time.perf_counter()
    candidates = _native.search(problem)
    took = time.perf_counter() - began
    reasons = "".join(
        f". {name} must be 1: {analysis.unsupported_dimensions[name]}"
        for name in ("shard", "tensor", "pipeline")
        if name in analysis.unsupported_dimensions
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
        raise NothingFits(_native.what_is_missing(problem, best) + reasons)

    def strategy_of(candidate: _native.Candidate) -> Strategy:
        chosen: dict[str, Any] = dict(zip(DIMENSIONS, candidate.grid, strict=True))
        chosen |= {"micro_batches": candidate.micro_batches, "interleave": candidate.interleave}
        if chosen["tensor"] in analysis.sequence_sizes:
            chosen["sequence"] = True
        elif strategy.sequence:  # there is only one tensor rank
            chosen["sequence"] = None
        return dataclasses.replace(strategy, **chosen)

    _, shard, tensor, _, expert, context = best.grid
    shard *= expert * context
    owners = _native.place_tables(weights[tensor], shard)
    tables = {
        name: owner
        for (name, weight), owner in zip(analysis.weights.items(), owners, strict=True)
        if weight.is_table and shard > 1
    }
    runners_up = []
    for position, candidate in enumerate(candidates[1:]):
        has_one_kind_of_parallelism = candidate.grid.count(1) == len(DIMENSIONS) - 1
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
        splits=_describe_splits(analysis, tensor, expert),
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
    strategy = plan.strategy
    is_sharded = {strategy.shard, strategy.expert, strategy.context} != {1}
    if sorted(names) != sorted(analysis.blocks) or (is_sharded and {*plan.tables} != {*tables}):
        differing = sorted({*names, *plan.tables} ^ {*analysis.blocks, *tables})[:3]
        raise UsageError(
            f"the plan is for another model: they differ in {differing or 'their order'}"
        )
    stages = plan.stages_of(analysis.blocks)
    in_turn = [*range(len(plan.stages))] * (strategy.interleave or 1)
    if [stage for stage, _ in itertools.groupby(stages)] != in_turn:
        raise UsageError(
            "the plan is for another model, or its stages do not take the blocks in their order, "
            f"in {strategy.interleave} turns"
        )
    for index, reason in analysis.forbidden_cuts.items():
        if index and stages[index] != stages[index - 1]:
            raise UsageError(f"no stage can begin at {analysis.blocks[index]}: {reason}")


def _unsupported(analysis: ModelAnalysis) -> dict[str, str]:
    """Adds the fields of a strategy that rest on one that the model rules out."""
    found = dict(analysis.unsupported_dimensions)
    rests_on = {
        "expert": "shard",
        "context": "shard",
        "sequence": "tensor",
        "interleave": "pipeline",
    }
    return found | {name: found[other] for name, other in rests_on.items() if other in found}


def _expert_count(analysis: ModelAnalysis) -> int:
    return math.gcd(*(layer.count for layer in analysis.spread_layers().values())) or 1


def _refuse_unsupported(analysis: ModelAnalysis, strategy: Strategy) -> None:
    for name, reason in _unsupported(analysis).items():
        if (value := getattr(strategy, name)) is True or (value or 1) > 1:
            raise UsageError(f"{name}={value} cannot work: {reason}")
    if _expert_count(analysis) % (strategy.expert or 1):
        raise UsageError(
            f"expert={strategy.expert} cannot work: it must divide the {_expert_count(analysis)} "
            "experts of a layer"
        )
    most = len(analysis.blocks) - len(analysis.forbidden_cuts)
    if (strategy.pipeline or 1) * (strategy.interleave or 1) > most:
        names = ", ".join(name or "itself" for name in analysis.blocks[:8])
        if len(analysis.blocks) > 8:
            names += ", ..."
        distinct = list(dict.fromkeys(analysis.forbidden_cuts.values()))
        reasons = "".join(f". {reason}" for reason in distinct[:3])
        stages = "stages" if most > 1 else "stage"
        chunks = f" with interleave={strategy.interleave}" if (strategy.interleave or 1) > 1 else ""
        raise UsageError(
            f"pipeline={strategy.pipeline}{chunks} cannot work: the model has {most} {stages} "
            f"at most. Its blocks, each called once, are {names}{reasons}"
        )


def _stage(analysis: ModelAnalysis, cost: _native.StageCost) -> Stage:
    ours = {native: each for each, native in _NATIVE_RECOMPUTE.items()}
    blocks = [
        Block(analysis.blocks[index], ours[recompute], reshard)
        for index, (recompute, reshard) in zip(cost.blocks, cost.choices, strict=True)
    ]
    return Stage(blocks, cost.seconds, cost.memory)


def _describe_splits(analysis: ModelAnalysis, tensor: int, expert: int) -> dict[str, str]:
    """Describes, for the user, how the expert and tensor ranks split each matrix."""
    obstacles = {n: each.obstacle for each in analysis.expert_layers.values() for n in each.weights}
    splits = {}
    for name, weight in analysis.weights.items():
        if len(weight.shape) < 2 or weight.is_table:
            continue
        ways = []
        if expert > 1 and name in obstacles:
            ways.append(f"not by expert: {obstacles[name]}" if obstacles[name] else "by expert")
        if shard_spec := analysis.shard_specs[tensor].get(name):
            ways.append(
                f"dimension {shard_spec.axis}"
                + (f", as {shard_spec.repeats} matrices" if shard_spec.repeats > 1 else "")
                + (", and its result is gathered" if shard_spec.gathers else "")
            )
        elif tensor > 1:
            ways.append(f"not split: {analysis.unsplit[tensor][name]}")
        if ways:
            splits[name] = "; ".join(ways)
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
    def unit_of(weight: Weight) -> tuple[Storage, int]:
        """FSDP gathers a block's weights together, and so it does all the others."""
        return weight.storage, weight.blocks[0] if weight.storage is Storage.BLOCK else 0

    units: dict[tuple[Storage, int], list[str]] = collections.defaultdict(list)
    for name, weight in analysis.weights.items():
        units[unit_of(weight)].append(name)
    narrow = {unit for unit, names in units.items() if analysis.gathers_narrow(names)}
    return [
        _native.Weight(
            _NATIVE_STORAGE[weight.storage],
            weight.blocks,
            math.prod(weight.shape)
            * weight.dtype.itemsize
            / (tensor if name in analysis.shard_specs[tensor] else 1),
            weight.is_trained,
            weight.state_ratio,
            weight.lookup_bytes,
            torch.bfloat16.itemsize / weight.dtype.itemsize if unit_of(weight) in narrow else 1,
            bool(weight.expert_layer),
            weight.is_updated_whole,
        )
        for name, weight in analysis.weights.items()
    ]


def _blocks(analysis: ModelAnalysis, sizes: tuple[int, int]) -> list[_native.BlockProfile]:
    def native(each: Pass) -> _native.Pass:
        return _native.Pass(*vars(each).values())

    routed: dict[int, tuple[float, int]] = {}
    for layer in analysis.spread_layers().values():
        # Context ranks have only their own tokens for fused experts, and all for listed ones.
        share = 1 if layer.kind is Kind.LISTED else 1 / sizes[1]
        before, _ = routed.get(layer.block, (0, 1))
        routed[layer.block] = before + layer.routed_bytes * share, layer.experts_per_token
    return [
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
            native(cost.selective),
            cost.selective_bytes,
            *routed.get(index, (0, 1)),
        )
        for index, cost in enumerate(analysis.costs[sizes])
    ]
