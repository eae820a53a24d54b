"""This module says which blocks, shards and groups each rank has under a plan."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from monarch._native import AxisSplit, Sharding
from monarch.parallel._analysis.results import ModelAnalysis, Storage
from monarch.parallel._batch.split_report import SplitReport
from monarch.parallel._experts.layers import ExpertLayer
from monarch.parallel._optimizers.whole_updates import Update
from monarch.parallel._plan import Block, Plan
from monarch.parallel._tensor_parallel.tensor import ShardSpec

#: The ranks are numbered as a mesh with these dimensions, of which the last varies fastest.
_OUTSIDE_IN = "pipeline", "data", "shard", "context", "expert", "tensor"
#: The *data ranks* take different samples.
DATA_RANKS = "data", "shard", "expert"
#: A weight is sharded over the *shard ranks*, and one rank's experts over some of those.
SHARD_RANKS = "shard", "context", "expert"
EXPERT_SHARD_RANKS = "shard", "context"
#: These ranks each have a term of a weight's gradient.
GRADIENT_RANKS = "data", *SHARD_RANKS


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

    # Ranks

    def size(self, *dimensions: str) -> int:
        return math.prod(getattr(self.plan.strategy, name) for name in dimensions)

    def stride(self, dimension: str) -> int:
        return self.size(*_OUTSIDE_IN[_OUTSIDE_IN.index(dimension) + 1 :])

    def index(self, rank: int, *dimensions: str) -> int:
        """Returns its index among its `members`. Give the outermost dimension first."""
        index = 0
        for name in dimensions:
            index = index * self.size(name) + rank // self.stride(name) % self.size(name)
        return index

    def members(self, rank: int, *dimensions: str) -> list[int]:
        """Returns the ranks that differ from this one only in these dimensions."""
        members = [rank]
        for name in dimensions:
            stride, own = self.stride(name), self.index(rank, name)
            offsets = [(each - own) * stride for each in range(self.size(name))]
            members = [member + offset for member in members for offset in offsets]
        return members

    def groups(self, rank: int) -> dict[str, Sequence[int]]:
        """Returns the members of each process group that the rank needs, by the group's name."""
        dimensions = {name: [name] for name in ("tensor", "expert", "context", "data")}
        dimensions |= {"shard": [*SHARD_RANKS], "gradients": [*GRADIENT_RANKS]}
        if self.size("context") > 1:
            dimensions["data ranks"] = [*DATA_RANKS]
        if self.size("expert") > 1:
            dimensions["expert shard"] = [*EXPERT_SHARD_RANKS]
        # Statistics need a group of their own, since DDP's sums may begin at any moment.
        if self.analysis.may_take_statistics:
            dimensions["statistics"] = [*DATA_RANKS]
        # NCCL runs a group's sends in order, so each direction needs its own.
        dimensions |= {"down": ["pipeline"], "up": ["pipeline"]}
        groups = {name: self.members(rank, *each) for name, each in dimensions.items()}
        pipeline_ranks, stage = groups["down"], self.index(rank, "pipeline")
        if self.size("interleave") > 1:  # and so do those from the last stage round to the first
            groups |= {"down again": pipeline_ranks, "up again": pipeline_ranks}
        for stages in sorted({*map(self.stages_of, self.analysis.weights)}):
            if stage in stages:
                groups[f"tie {stages}"] = [pipeline_ranks[each] for each in stages]
        return {name: members for name, members in groups.items() if len(members) > 1}

    @property
    def data_ranks_group(self) -> str:
        """The name of the group of the data ranks."""
        return "data ranks" if self.size("context") > 1 else "gradients"

    @property
    def is_split(self) -> bool:
        """Whether a rank has less than the whole model."""
        return self.size("pipeline", "tensor", *SHARD_RANKS) > 1

    @property
    def splits_sequence(self) -> bool:
        """Whether blocks pass on tensors that are split along their sequence."""
        return self.size("context") > 1 or bool(self.plan.strategy.sequence)

    # Blocks

    @functools.cached_property
    def block_choices(self) -> list[Block]:
        """What the plan has chosen for each block of the model, in order."""
        choices = {block.name: block for stage in self.plan.stages for block in stage.blocks}
        return [choices[name] for name in self.analysis.blocks]

    @functools.cached_property
    def _stage_of_block(self) -> list[int]:
        return self.plan.stages_of(self.analysis.blocks)

    def chunks_of(self, stage: int) -> list[range]:
        """Returns the runs of consecutive blocks that a stage has."""
        numbered = itertools.groupby(enumerate(self._stage_of_block), lambda each: each[1])
        runs = ([index for index, _ in run] for its_stage, run in numbered if its_stage == stage)
        return [range(run[0], run[-1] + 1) for run in runs]

    def stages_of(self, name: str) -> tuple[int, ...]:
        """Returns the stages that have a weight or a buffer."""
        weight, stages = self.analysis.weights.get(name), self._stage_of_block
        blocks = weight.blocks if weight else self.analysis.buffers.get(name, range(len(stages)))
        return tuple(sorted({stages[block] for block in blocks}))

    # Weights

    @property
    def shard_specs(self) -> dict[str, ShardSpec]:
        return self.analysis.shard_specs[self.size("tensor")]

    def expert_layer_of(self, name: str) -> ExpertLayer | None:
        """Returns the layer of a weight that the expert ranks divide among themselves."""
        weight = self.analysis.weights.get(name)
        is_spread = weight and weight.expert_layer and self.size("expert") > 1
        return self.analysis.expert_layers[weight.expert_layer] if weight and is_spread else None

    def _expert_rank_of(self, name: str) -> int | None:
        """Returns the only expert rank that has a weight, if it is a listed expert's."""
        layer = self.expert_layer_of(name)
        if layer is None or (expert := layer.weights[name]) is None:
            return None
        return expert // (layer.count // self.size("expert"))

    def holds(self, rank: int, name: str) -> bool:
        """Returns whether the rank is one of `ranks_of` a weight or a buffer."""
        has_expert = self._expert_rank_of(name) in (None, self.index(rank, "expert"))
        return has_expert and self.index(rank, "pipeline") in self.stages_of(name)

    def ranks_of(self, name: str) -> list[int]:
        """Returns all ranks that have a part of a weight, or a buffer."""
        width = self.stride("pipeline")
        ranks = [stage * width + each for stage in self.stages_of(name) for each in range(width)]
        if (owner := self._expert_rank_of(name)) is None:
            return ranks
        return [rank for rank in ranks if self.index(rank, "expert") == owner]

    def shards_of(self, name: str) -> int:
        """Returns over how many ranks FSDP shards a weight, or a table is spread."""
        if self.analysis.weights[name].storage is Storage.REPLICATED:
            return 1
        return self.size(*EXPERT_SHARD_RANKS if self.expert_layer_of(name) else SHARD_RANKS)

    def gathered_shape(self, name: str) -> list[int]:
        """Returns the shape of what the expert and tensor ranks have left a rank of a weight."""
        shape = list(self.analysis.weights[name].shape)
        if self.expert_layer_of(name) and self._expert_rank_of(name) is None:
            shape[0] //= self.size("expert")
        if shard_spec := self.shard_specs.get(name):
            shape[shard_spec.axis] //= self.size("tensor")
        return shape

    def shard_axis(self, name: str) -> int:
        """Returns the axis along which it is sharded. There may be fewer experts than ranks."""
        shape, shards = self.gathered_shape(name), self.shards_of(name)
        is_stack = len(shape) > 2 and self.analysis.weights[name].expert_layer
        return 1 if is_stack and shape[0] % shards and shape[1] % shards == 0 else 0

    def shard_bounds(self, name: str) -> list[int]:
        """Returns where each rank's part of that axis begins, and where the last one's ends."""
        size, shards = self.gathered_shape(name)[self.shard_axis(name)], self.shards_of(name)
        if (owner := self.plan.tables.get(name)) is not None:
            return [size if rank > owner else 0 for rank in range(shards + 1)]
        each = -(-size // shards)  # rounded up, as FSDP does
        return [min(rank * each, size) for rank in range(shards + 1)]

    def sharding(self, name: str) -> Sharding:
        """Returns which pieces of a weight each rank has."""
        if name not in self._shardings:
            shape = self.analysis.weights[name].shape
            self._shardings[name] = Sharding(shape, self._cuts(name), self.ranks_of(name))
        return self._shardings[name]

    def _cuts(self, name: str) -> list[AxisSplit]:
        shape = self.gathered_shape(name)
        layer = self.expert_layer_of(name)
        cuts = []

        def cut_evenly(axis: int, dimension: str, piece: int) -> None:
            bounds = [rank * piece for rank in range(self.size(dimension) + 1)]
            cuts.append(AxisSplit(axis, self.stride(dimension), bounds))

        if layer and self._expert_rank_of(name) is None:
            cut_evenly(0, "expert", shape[0])
        if shard_spec := self.shard_specs.get(name):
            cut_evenly(shard_spec.axis, "tensor", shape[shard_spec.axis] // shard_spec.repeats)
        if self.shards_of(name) > 1:
            stride = self.stride("context" if layer else "expert")
            cuts.append(AxisSplit(self.shard_axis(name), stride, self.shard_bounds(name)))
        return cuts

    # Optimizers

    @functools.cached_property
    def updated_whole(self) -> dict[str, int]:
        """The split weights that one rank updates whole, each with its place among them by size."""
        weights = self.analysis.weights
        names = [name for name in weights if weights[name].is_updated_whole and self._cuts(name)]
        names.sort(key=lambda name: -math.prod(weights[name].shape))
        return {name: place for place, name in enumerate(names)}

    def _copies_of(self, name: str) -> list[list[int]]:
        """Returns the ranks that have a weight, for each copy of the model and each stage."""
        width = self.stride("data")
        return [[*own] for _, own in itertools.groupby(self.ranks_of(name), lambda r: r // width)]

    def _updater_among(self, ranks: list[int], name: str) -> int:
        return ranks[self.updated_whole[name] % len(ranks)]

    def updates_of(self, rank: int) -> dict[str, Update]:
        """Returns those of `updated_whole` of which the rank has a part."""
        updates = {}
        for name in filter(functools.partial(self.holds, rank), self.updated_whole):
            shape = self.analysis.weights[name].shape
            ranks = next(each for each in self._copies_of(name) if rank in each)
            whole = Sharding(shape, [], [self._updater_among(ranks, name)])
            updates[name] = Update(Sharding(shape, self._cuts(name), ranks), whole)
        return updates

    def state_sharding(self, name: str) -> Sharding:
        """Returns which pieces of a weight's optimizer state each rank has."""
        if name not in self.updated_whole:
            return self.sharding(name)
        updaters = [self._updater_among(each, name) for each in self._copies_of(name)]
        return Sharding(self.analysis.weights[name].shape, [], updaters)

    def may_skip_first_rank(self, name: str, is_state: bool) -> bool:
        """Returns whether a stage's first rank may have nothing of a weight, or of its state."""
        is_elsewhere = name in self.plan.tables or self._expert_rank_of(name) is not None
        return is_elsewhere or (is_state and name in self.updated_whole)
