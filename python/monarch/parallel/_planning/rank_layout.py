"""Which rank has what, under a plan."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from monarch._native import Cut, Sharding
from monarch.parallel._analysis.model_analysis import ModelAnalysis
from monarch.parallel._batch.split_report import SplitReport
from monarch.parallel._plan import Block, Plan
from monarch.parallel._tensor_parallel.tensor import ShardSpec

_OUTSIDE_IN = "pipeline", "data", "shard", "tensor"


@dataclass
class RankLayout:
    analysis: ModelAnalysis
    plan: Plan
    #: Whether the user has not asked for the batch to be split, so that the planner was free to.
    was_left_open: bool = False
    split_report: SplitReport = field(default_factory=SplitReport)

    def __post_init__(self) -> None:
        self.plan = replace(self.plan, notes=self.analysis.notes(self.plan))

    def size(self, *dimensions: str) -> int:
        return math.prod(getattr(self.plan.strategy, name) for name in dimensions)

    def stride(self, dimension: str) -> int:
        return self.size(*_OUTSIDE_IN[_OUTSIDE_IN.index(dimension) + 1 :])

    def index(self, rank: int, *dimensions: str) -> int:
        """Its place among its `members`. The dimensions are neighbours, from the outside in."""
        return rank // self.stride(dimensions[-1]) % self.size(*dimensions)

    def members(self, rank: int, *dimensions: str) -> range:
        """The ranks that differ from it only in these."""
        stride = self.stride(dimensions[-1])
        first = rank - self.index(rank, *dimensions) * stride
        return range(first, first + self.size(*dimensions) * stride, stride)

    @property
    def shard_specs(self) -> dict[str, ShardSpec]:
        return self.analysis.shard_specs[self.size("tensor")]

    @functools.cached_property
    def choices(self) -> list[Block]:
        return [block for stage in self.plan.stages for block in stage.blocks]

    @functools.cached_property
    def _ends(self) -> list[int]:
        return [*itertools.accumulate(len(stage.blocks) for stage in self.plan.stages)]

    def blocks_of(self, stage: int) -> range:
        return range(self._ends[stage - 1] if stage else 0, self._ends[stage])

    def stages_of(self, name: str) -> tuple[int, ...]:
        """Of a weight or a buffer."""
        weight = self.analysis.weights.get(name)
        blocks = weight.blocks if weight else self.analysis.buffers.get(name, range(self._ends[-1]))
        return tuple(sorted({bisect.bisect_right(self._ends, block) for block in blocks}))

    def groups(self, rank: int) -> dict[str, Sequence[int]]:
        """The members of each group that the rank needs, by name."""
        column, stage = self.members(rank, "pipeline"), self.index(rank, "pipeline")
        groups: dict[str, Sequence[int]] = {
            "+".join(dimensions): self.members(rank, *dimensions)
            for dimensions in (["tensor"], ["shard"], ["data"], ["data", "shard"])
        }
        if self.analysis.may_take_statistics:  # apart from DDP's, whose sums begin at any moment
            groups["statistics"] = groups["data+shard"]
        # NCCL runs a group's sends in order, so each direction needs its own.
        groups |= {"down": column, "up": column}
        for stages in sorted({*map(self.stages_of, self.analysis.weights)}):
            if stage in stages:
                groups[f"tie {stages}"] = [column[each] for each in stages]
        return {name: members for name, members in groups.items() if len(members) > 1}

    def ranks_of(self, name: str) -> list[int]:
        width = self.stride("pipeline")
        return [stage * width + place for stage in self.stages_of(name) for place in range(width)]

    def row_bounds(self, name: str) -> list[int] | None:
        """Of the shard ranks' rows, within a tensor rank's. None if it is not sharded."""
        weight, shards = self.analysis.weights[name], self.size("shard")
        if shards == 1 or weight.storage == "whole":
            return None
        rows, shard_spec = weight.shape[0], self.shard_specs.get(name)
        rows //= self.size("tensor") if shard_spec and shard_spec.axis == 0 else 1
        if (owner := self.plan.tables.get(name)) is not None:
            return [rows * (rank > owner) for rank in range(shards + 1)]
        return [min(rank * -(-rows // shards), rows) for rank in range(shards + 1)]  # as FSDP's

    def sharding(self, name: str) -> Sharding:
        shape, cuts = self.analysis.weights[name].shape, []
        if shard_spec := self.shard_specs.get(name):
            ranks = self.size("tensor")
            piece = shape[shard_spec.axis] // (shard_spec.repeats * ranks)
            cuts.append(Cut(shard_spec.axis, 1, [rank * piece for rank in range(ranks + 1)]))
        if bounds := self.row_bounds(name):
            cuts.append(Cut(0, self.stride("shard"), bounds))
        return Sharding(shape, cuts, self.ranks_of(name))
