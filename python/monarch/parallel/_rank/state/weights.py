"""The model's whole weights, under its own names: to and from the caller, and for Hugging Face."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._training.resharding import box
from monarch.parallel._deferred_init.recorder import DeferredTensor
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state import whole_model
from monarch.parallel._rank.state.checkpoints import require_fit
from monarch.parallel._rank.state.sharded import State

_EXTRA = "_extra_state"


@dataclass
class Contribution:
    keys: dict[str, str]
    #: By name: the whole's shape, and pieces with their offsets.
    pieces: dict[str, tuple[tuple[int, ...], list[tuple[list[int], Tensor]]]]
    extra_states: dict[str, Any]
    #: Each module's version, which its loading may look at.
    metadata: dict[str, Any] | None = None
    #: In the place of all that, what the whole model's own `state_dict` gave.
    whole: dict[str, Any] | None = None


def contribute(engine: TrainingEngine, state: State) -> Contribution:
    """What this rank is the first to hold."""
    rank, keys = engine.rank, engine.stage.keys
    if whole_model.saves_in_its_own_way(engine.stage.model) or _has_late_buffers(engine, state):
        found = whole_model.gathered(engine, state, state.catalog(engine.world))
        return Contribution({}, {}, {}, whole=None if found is None else found.model.state_dict())
    names = {*keys.values()}
    own = Contribution(keys if rank == 0 else {}, {}, {})
    if rank == 0:
        modules = engine.stage.model.named_modules(remove_duplicate=False)
        own.metadata = {name: {"version": each._version} for name, each in modules}
    for key, entry in state.own.tensors.items():
        sharding, tensor = state.held(key, entry)
        if entry[0] in names and sharding.is_first_holder(rank):
            assert tensor is not None
            pieces = [
                (p.offset, box(tensor, p.local_offset, p.size)) for p in sharding.pieces(rank)
            ]
            own.pieces[entry[0]] = entry[2], pieces or [([0] * tensor.dim(), tensor)]
    if rank % engine.layout.stride("pipeline") == 0:
        extras = state.own.extra_states.items()
        own.extra_states = {f"{name}.{_EXTRA}".lstrip("."): value for name, value in extras}
    return own


def _has_late_buffers(engine: TrainingEngine, state: State) -> bool:
    own = any(is_persistent for _, is_persistent in state.own.late_buffers.values())
    return any(gather(engine.world, own))


def assemble(contributions: list[Contribution]) -> dict[str, Any]:
    if contributions[0].whole is not None:
        return contributions[0].whole
    wholes: dict[str, Any] = {}
    for each in contributions:
        wholes |= each.extra_states
        for name, (shape, pieces) in each.pieces.items():
            for offset, piece in pieces:
                if name not in wholes:
                    wholes[name] = piece.new_empty(shape)
                box(wholes[name], offset, piece.shape).copy_(piece)
    keys = contributions[0].keys
    if strangers := [key for key, name in keys.items() if name not in wholes]:
        raise UsageError(
            f"{strangers[0]} in the model's state_dict is no dense parameter or buffer"
        )
    weights = {key: wholes[name] for key, name in keys.items()}
    return with_metadata(weights, contributions[0].metadata)


def with_metadata(weights: Mapping[str, Any], metadata: Any) -> dict[str, Any]:
    """In the form of torch's `state_dict`."""
    own = collections.OrderedDict(weights)
    vars(own)["_metadata"] = metadata
    return own


def adopt(engine: TrainingEngine, state: State, given: Mapping[str, Any]) -> None:
    stage, keys = engine.stage, engine.stage.keys

    def load(model: nn.Module) -> None:
        try:
            model.load_state_dict(given)
        except RuntimeError as error:
            raise UsageError(f"the model does not take the state_dict: {error}") from error

    if (
        whole_model.loads_in_its_own_way(stage.model)
        or whole_model.saves_in_its_own_way(stage.model)
        or _has_late_buffers(engine, state)
    ):
        whole_model.load_whole(engine, state, [load])
        return
    extras = {key: value for key, value in given.items() if key.endswith(_EXTRA)}
    wholes = {keys.get(key, key): value for key, value in given.items() if key not in extras}
    if strangers := [name for name, value in wholes.items() if not isinstance(value, Tensor)]:
        raise UsageError(f"{strangers[0]} in the weights is no tensor")
    require_fit(
        engine, {name: tuple(each.shape) for name, each in wholes.items()}, "the state_dict"
    )
    for name, shard in stage.shards.items():
        for piece in engine.layout.sharding(name).pieces(engine.rank):
            source = box(wholes[name].detach(), piece.offset, piece.size)
            box(shard, piece.local_offset, piece.size).copy_(source)
    for name, buffer in stage.buffers().items():
        if name in wholes:
            stage.set_buffer(name, wholes[name].to(buffer, copy=True))
    for name, module in stage.own_modules().items():
        if (key := f"{name}.{_EXTRA}".lstrip(".")) in extras:
            module.set_extra_state(extras[key])


def save_pretrained(
    engine: TrainingEngine, state: State, path: Path, options: dict[str, Any]
) -> None:
    """Rank 0 gathers the weights into files that it maps, and calls the model's own method."""
    if not hasattr(engine.stage.model, "save_pretrained"):
        raise UsageError(f"{type(engine.stage.model).__name__} has no save_pretrained: use save")
    catalog = state.catalog(engine.world)
    wanted = {entry[0] for entry in catalog.tensors.values()}
    if hasattr(engine.stage.model, "peft_config"):  # whose files have only the adapters
        trained = {
            name for name, each in engine.layout.analysis.weights.items() if each.requires_grad
        }
        marks = {
            "lora_",
            "modules_to_save",
            "embed",
            "lm_head",
            "wte",
            *engine.stage.model.peft_config,
        }  # type: ignore[misc]
        wanted = {name for name in wanted if name in trained or any(m in name for m in marks)}
    if engine.rank == 0:
        path.mkdir(parents=True, exist_ok=True)
    if found := whole_model.gathered(engine, state, catalog, wanted, path):
        model: Any = found.model
        weights = {
            key: each.detach() if isinstance(each, Tensor) else each
            for key, each in model.state_dict(keep_vars=True).items()
            if not isinstance(each, DeferredTensor)
        }
        model.save_pretrained(path, state_dict=weights, **options)
