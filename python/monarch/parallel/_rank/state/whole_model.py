"""The whole model on rank 0, for its own code that saves or loads: overrides and hooks.

Such code expects whole tensors. So it runs on a new model, which has the trainer's weights in a
mapped file, and its attributes. What loading has changed there goes back to the ranks.
"""

import copy
import mmap
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from monarch._groups.groups import gather
from monarch._native import Sharding
from monarch._training.resharding import transfer
from monarch.parallel._deferred_init.deferred_model import DeferredModel
from monarch.parallel._model.attributes import Changes, Origin
from monarch.parallel._model.blocks import places_of
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state.sharded import (
    Catalog,
    Entry,
    State,
    adopt_objects,
    adopt_own_objects,
    extra_states_of,
    late_buffers_of,
    model_destinations,
)

_SAVING = "state_dict", "_save_to_state_dict", "_state_dict_hooks", "_state_dict_pre_hooks"
_LOADING = (
    *("load_state_dict", "_load_from_state_dict"),
    *("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)
_ALIGNMENT = 64
_CPU = torch.device("cpu")


def saves_in_its_own_way(model: nn.Module) -> bool:
    return _has_own_code(model, _SAVING)


def loads_in_its_own_way(model: nn.Module) -> bool:
    return _has_own_code(model, _LOADING)


def _has_own_code(model: nn.Module, names: tuple[str, ...]) -> bool:
    """That of torch's layers only reads older formats, and FSDP's is the plan's."""
    for module in model.modules():
        for found in (getattr(module, name, {}) for name in names):
            for each in found.values() if isinstance(found, dict) else [found]:
                home = getattr(getattr(each, "hook", each), "__module__", None) or ""
                if not home.startswith(("torch.nn.modules.", "torch.distributed.", "torch.jit.")):
                    return True
    return False


class WholeModel:
    """It begins with the first data rank's attributes and extra state."""

    def __init__(self, model: nn.Module, catalog: Catalog) -> None:
        self.model, self._catalog, self._origin = model, catalog, Origin(model)
        self.become(0)

    def become(self, data_rank: int) -> None:
        modules = dict(self.model.named_modules())
        self._origin.replace(Changes(), _CPU)
        adopt_objects(modules, self._origin, self._catalog, data_rank, _CPU)

    def as_each_data_rank(self) -> Iterator[nn.Module]:
        for data_rank in range(len(self._catalog.attributes)):
            self.become(data_rank)
            yield self.model


def gathered(
    engine: TrainingEngine,
    state: State,
    catalog: Catalog,
    wanted: Collection[str] | None = None,
    folder: Path | None = None,
) -> WholeModel | None:
    """On rank 0. Tensors that are not `wanted` keep their first values, and take no memory."""
    entries = [each for each in catalog.entries(False) if wanted is None or each[1][0] in wanted]
    wholes = {} if engine.rank else _mapped([entry for _, entry in entries], folder)
    for key, entry in entries:
        transfer(engine.world, state.held(key, entry), (_on_rank_0(entry), wholes.get(entry[0])))
    if engine.rank:
        return None
    is_split = engine.layout.size("pipeline", "shard", "tensor") > 1
    may_defer = is_split or "pipeline" not in engine.layout.analysis.obstacles
    model = DeferredModel(engine.config.build, engine.config.seed, may_defer).model
    for kind in "_parameters", "_buffers":
        for name, places in places_of(model, kind).items():
            if (whole := wholes.get(name)) is not None:
                if kind == "_parameters":
                    whole = nn.Parameter(whole, engine.layout.analysis.weights[name].requires_grad)
                    vars(whole).update(engine.layout.analysis.weights[name].attributes)
                for module, key in places:
                    getattr(module, kind)[key] = whole
    return WholeModel(model, catalog)


def load_whole(
    engine: TrainingEngine, state: State, loads: Sequence[Callable[[nn.Module], Any]]
) -> None:
    """`loads` has a function for all data ranks, or one for each. No rank changes anything until
    they have returned. The tensors are what the first has left."""
    whole = gathered(engine, state, state.catalog(engine.world))
    loaded, tensors = None, {}
    if whole is not None:
        loaded, extra_states = Catalog(0), list[dict[str, Any]]()
        modules = dict(whole.model.named_modules())
        for data_rank, load in reversed([*enumerate(loads)]):
            whole.become(data_rank)
            origin = Origin(whole.model)
            load(whole.model)
            changes = origin.changes()
            changes.require_portable("a load hook")
            changes.tensors = [(each, engine.device.type != "cpu") for each, _ in changes.tensors]
            loaded.attributes.insert(0, [changes])
            extra_states.insert(0, copy.deepcopy(extra_states_of(modules)))
        loaded.extra_states, *loaded.other_extra_states = extra_states
        places = engine.stage.places | engine.stage.buffer_places
        names = {module: name for name, module in engine.stage.model.named_modules()}
        for name, ((module, key), *_) in places.items():
            tensor = getattr(modules[names[module]], key)
            if tensor is not None and not tensor.is_sparse:
                tensors[name] = tensor.detach()
                loaded.tensors[name] = name, "", tuple(tensor.shape), tensor.dtype
        known = {(modules[names[m]], k) for each in places.values() for m, k in each}
        loaded.late_buffers = late_buffers_of(modules, known)
    loaded = gather(engine.world, loaded)[0]
    for name, entry, destination in model_destinations(engine, loaded):
        transfer(engine.world, (_on_rank_0(entry), tensors.get(name)), destination)
    adopt_own_objects(engine, Origin(engine.stage.model), loaded)


def _on_rank_0(entry: Entry) -> Sharding:
    return Sharding(entry[2], [], [0])


def _mapped(entries: list[Entry], folder: Path | None) -> dict[str, Tensor]:
    """In one file with no name, so that a kill leaves nothing."""
    counts = [torch.Size(shape).numel() for _, _, shape, _ in entries]
    offsets = [0]
    for count, (*_, dtype) in zip(counts, entries, strict=True):
        offsets.append(offsets[-1] + (count * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT)
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, offsets[-1] + 1)  # or a full disk would be a SIGBUS
        memory = mmap.mmap(file.fileno(), 0)
    return {
        name: torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)
        if count
        else torch.empty(shape, dtype=dtype, device="cpu")
        for (name, _, shape, dtype), count, offset in zip(entries, counts, offsets, strict=False)
    }
