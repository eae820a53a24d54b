"""Which rank has what, under a plan."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from monarch._native import Cut, Sharding
from monarch.parallel._analysis.model_analysis import Anatomy
from monarch.parallel._batch.split_report import Findings
from monarch.parallel._plan import Block, Plan
from monarch.parallel._tensor_parallel.tensor import Cutting

_OUTSIDE_IN = "pipeline", "data", "shard", "tensor"


@dataclass
class Layout:
    anatomy: Anatomy
    plan: Plan
    #: Whether the user has not asked for the batch to be split, so that the planner was free to.
    was_left_open: bool = False
    findings: Findings = field(default_factory=Findings)

    def __post_init__(self) -> None:
        self.plan = replace(self.plan, notes=self.anatomy.notes(self.plan))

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
    def cuttings(self) -> dict[str, Cutting]:
        return self.anatomy.cuttings[self.size("tensor")]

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
        weight = self.anatomy.weights.get(name)
        blocks = weight.blocks if weight else self.anatomy.buffers.get(name, range(self._ends[-1]))
        return tuple(sorted({bisect.bisect_right(self._ends, block) for block in blocks}))

    def groups(self, rank: int) -> dict[str, Sequence[int]]:
        """The members of each group that the rank needs, by name."""
        column, stage = self.members(rank, "pipeline"), self.index(rank, "pipeline")
        groups: dict[str, Sequence[int]] = {
            "+".join(dimensions): self.members(rank, *dimensions)
            for dimensions in (["tensor"], ["shard"], ["data"], ["data", "shard"])
        }
        if self.anatomy.may_take_statistics:  # apart from DDP's, whose sums begin at any moment
            groups["statistics"] = groups["data+shard"]
        # NCCL runs a group's sends in order, so each direction needs its own.
        groups |= {"down": column, "up": column}
        for stages in sorted({*map(self.stages_of, self.anatomy.weights)}):
            if stage in stages:
                groups[f"tie {stages}"] = [column[each] for each in stages]
        return {name: members for name, members in groups.items() if len(members) > 1}

    def ranks_of(self, name: str) -> list[int]:
        width = self.stride("pipeline")
        return [stage * width + place for stage in self.stages_of(name) for place in range(width)]

    def row_bounds(self, name: str) -> list[int] | None:
        """Of the shard ranks' rows, within a tensor rank's. None if it is not sharded."""
        weight, shards = self.anatomy.weights[name], self.size("shard")
        if shards == 1 or weight.storage == "whole":
            return None
        rows, cutting = weight.shape[0], self.cuttings.get(name)
        rows //= self.size("tensor") if cutting and cutting.axis == 0 else 1
        if (owner := self.plan.tables.get(name)) is not None:
            return [rows * (rank > owner) for rank in range(shards + 1)]
        return [min(rank * -(-rows // shards), rows) for rank in range(shards + 1)]  # as FSDP's

    def sharding(self, name: str) -> Sharding:
        shape, cuts = self.anatomy.weights[name].shape, []
        if cutting := self.cuttings.get(name):
            ranks = self.size("tensor")
            piece = shape[cutting.axis] // (cutting.repeats * ranks)
            cuts.append(Cut(cutting.axis, 1, [rank * piece for rank in range(ranks + 1)]))
        if bounds := self.row_bounds(name):
            cuts.append(Cut(0, self.stride("shard"), bounds))
        return Sharding(shape, cuts, self.ranks_of(name))
