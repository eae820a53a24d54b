"""This module captures and restores a trainer's state, in a form that depends on no plan.

The state has two parts. The *sharded tensors* are those that a plan spreads over the ranks: the
weights, the buffers, and the optimizer's tensors that are shaped like a weight. The *metadata*
describes those, and holds all the rest.
"""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._native import Sharding
from monarch._torch.modules import buffer_dict, is_persistent_buffer
from monarch._torch.state_dicts import EXTRA_STATE
from monarch._training.equality import are_equal
from monarch._training.optimizer_shards import OptimizerShards, PickledState
from monarch._training.resharding import LocalShard
from monarch.parallel._model.attributes import AttributeBaseline, AttributeChanges
from monarch.parallel._model.blocks import Registration
from monarch.parallel._optimizers import closures
from monarch.parallel._optimizers.optimizers import Optimizers
from monarch.parallel._planning.rank_layout import DATA_RANKS, RankLayout
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state import format1


class TensorEntry(NamedTuple):
    """A `TensorEntry` describes one sharded tensor as a whole."""

    #: The name of the weight or the buffer.
    name: str
    #: Its label in that weight's optimizer state, such as "exp_avg", or "" for the weight itself.
    label: str
    shape: tuple[int, ...]
    dtype: torch.dtype


#: A tensor's key and entry, and the shard on this rank that the caller is to fill.
LoadTarget = tuple[str, TensorEntry, LocalShard]
#: For each key of a `state_dict`: the name of a weight or a buffer, or else None and the value.
StoredStateDict = dict[str, tuple[str | None, Any]]


@dataclass
class StateMetadata:
    """`StateMetadata` is a trainer's state without the values of its sharded tensors.

    A checkpoint's skeleton is a dict of these fields, so their names are part of the format.
    """

    steps: int
    seed: int | None = None
    #: In a checkpoint: how far `data` has been read, its length, and the fields of its `Sampling`.
    samples: int = 0
    dataset_size: int | None = None
    sampling: dict[str, Any] | None = None
    #: The place in a stream or a sampler, from `BatchSequence.bookmark`.
    bookmark: str | None = None
    #: Whether `data` keeps the order that it had in format 1.
    has_first_order: bool = False
    #: Whether the run began with a `seed=`, which wins over the generator of its loader.
    is_seeded: bool = False
    #: The sharded tensors, by their keys in a checkpoint.
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    #: What `Optimizers.settings` gave.
    optimizers: dict[str, Any] | None = None
    #: The `entries` of the `OptimizerShards`.
    parameter_states: dict[str, PickledState] = field(default_factory=dict)
    #: The `common` part of the `OptimizerShards`: once, or for each rank if they differ.
    common_states: list[PickledState] = field(default_factory=list)
    #: Format 1 has this in the place of those two.
    format_1_values: format1.OptimizerValues = field(default_factory=dict)
    #: The first data rank's extra state by module, and the other data ranks' if any differs.
    extra_states: dict[str, Any] = field(default_factory=dict)
    other_extra_states: list[dict[str, Any]] = field(default_factory=list)
    #: The changes of plain attributes, by data rank and by stage. Checkpoints have none.
    attributes: list[list[AttributeChanges]] = field(default_factory=list)
    #: What the optimizers' hooks and schedules keep in variables. Checkpoints have none either.
    optimizer_variables: dict[int, Any] = field(default_factory=dict)
    #: The buffers that were registered after the build, each with whether it is persistent.
    late_buffers: dict[tuple[str, str], tuple[Tensor, bool]] = field(default_factory=dict)
    #: In a checkpoint of a model that saves and loads in its own way: its `state_dict`, once or
    #: for each data rank if they differ.
    state_dicts: list[StoredStateDict] = field(default_factory=list)
    #: Why only `load(resume=False)` can take this checkpoint, if that is so.
    resume_obstacle: str = ""

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "StateMetadata":
        tensors = {key: TensorEntry(*entry) for key, entry in fields["tensors"].items()}
        return cls(**{**fields, "tensors": tensors})

    def to_fields(self) -> dict[str, Any]:
        """Returns what a checkpoint holds. It names none of our classes, so those may move."""
        fields = vars(self) | {"tensors": {key: tuple(each) for key, each in self.tensors.items()}}
        del fields["attributes"], fields["format_1_values"], fields["resume_obstacle"]
        del fields["optimizer_variables"]
        del fields["bookmark"]  # which is in the manifest
        return fields

    def entries(self, of_optimizers: bool) -> list[tuple[str, TensorEntry]]:
        """Lists the optimizers' tensors, or else the model's."""
        tensors = self.tensors.items()
        return [(key, entry) for key, entry in tensors if bool(entry.label) == of_optimizers]

    def require_data_ranks(self, layout: RankLayout) -> None:
        """Refuses another number of data ranks if some state differs between them."""
        for what, (first, *others) in (
            ("the extra state of", [self.extra_states, *self.other_extra_states]),
            ("the state_dict's", self.state_dicts or [{}]),
        ):
            count = 1 + len(others)
            if others and layout.size(*DATA_RANKS) != count:
                differing = (
                    key
                    for other in others
                    for key in first | other
                    if not are_equal(first.get(key), other.get(key))
                )
                raise UsageError(
                    f"{what} {next(differing) or 'the model'} differs between {count} data ranks, "
                    f"so data times shard times expert must stay {count}. To keep only the "
                    "first's, use state_dict and load_state_dict"
                )


@dataclass
class RankState:
    """A `RankState` is one rank's part of the state. It copies nothing, and outlives its engine."""

    layout: RankLayout
    rank: int
    #: The metadata of what this rank holds.
    metadata: StateMetadata
    #: This rank's shards, by key.
    tensors: dict[str, Tensor]
    #: The live optimizers, which go on as they are if the plan stays.
    optimizers: Optimizers | None

    @classmethod
    def of(cls, engine: TrainingEngine, baseline: AttributeBaseline) -> "RankState":
        """Captures the model's state. It needs no other rank."""
        partition = engine.partition
        weights = engine.layout.analysis.weights
        modules = partition.own_modules()
        own = StateMetadata(
            engine.steps, engine.config.seed, attributes=[[baseline.changes(modules)]]
        )
        state = cls(engine.layout, engine.rank, own, {}, engine.optimizers)
        for name, tensor in (partition.shards | partition.buffers()).items():
            shape = weights[name].shape if name in weights else tuple(tensor.shape)
            if not tensor.is_sparse:
                state._add(f"model.{name}", TensorEntry(name, "", shape, tensor.dtype), tensor)
        own.extra_states = extra_states_of(modules)
        known = {place for places in partition.buffer_registrations.values() for place in places}
        own.late_buffers = late_buffers_of(modules, known)
        return state

    def with_optimizers(self, with_attributes: bool = True) -> "RankState":
        """Adds what the optimizers' own `state_dict` gives, and returns this object."""
        if self.optimizers:
            shards = self.optimizers.state(with_attributes)
            weights = self.layout.analysis.weights
            self.metadata.optimizers = self.optimizers.settings()
            if with_attributes:
                self.metadata.optimizer_variables = closures.values_of(self.optimizers.variables)
            self.metadata.parameter_states = shards.entries
            self.metadata.common_states = [shards.common]
            for name, tensors in shards.tensors.items():
                for label, tensor in tensors.items():
                    entry = TensorEntry(name, label, weights[name].shape, tensor.dtype)
                    self._add(f"optimizer.state.{name}.{label}", entry, tensor)
        return self

    def gather_metadata(self, world: Any) -> StateMetadata:
        """Gathers the metadata of the whole state. It is collective.

        The first rank of each stage reports for that stage, and a later stage wins.
        """
        layout, own = self.layout, self.metadata
        by_rank: list[StateMetadata] = gather(world, self._reported_metadata())
        whole = StateMetadata(own.steps, own.seed, optimizers=by_rank[0].optimizers)
        whole.has_first_order = own.has_first_order
        whole.is_seeded = own.is_seeded
        whole.bookmark = own.bookmark
        whole.optimizer_variables = by_rank[0].optimizer_variables
        whole.attributes = [[] for _ in range(layout.size(*DATA_RANKS))]
        extra_states: list[dict[str, Any]] = [{} for _ in whole.attributes]
        for rank, reported in enumerate(by_rank):
            data_rank = layout.index(rank, *DATA_RANKS)
            whole.tensors |= reported.tensors
            whole.parameter_states |= reported.parameter_states
            whole.common_states += reported.common_states
            whole.late_buffers |= reported.late_buffers
            whole.attributes[data_rank] += reported.attributes[0]
            extra_states[data_rank] |= reported.extra_states
        whole.common_states = first_unless_any_differs(whole.common_states)
        whole.extra_states, *whole.other_extra_states = first_unless_any_differs(extra_states)
        return whole

    def source_shard(self, key: str, entry: TensorEntry) -> LocalShard:
        """Returns this rank's shard of a tensor, as the source of a transfer or a save."""
        return source_sharding(self.layout, entry), self.tensors.get(key)

    def _add(self, key: str, entry: TensorEntry, tensor: Tensor) -> None:
        self.metadata.tensors[key] = entry
        self.tensors[key] = tensor.detach()

    def _reported_metadata(self) -> StateMetadata:
        """Returns this rank's metadata, without what another rank reports."""
        layout, own = self.layout, copy.copy(self.metadata)
        if layout.index(self.rank, "context", "tensor"):
            own.extra_states = {}
            own.attributes = [[]]
        is_first_of_stage = self.rank % layout.stride("pipeline") == 0
        if not is_first_of_stage:
            is_first_copy = layout.index(self.rank, "data") == 0

            def reports(name: str, is_state: bool) -> bool:
                return is_first_copy and layout.may_skip_first_rank(name, is_state)

            own.tensors = {k: e for k, e in own.tensors.items() if reports(e.name, bool(e.label))}
            own.parameter_states = {
                n: e for n, e in own.parameter_states.items() if reports(n, True)
            }
            own.optimizers = None
            own.late_buffers = {}
        return own


def first_unless_any_differs(values: list[Any]) -> list[Any]:
    return values[:1] if all(are_equal(values[0], each) for each in values) else values


def extra_state_key(module_name: str) -> str:
    return f"{module_name}.{EXTRA_STATE}" if module_name else EXTRA_STATE


def extra_states_of(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    return {
        name: module.get_extra_state()
        for name, module in modules.items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def late_buffers_of(
    modules: Mapping[str, nn.Module], known: Collection[Registration]
) -> dict[tuple[str, str], tuple[Tensor, bool]]:
    return {
        (name, key): (buffer.detach().cpu(), is_persistent_buffer(module, key))
        for name, module in modules.items()
        for key, buffer in buffer_dict(module).items()
        if type(buffer) is Tensor and (module, key) not in known
    }


def restore_modules(
    modules: Mapping[str, nn.Module],
    baseline: AttributeBaseline,
    metadata: StateMetadata,
    data_rank: int,
    device: torch.device,
) -> None:
    """Gives the modules their attributes, late buffers and extra state, as of one data rank."""

    def own_or_first(by_data_rank: list[Any]) -> Any:
        return by_data_rank[data_rank if data_rank < len(by_data_rank) else 0]

    for changes in own_or_first(metadata.attributes or [[]]):
        baseline.adopt(changes, device)
    for (name, key), (buffer, is_persistent) in metadata.late_buffers.items():
        if name in modules:
            vars(modules[name]).pop(key, None)
            modules[name].register_buffer(key, buffer.to(device, copy=True), is_persistent)
    for name, value in own_or_first([metadata.extra_states, *metadata.other_extra_states]).items():
        if name in modules:
            modules[name].set_extra_state(value)


def restore_own_modules(
    engine: TrainingEngine, baseline: AttributeBaseline, metadata: StateMetadata
) -> None:
    """Calls `restore_modules` for the modules and the data rank of this engine."""
    data_rank = engine.layout.index(engine.rank, *DATA_RANKS)
    restore_modules(engine.partition.own_modules(), baseline, metadata, data_rank, engine.device)


def source_sharding(
    layout: RankLayout, entry: tuple[str, str, tuple[int, ...], torch.dtype]
) -> Sharding:
    """Returns the sharding from which a tensor is read.

    A buffer is read from the first rank of the last stage that has it.
    """
    name, label, shape, _ = entry
    if name in layout.analysis.weights:
        return layout.state_sharding(name) if label else layout.sharding(name)
    return Sharding(shape, [], [layout.stages_of(name)[-1] * layout.stride("pipeline")])


def target_sharding(layout: RankLayout, entry: TensorEntry) -> Sharding:
    """Returns the sharding to which a tensor is written. A buffer goes to all its holders."""
    if entry.name in layout.analysis.weights:
        return source_sharding(layout, entry)
    return Sharding(entry.shape, [], layout.ranks_of(entry.name))


def model_destinations(engine: TrainingEngine, metadata: StateMetadata) -> Iterator[LoadTarget]:
    """Yields a destination for each weight and buffer. A buffer is made anew, in its new shape."""
    partition = engine.partition
    buffers = partition.buffers()
    for key, entry in metadata.entries(of_optimizers=False):
        destination = partition.shards.get(entry.name)
        if entry.name in buffers:
            destination = torch.empty(entry.shape, dtype=entry.dtype, device=engine.device)
            partition.set_buffer(entry.name, destination)
        yield key, entry, (target_sharding(engine.layout, entry), destination)


class OptimizerLoader:
    """An `OptimizerLoader` makes an engine's optimizers anew, and gives them a stored state.

    Load the weights before making one. Then fill its `destinations`, and call `load`.
    """

    def __init__(self, engine: TrainingEngine, metadata: StateMetadata) -> None:
        self._engine = engine
        self._metadata = metadata
        self._tensors: dict[str, dict[str, Tensor]] = {}
        engine.steps = metadata.steps
        engine.make_optimizers()

    def destinations(self) -> Iterator[LoadTarget]:
        """Yields a destination for each sharded tensor of the optimizers."""
        engine = self._engine
        if not engine.optimizers:
            return
        for key, entry in self._metadata.entries(of_optimizers=True):
            destination = None
            if entry.name in engine.optimizers.parameters:
                parameter = engine.optimizers.parameters[entry.name]
                destination = torch.empty_like(parameter, dtype=entry.dtype)
                self._tensors.setdefault(entry.name, {})[entry.label] = destination
            yield key, entry, (target_sharding(engine.layout, entry), destination)

    def load(self) -> None:
        engine, metadata = self._engine, self._metadata
        optimizers = engine.optimizers
        if not (optimizers and metadata.optimizers):
            return
        if metadata.common_states:
            has_one_for_each_rank = len(metadata.common_states) == engine.world.size()
            common = metadata.common_states[engine.rank if has_one_for_each_rank else 0]
            optimizers.load(OptimizerShards(common, metadata.parameter_states, self._tensors))
        else:
            format1.load_optimizers(
                optimizers, metadata.format_1_values, self._tensors, engine.device
            )
        optimizers.load_settings(copy.deepcopy(metadata.optimizers))
        closures.put_values(optimizers.variables, metadata.optimizer_variables)
