"""This module defines what the analysis finds out about a model, for planning and splitting it."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from monarch.parallel._analysis.gradient_clipping import Clipping
from monarch.parallel._analysis.profile import BlockCost
from monarch.parallel._batch.statistics import (
    Statistic,
)
from monarch.parallel._experts.layers import ExpertLayer
from monarch.parallel._model.random_draws import CallSite
from monarch.parallel._pipeline.splitter import TensorKey
from monarch.parallel._plan import Plan
from monarch.parallel._tensor_parallel.tensor import ShardSpec


@dataclass(frozen=True)
class Request:
    """A request says which kinds of plan an analysis is for."""

    precision: str | None = None
    tensor_sizes: frozenset[int] = frozenset({1})
    context_sizes: frozenset[int] = frozenset({1})
    procs: int = 1
    #: Whether tensor ranks split the sequence too. With None they do where that pays.
    sequence: bool | None = None
    needs_experts: bool = False
    #: The blocks of the plan that is to be followed, if there is one.
    planned_blocks: frozenset[str] = frozenset()
    #: Whether even short sequences are to be split, to save memory.
    is_thorough: bool = False
    #: Whether it is for GPUs that this process does not have.
    is_for_absent_gpus: bool = False
    #: Whether it is for `split`, which applies only FSDP and the splits of plain matrices.
    is_in_place: bool = False


class Storage(enum.Enum):
    """This says how the shard ranks keep a weight."""

    #: It is sharded, and FSDP gathers it for the one block that uses it.
    BLOCK = enum.auto()
    #: It is sharded, and FSDP gathers it for a stage's whole call, as for a tied weight.
    STAGE = enum.auto()
    #: Each shard rank has all of it.
    REPLICATED = enum.auto()
    #: It is an embedding table with sparse gradients, whose rows are fetched as they are needed.
    TABLE = enum.auto()


@dataclass
class Weight:
    """This describes one parameter of the model."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    storage: Storage = Storage.REPLICATED
    #: The indices of the blocks that use it.
    blocks: list[int] = field(default_factory=lambda: [0])
    #: Whether an optimizer updates it, and the bytes of that one's state for each byte of it.
    is_trained: bool = False
    state_ratio: float = 0
    #: The bytes of it that are looked up, as an embedding's, for each row of a batch.
    lookup_bytes: float = 0
    #: What the user has set on the parameter, by which an optimizer may group it.
    attributes: dict[str, Any] = field(default_factory=dict)
    has_hooks: bool = False
    #: Whether its optimizer cannot work on shards of it.
    is_updated_whole: bool = False
    #: Whether the model has no use for more of its precision than bfloat16 has.
    is_narrow: bool = False
    #: The name of the layer of experts that it is in, if ranks can spread those.
    expert_layer: str = ""

    @property
    def is_table(self) -> bool:
        return self.storage is Storage.TABLE


@dataclass
class ModelAnalysis:
    """This holds all that planning and splitting need to know about a model."""

    weights: dict[str, Weight]
    #: For each buffer, the indices of the blocks that use it.
    buffers: dict[str, list[int]]
    request: Request
    #: The type that most of the weights' elements have.
    dtype: torch.dtype
    #: The names of the blocks, in the order of their calls. "" is the model itself.
    blocks: list[str] = field(default_factory=lambda: [""])
    #: The fewest rows that the model can be called with.
    rows_min: int = 1
    changing_buffers: set[str] = field(default_factory=set)
    #: For each tensor of the model's result, the dimensions that grow with the batch.
    row_axes: list[list[int]] = field(default_factory=list)
    #: The cost of each block, by the numbers of tensor and context ranks.
    costs: dict[tuple[int, int], list[BlockCost]] = field(
        default_factory=lambda: {(1, 1): [BlockCost()]}
    )
    #: For each number of tensor ranks, the weights that are split, and why other matrices are not.
    shard_specs: dict[int, dict[str, ShardSpec]] = field(default_factory=lambda: {1: {}})
    unsplit: dict[int, dict[str, str]] = field(default_factory=dict)
    #: The blocks whose input context ranks split, and the longest sequence that they have got.
    sequence_blocks: set[str] = field(default_factory=set)
    length: int = 0
    #: The numbers of tensor ranks that split the sequence too.
    sequence_sizes: set[int] = field(default_factory=set)
    #: Whether a thorough request would add any costs.
    could_split_more: bool = False
    expert_layers: dict[str, ExpertLayer] = field(default_factory=dict)
    #: The linear layer whose logits are computed in chunks, or "".
    head: str = ""
    #: For each tensor that the stage splitter logs, the last block that needs it.
    last_uses: dict[TensorKey, int] = field(default_factory=dict)
    #: For each block at which no pipeline stage can begin, the reason.
    forbidden_cuts: dict[int, str] = field(default_factory=dict)
    #: For each field of the strategy that must be 1 or False, the reason.
    unsupported_dimensions: dict[str, str] = field(default_factory=dict)
    sample_rows: int = 1
    #: The statistics that it takes of a whole batch, each with whether evaluation takes it too.
    statistics: dict[Statistic, bool] = field(default_factory=dict)
    #: Whether it has layers that could take any, even if they do not for the sample.
    has_batch_norm: bool = False
    may_take_statistics: bool = False
    #: Random draws that are made once for a batch, as LayerDrop's are: the call sites of torch's,
    #: and the names of the other global generators that make such draws.
    shared_draws: set[CallSite] = field(default_factory=set)
    shared_generators: set[str] = field(default_factory=set)
    #: How its backward pass clips the gradients of activations, if it does.
    clipping: Clipping | None = None
    #: Whether its `forward` may count in an attribute, and whether it may call layers that the
    #: trace has not, or leave out some that it has.
    has_counters: bool = True
    has_other_paths: bool = True

    @property
    def precision(self) -> str | None:
        return self.request.precision

    def serves(self, request: Request) -> bool:
        """Returns whether it has all that another request would find."""
        own = self.request
        same = "precision", "sequence", "needs_experts", "is_thorough"
        return (
            all(getattr(own, name) == getattr(request, name) for name in same)
            and request.planned_blocks in (own.planned_blocks, {*self.blocks})
            and request.tensor_sizes <= own.tensor_sizes | {1}
            and request.context_sizes in (own.context_sizes, {1})
            and (request.context_sizes == {1} or request.tensor_sizes <= own.tensor_sizes)
        )

    def spread_layers(self) -> dict[str, ExpertLayer]:
        """Returns the layers whose experts the ranks can divide among themselves."""
        return {name: each for name, each in self.expert_layers.items() if not each.obstacle}

    def gathers_narrow(self, names: Iterable[str]) -> bool:
        """Returns whether FSDP gathers these weights, which it takes together, in bfloat16."""
        weights = [self.weights[name] for name in names]
        has_wide = any(each.dtype is torch.float32 for each in weights)
        return has_wide and all(each.is_narrow for each in weights)

    @property
    def batches_interact(self) -> bool:
        """Tells whether data ranks must take a step's batches together, and one after another."""
        has_shared_draws = self.shared_draws or self.shared_generators
        return bool(
            self.statistics or self.changing_buffers or self.has_counters or has_shared_draws
        )

    def statistics_in(self, is_training: bool) -> list[Statistic]:
        return [statistic for statistic, always in self.statistics.items() if always or is_training]

    def describe_statistics(self) -> str:
        return " and ".join(statistic.value for statistic in self.statistics)

    def notes(self, plan: Plan) -> list[str]:
        """Tells the user what the plan means for the compiler and the statistics of a batch."""
        strategy = plan.strategy
        notes = self._notes_on_statistics(plan)
        if strategy.compile and (strategy.sequence or strategy.context != 1):
            notes.append("No block is compiled, since the sequence is split")
        return notes

    def _notes_on_statistics(self, plan: Plan) -> list[str]:
        if not self.statistics:
            return []
        subject = self.describe_statistics()
        if (count := plan.strategy.micro_batches) != 1:
            return [
                f"With micro_batches={count}, {subject} will be taken over each micro-batch, on "
                "all data ranks, and not over the whole batch"
            ]
        return [f"One micro-batch, so that {subject} will be taken over the whole batch"]
