"""This module turns a strategy into a request for an analysis, and that analysis into a plan."""

import dataclasses
import math
from collections.abc import Callable, Iterable

from monarch._base.errors import UsageError
from monarch.parallel._analysis.results import ModelAnalysis, Request
from monarch.parallel._cluster import Cluster
from monarch.parallel._plan import Plan
from monarch.parallel._planning.problem import NothingFits, make_plan
from monarch.parallel._strategy import DIMENSIONS, Strategy

#: The planner tries no larger groups, unless the strategy asks for them.
_TENSOR_SIZES = range(1, 17)
_CONTEXT_SIZES = 1, 2, 4, 8, 16, 32, 64


def request_for(requested: Strategy | Plan, procs: int) -> Request:
    """Returns what must be known to plan for it. It refuses sizes that do not fit `procs`."""
    strategy = requested.strategy if isinstance(requested, Plan) else requested
    sizes = [getattr(strategy, name) for name in DIMENSIONS]
    product = math.prod(size or 1 for size in sizes)
    if procs % product or (None not in sizes and product != procs):
        raise UsageError(
            f"{strategy} is for {product} procs, but there are {procs}: data, shard, tensor, "
            "pipeline, expert and context must multiply to that"
        )

    def candidates(fixed: int | None, usual: Iterable[int]) -> frozenset[int]:
        if fixed or sizes.count(None) == 1:
            return frozenset({fixed or procs // product})
        return frozenset(size for size in usual if procs // product % size == 0)

    request = Request(
        strategy.precision,
        candidates(strategy.tensor, _TENSOR_SIZES),
        candidates(strategy.context, _CONTEXT_SIZES),
        procs,
        # A block with a split sequence is not compiled.
        sequence=bool(strategy.sequence) if strategy.compile else strategy.sequence,
        needs_experts=(strategy.expert or 1) > 1,
    )
    if isinstance(requested, Strategy):
        return request
    blocks = frozenset(block.name for stage in requested.stages for block in stage.blocks)
    return dataclasses.replace(request, sequence=bool(strategy.sequence), planned_blocks=blocks)


def best_plan(
    analysis: ModelAnalysis,
    analyze: Callable[[Request], ModelAnalysis],
    cluster: Cluster,
    rows: int,
    strategy: Strategy,
) -> tuple[ModelAnalysis, Plan]:
    """Plans from `analysis`. If nothing fits, it also tries to split shorter sequences."""
    try:
        return analysis, make_plan(analysis, cluster, rows, strategy)
    except NothingFits:
        if analysis.request.is_thorough or not analysis.could_split_more:
            raise
    analysis = analyze(dataclasses.replace(analysis.request, is_thorough=True))
    return analysis, make_plan(analysis, cluster, rows, strategy)
