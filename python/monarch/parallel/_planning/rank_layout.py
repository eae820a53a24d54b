"""This module says which blocks, shards and groups each rank has under a plan."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from monarch._native import AxisSplit, Sharding
from monarch.parallel._analysis.results import ModelAnalysis, Storage
from monarch.parallel._batch.split_report import SplitReport
from monarch.parallel._plan import Block, Plan
from monarch.parallel._tensor_parallel.tensor import ShardSpec

#: The ranks are numbered as a mesh with these dimensions, of which the last varies fastest.
_OUTSIDE_IN = "pipeline", "data", "shard", "tensor"


@dataclass
class RankLayout:
    """A layout joins a plan with its model's analysis, and answers what each rank has."""

    analysis: ModelAnalysis
    plan: Plan
    #: Whether the user did not ask for the batch to be split, and so left that to the planner.
    was_left_open: bool = False
    split_report: SplitReport = field(default_factory=SplitReport)

    def __post_init__(self) -> None:
        self.plan = replace(self.plan, notes=self.analysis.notes(self.plan))
        self._shardings: dict[str, Sharding] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_shardings": {}}

    def size(self, *dimensions: str) -> int:
        return math.prod(getattr(self.plan.strategy, name) for name in dimensions)

    def stride(self, dimension: str) -> int:
        return self.size(*_OUTSIDE_IN[_OUTSIDE_IN.index(dimension) + 1 :])

    def index(self, rank: int, *dimensions: str) -> int:
        """Returns its index among its `members`. Give adjacent dimensions, outermost first."""
        return rank // self.stride(dimensions[-1]) % self.size(*dimensions)

    def members(self, rank: int, *dimensions: str) -> range:
        """Returns the ranks that differ from this one only in these dimensions."""
        stride = self.stride(dimensions[-1])
        first = rank - self.index(rank, *dimensions) * stride
        return range(first, first + self.size(*dimensions) * stride, stride)

    @property
    def shard_specs(self) -> dict[str, ShardSpec]:
        return self.analysis.shard_specs[self.size("tensor")]

    @functools.cached_property
    def block_choices(self) -> list[Block]:
        """What the plan has chosen for each block of the model, in order."""
        return [block for stage in self.plan.stages for block in stage.blocks]

    @functools.cached_property
    def _ends(self) -> list[int]:
        return [*itertools.accumulate(len(stage.blocks) for stage in self.plan.stages)]

    def blocks_of(self, stage: int) -> range:
        return range(self._ends[stage - 1] if stage else 0, self._ends[stage])

    def stages_of(self, name: str) -> tuple[int, ...]:
        """Returns the stages that have a weight or a buffer."""
        weight = self.analysis.weights.get(name)
        blocks = weight.blocks if weight else self.analysis.buffers.get(name, range(self._ends[-1]))
        return tuple(sorted({bisect.bisect_right(self._ends, block) for block in blocks}))

    def groups(self, rank: int) -> dict[str, Sequence[int]]:
        """Returns the members of each process group that the rank needs, by the group's name."""
        pipeline_ranks = self.members(rank, "pipeline")
        stage = self.index(rank, "pipeline")
        groups: dict[str, Sequence[int]] = {
            "+".join(dimensions): self.members(rank, *dimensions)
            for dimensions in (["tensor"], ["shard"], ["data"], ["data", "shard"])
        }
        # Statistics need a group of their own, since DDP's sums may begin at any moment.
        if self.analysis.may_take_statistics:
            groups["statistics"] = groups["data+shard"]
        # NCCL runs a group's sends in order, so each direction needs its own.
        groups |= {"down": pipeline_ranks, "up": pipeline_ranks}
        for stages in sorted({*map(self.stages_of, self.analysis.weights)}):
            if stage in stages:
                groups[f"tie {stages}"] = [pipeline_ranks[each] for each in stages]
        return {name: members for name, members in groups.items() if len(members) > 1}

    def ranks_of(self, name: str) -> list[int]:
        """Returns all ranks of the stages that have a weight or a buffer."""
        width = self.stride("pipeline")
        return [stage * width + offset for stage in self.stages_of(name) for offset in range(width)]

    def row_bounds(self, name: str) -> list[int] | None:
        """Returns where each shard rank's rows of a weight begin, and where the last one's end.

        They count within one tensor rank's rows. It is None for a weight that is not sharded.
        """
        weight = self.analysis.weights[name]
        shards = self.size("shard")
        if shards == 1 or weight.storage is Storage.REPLICATED:
            return None
        rows = weight.shape[0]
        shard_spec = self.shard_specs.get(name)
        if shard_spec and shard_spec.axis == 0:
            rows //= self.size("tensor")
        if (owner := self.plan.tables.get(name)) is not None:
            return [rows if rank > owner else 0 for rank in range(shards + 1)]
        rows_each = -(-rows // shards)  # rounded up, as FSDP does
        return [min(rank * rows_each, rows) for rank in range(shards + 1)]

    def sharding(self, name: str) -> Sharding:
        """Returns which pieces of a weight each rank has."""
        if name not in self._shardings:
            self._shardings[name] = self._make_sharding(name)
        return self._shardings[name]

    def _make_sharding(self, name: str) -> Sharding:
        shape = self.analysis.weights[name].shape
        cuts = []
        if shard_spec := self.shard_specs.get(name):
            ranks = self.size("tensor")
            piece = shape[shard_spec.axis] // (shard_spec.repeats * ranks)
            cuts.append(AxisSplit(shard_spec.axis, 1, [rank * piece for rank in range(ranks + 1)]))
        if bounds := self.row_bounds(name):
            cuts.append(AxisSplit(0, self.stride("shard"), bounds))
        return Sharding(shape, cuts, self.ranks_of(name))
