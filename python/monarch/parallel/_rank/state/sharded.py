"""A trainer's state, in a form that no plan shows in."""

import copy
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._native import Sharding
from monarch._training.resharding import Held
from monarch.parallel._model.attributes import Changes, Origin, are_equal
from monarch.parallel._model.blocks import Place
from monarch.parallel._optimizers.optimizers import Optimizers
from monarch.parallel._optimizers.state import OptimizerState, Pickled
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.engine import TrainingEngine

#: A weight's or a buffer's name; the label in the optimizer's state, or ""; the shape; the type.
Entry = tuple[str, str, tuple[int, ...], torch.dtype]


@dataclass
class Catalog:
    """All but the values of the tensors that a plan lays out. Checkpoints hold its fields."""

    steps: int
    seed: int | None = None
    #: In a checkpoint: how far `data` has been read, its length, and the fields of its `Sampling`.
    samples: int = 0
    dataset_size: int | None = None
    sampling: dict[str, Any] | None = None
    #: Whether `data` has the order that it has in format 1.
    has_first_order: bool = False
    #: Whether the run began with a `seed=`, which wins over the generator of its loader.
    is_seeded: bool = False
    tensors: dict[str, Entry] = field(default_factory=dict)
    #: The optimizers' settings, the rest of each parameter's state, and all else of theirs. That
    #: is there for each rank if they differ.
    optimizers: dict[str, Any] | None = None
    parameter_states: dict[str, Pickled] = field(default_factory=dict)
    common_states: list[Pickled] = field(default_factory=list)
    #: In format 1, in the place of those two: values by key, and whether each was on a GPU.
    values: dict[str, dict[str, tuple[Any, bool]]] = field(default_factory=dict)
    #: The first data rank's, by module, and the others' if any differs.
    extra_states: dict[str, Any] = field(default_factory=dict)
    other_extra_states: list[dict[str, Any]] = field(default_factory=list)
    #: For each data rank, each stage's. Checkpoints have none.
    attributes: list[list[Changes]] = field(default_factory=list)
    #: Those that the model has got since it was built, and whether each is persistent.
    late_buffers: dict[tuple[str, str], tuple[Tensor, bool]] = field(default_factory=dict)
    #: In a checkpoint of a model that saves and loads in its own way, its `state_dict`: for each
    #: key the name of a weight or a buffer, or else None and the value. Each data rank's is there
    #: if they differ.
    state_dicts: list[dict[str, tuple[str | None, Any]]] = field(default_factory=list)

    def entries(self, of_optimizers: bool) -> list[tuple[str, Entry]]:
        return [item for item in self.tensors.items() if bool(item[1][1]) == of_optimizers]

    def require_data_ranks(self, layout: RankLayout) -> None:
        for what, (first, *others) in (
            ("the extra state of", [self.extra_states, *self.other_extra_states]),
            ("the state_dict's", self.state_dicts or [{}]),
        ):
            if others and layout.size("data", "shard") != (count := 1 + len(others)):
                keys = (
                    k
                    for each in others
                    for k in first | each
                    if not are_equal(first.get(k), each.get(k))
                )
                raise UsageError(
                    f"{what} {next(keys) or 'the model'} differs between {count} data ranks, so "
                    f"data times shard must stay {count}. To keep only the first's, use "
                    "state_dict and load_state_dict"
                )


@dataclass
class State:
    """One rank's, without copies. It outlives its engine."""

    layout: RankLayout
    rank: int
    own: Catalog
    tensors: dict[str, Tensor]
    #: They go on as they are if the plan stays.
    optimizers: Optimizers | None

    @classmethod
    def of(cls, engine: TrainingEngine, origin: Origin) -> "State":
        """The model's, for which it needs no other rank."""
        stage, weights, modules = (
            engine.stage,
            engine.layout.analysis.weights,
            engine.stage.own_modules(),
        )
        own = Catalog(engine.steps, engine.config.seed, attributes=[[origin.changes(modules)]])
        state = cls(engine.layout, engine.rank, own, {}, engine.optimizers)
        for name, tensor in (stage.shards | stage.buffers()).items():
            shape = weights[name].shape if name in weights else tuple(tensor.shape)
            if not tensor.is_sparse:
                state._add(f"model.{name}", (name, "", shape, tensor.dtype), tensor)
        own.extra_states = extra_states_of(modules)
        known = {place for places in stage.buffer_places.values() for place in places}
        own.late_buffers = late_buffers_of(modules, known)
        return state

    def with_optimizers(self, with_attributes: bool = True) -> "State":
        """Adds what their own `state_dict` gives."""
        if self.optimizers:
            found, weights = self.optimizers.state(with_attributes), self.layout.analysis.weights
            self.own.optimizers = self.optimizers.settings()
            self.own.parameter_states, self.own.common_states = found.entries, [found.common]
            for name, tensors in found.tensors.items():
                for label, tensor in tensors.items():
                    entry = name, label, weights[name].shape, tensor.dtype
                    self._add(f"optimizer.state.{name}.{label}", entry, tensor)
        return self

    def _add(self, key: str, entry: Entry, tensor: Tensor) -> None:
        self.own.tensors[key], self.tensors[key] = entry, tensor.detach()

    def catalog(self, world: Any) -> Catalog:
        """Of all ranks. The first copy of each stage speaks for it, and a later stage wins."""
        layout, own = self.layout, copy.copy(self.own)
        is_first_tensor_rank = layout.index(self.rank, "tensor") == 0
        if not is_first_tensor_rank:
            own.extra_states, own.attributes = {}, [[]]
        if self.rank % layout.stride("pipeline"):  # it adds only the tables that are whole on it
            reports_loss = is_first_tensor_rank and layout.index(self.rank, "data") == 0
            tables = layout.plan.tables if reports_loss else {}
            own.tensors = {key: each for key, each in own.tensors.items() if each[0] in tables}
            own.parameter_states = {n: e for n, e in own.parameter_states.items() if n in tables}
            own.optimizers, own.late_buffers = None, {}
        ranks: list[Catalog] = gather(world, own)
        whole = Catalog(own.steps, own.seed, optimizers=ranks[0].optimizers)
        whole.has_first_order, whole.is_seeded = own.has_first_order, own.is_seeded
        whole.attributes = [[] for _ in range(layout.size("data", "shard"))]
        extra_states: list[dict[str, Any]] = [{} for _ in whole.attributes]
        for rank, each in enumerate(ranks):
            whole.tensors |= each.tensors
            whole.parameter_states |= each.parameter_states
            whole.common_states += each.common_states
            whole.late_buffers |= each.late_buffers
            whole.attributes[layout.index(rank, "data", "shard")] += each.attributes[0]
            extra_states[layout.index(rank, "data", "shard")] |= each.extra_states
        whole.common_states = first_unless_any_differs(whole.common_states)
        whole.extra_states, *whole.other_extra_states = first_unless_any_differs(extra_states)
        return whole

    def held(self, key: str, entry: Entry) -> Held:
        return source_of(self.layout, entry), self.tensors.get(key)


def first_unless_any_differs(values: list[Any]) -> list[Any]:
    return values[:1] if all(are_equal(values[0], each) for each in values) else values


def extra_states_of(modules: Mapping[str, nn.Module]) -> dict[str, Any]:
    return {
        name: module.get_extra_state()
        for name, module in modules.items()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def late_buffers_of(
    modules: Mapping[str, nn.Module], known: Collection[Place]
) -> dict[tuple[str, str], tuple[Tensor, bool]]:
    return {
        (name, key): (buffer.detach().cpu(), key not in module._non_persistent_buffers_set)
        for name, module in modules.items()
        for key, buffer in module._buffers.items()
        if type(buffer) is Tensor and (module, key) not in known
    }


def adopt_objects(
    modules: Mapping[str, nn.Module],
    origin: Origin,
    catalog: Catalog,
    data_rank: int,
    device: torch.device,
) -> None:
    """Gives a model all of the catalog that is its own, apart from what a plan lays out."""

    def own(by_data_rank: list[Any]) -> Any:
        return by_data_rank[data_rank if data_rank < len(by_data_rank) else 0]

    for changes in own(catalog.attributes or [[]]):
        origin.adopt(changes, device)
    for (name, key), (buffer, is_persistent) in catalog.late_buffers.items():
        if name in modules:
            vars(modules[name]).pop(key, None)
            modules[name].register_buffer(key, buffer.to(device, copy=True), is_persistent)
    for name, value in own([catalog.extra_states, *catalog.other_extra_states]).items():
        if name in modules:
            modules[name].set_extra_state(value)


def adopt_own_objects(engine: TrainingEngine, origin: Origin, catalog: Catalog) -> None:
    data_rank = engine.layout.index(engine.rank, "data", "shard")
    adopt_objects(engine.stage.own_modules(), origin, catalog, data_rank, engine.device)


def source_of(layout: RankLayout, entry: Entry) -> Sharding:
    """A buffer's value is that of the first rank of the last stage that has it."""
    name, _, shape, _ = entry
    if name in layout.analysis.weights:
        return layout.sharding(name)
    return Sharding(shape, [], [layout.stages_of(name)[-1] * layout.stride("pipeline")])


def target_of(layout: RankLayout, entry: Entry) -> Sharding:
    name, _, shape, _ = entry
    if name in layout.analysis.weights:
        return layout.sharding(name)
    return Sharding(shape, [], layout.ranks_of(name))


def model_destinations(
    engine: TrainingEngine, catalog: Catalog
) -> Iterator[tuple[str, Entry, Held]]:
    """Where each of the model's tensors goes on this rank, for the caller to fill."""
    stage, buffers = engine.stage, engine.stage.buffers()
    for key, entry in catalog.entries(of_optimizers=False):
        name, _, shape, dtype = entry
        destination = stage.shards.get(name)
        if name in buffers:
            stage.set_buffer(
                name, destination := torch.empty(shape, dtype=dtype, device=engine.device)
            )
        yield key, entry, (target_of(engine.layout, entry), destination)


class NewOptimizers:
    """Makes an engine's optimizers, once the model is filled. The caller fills `rooms`, and then
    calls `load`."""

    def __init__(self, engine: TrainingEngine, catalog: Catalog) -> None:
        self._engine, self._catalog = engine, catalog
        self._tensors: dict[str, dict[str, Tensor]] = {}
        engine.steps = catalog.steps
        engine.make_optimizers()

    def destinations(self) -> Iterator[tuple[str, Entry, Held]]:
        engine = self._engine
        for key, entry in self._catalog.entries(of_optimizers=True) if engine.optimizers else ():
            name, label, _, dtype = entry
            destination = None
            if engine.optimizers and name in engine.optimizers.parameters:
                destination = torch.empty_like(engine.stage.shards[name], dtype=dtype)
                self._tensors.setdefault(name, {})[label] = destination
            yield key, entry, (target_of(engine.layout, entry), destination)

    def load(self) -> None:
        engine, catalog = self._engine, self._catalog
        if not ((optimizers := engine.optimizers) and catalog.optimizers):
            return
        if commons := catalog.common_states:
            common = commons[engine.rank if len(commons) == engine.world.size() else 0]
            names = optimizers.parameters.keys() & catalog.parameter_states.keys()
            entries = {name: catalog.parameter_states[name] for name in names}
            optimizers.load(OptimizerState(common, entries, self._tensors))
        else:
            self._load_format_1(optimizers)
        optimizers.adopt(copy.deepcopy(catalog.optimizers))

    def _load_format_1(self, optimizers: Optimizers) -> None:
        for name in optimizers.parameters:
            optimizers.state_of(name).update(self._tensors.get(name, {}))
            for key, (value, is_on_gpu) in self._catalog.values.get(name, {}).items():
                optimizers.state_of(name)[key] = (
                    value.to(self._engine.device) if is_on_gpu else value
                )
