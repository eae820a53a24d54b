"""This module builds the whole model on rank 0, to run its own overrides and hooks for state dicts.

Such code expects whole tensors. So it runs on a new model, which has the trainer's attributes, and
its weights in a mapped file. What loading has changed there goes back to the ranks.
"""

import copy
import math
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
from monarch._torch.modules import BUFFERS, PARAMETERS, buffer_dict, parameter_dict
from monarch._torch.state_dicts import LOAD_HOOKS, LOAD_METHODS, SAVE_HOOKS, SAVE_METHODS
from monarch._training.resharding import transfer
from monarch.parallel._model.attributes import AttributeBaseline, AttributeChanges
from monarch.parallel._model.blocks import registrations_of
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state.sharded import (
    RankState,
    StateMetadata,
    TensorEntry,
    extra_states_of,
    late_buffers_of,
    model_destinations,
    restore_modules,
    restore_own_modules,
)

#: The methods of a module, and its dicts of hooks, that take part in saving and in loading.
_SAVING = *SAVE_METHODS, *SAVE_HOOKS
_LOADING = *LOAD_METHODS, *LOAD_HOOKS
#: Such code in torch's layers only reads older formats, and FSDP's belongs to the plan.
_TORCH_PACKAGES = "torch.nn.modules.", "torch.distributed.", "torch.jit."
_ALIGNMENT_BYTES = 64
_CPU = torch.device("cpu")


def saves_in_its_own_way(model: nn.Module) -> bool:
    return _has_own_code(model, _SAVING)


def loads_in_its_own_way(model: nn.Module) -> bool:
    return _has_own_code(model, _LOADING)


def _has_own_code(model: nn.Module, names: tuple[str, ...]) -> bool:
    for module in model.modules():
        for name in names:
            found = getattr(module, name, {})
            functions = found.values() if isinstance(found, dict) else [found]
            for function in functions:
                unwrapped = getattr(function, "hook", function)
                if not (getattr(unwrapped, "__module__", None) or "").startswith(_TORCH_PACKAGES):
                    return True
    return False


class WholeModel:
    """A `WholeModel` is an unsplit copy of the model, which can act as that of any data rank.

    It begins with the attributes and the extra state of the first one.
    """

    def __init__(self, model: nn.Module, loss: Any, metadata: StateMetadata) -> None:
        self.model = model
        self._metadata = metadata
        self._baseline = AttributeBaseline(model, loss)
        self.switch_to_data_rank(0)

    def switch_to_data_rank(self, data_rank: int) -> None:
        modules = dict(self.model.named_modules())
        self._baseline.replace(AttributeChanges(), _CPU)
        restore_modules(modules, self._baseline, self._metadata, data_rank, _CPU)

    def as_each_data_rank(self) -> Iterator[nn.Module]:
        for data_rank in range(len(self._metadata.attributes)):
            self.switch_to_data_rank(data_rank)
            yield self.model
        self.switch_to_data_rank(0)  # the model in use shares its globals and class attributes


def gather_whole(
    engine: TrainingEngine,
    state: RankState,
    metadata: StateMetadata,
    wanted: Collection[str] | None = None,
    folder: Path | None = None,
) -> WholeModel | None:
    """Returns the whole model on rank 0, with its weights in a file in `folder`. It is collective.

    Tensors whose names are not `wanted` keep their initial values, and take no memory.
    """
    entries = {
        key: entry
        for key, entry in metadata.entries(of_optimizers=False)
        if wanted is None or entry.name in wanted
    }
    tensors = _mapped_tensors([*entries.values()], folder) if engine.rank == 0 else {}
    for key, entry in entries.items():
        transfer(
            engine.world,
            state.source_shard(key, entry),
            (_on_rank_0(entry), tensors.get(entry.name)),
        )
    if engine.rank != 0:
        return None
    analysis = engine.layout.analysis
    is_split = engine.layout.is_split
    may_defer = is_split or "pipeline" not in analysis.unsupported_dimensions
    with engine.buffers.preserved():
        model = engine.config.build_model(may_defer).model
    for name, places in registrations_of(model, PARAMETERS).items():
        if name in tensors:
            parameter = nn.Parameter(tensors[name], analysis.weights[name].requires_grad)
            vars(parameter).update(analysis.weights[name].attributes)
            for module, key in places:
                parameter_dict(module)[key] = parameter
    for name, places in registrations_of(model, BUFFERS).items():
        if name in tensors:
            for module, key in places:
                buffer_dict(module)[key] = tensors[name]
    return WholeModel(model, engine.config.users_loss, metadata)


def load_whole(
    engine: TrainingEngine, state: RankState, loads: Sequence[Callable[[nn.Module], Any]]
) -> None:
    """Runs `loads` on the whole model, and sends the result to the ranks. It is collective.

    `loads` has one function for all data ranks, or one for each. No rank changes anything until
    they have returned. The tensors are those that the first function leaves.
    """
    whole = gather_whole(engine, state, state.gather_metadata(engine.world))
    own_metadata = None
    tensors: dict[str, Tensor] = {}
    if whole is not None:
        own_metadata = _run_loads(engine, whole, loads)
        tensors = _collect_tensors(engine, whole.model, own_metadata)
    metadata = gather(engine.world, own_metadata)[0]
    for key, entry, destination in model_destinations(engine, metadata):
        transfer(engine.world, (_on_rank_0(entry), tensors.get(key)), destination)
    restore_own_modules(engine, AttributeBaseline(engine.partition.model), metadata)


def _run_loads(
    engine: TrainingEngine, whole: WholeModel, loads: Sequence[Callable[[nn.Module], Any]]
) -> StateMetadata:
    """Returns the attributes and the extra state that each data rank's function has left."""
    metadata = StateMetadata(0)
    extra_states: list[dict[str, Any]] = []
    modules = dict(whole.model.named_modules())
    for data_rank in reversed(range(len(loads))):
        whole.switch_to_data_rank(data_rank)
        baseline = AttributeBaseline(whole.model)
        loads[data_rank](whole.model)
        changes = baseline.changes()
        changes.require_portable("a load hook")
        # The whole model is on the CPU, but the ranks need these tensors on their own device.
        changes.tensors = [(each, engine.device.type != "cpu") for each, _ in changes.tensors]
        metadata.attributes.insert(0, [changes])
        extra_states.insert(0, copy.deepcopy(extra_states_of(modules)))
    metadata.extra_states, *metadata.other_extra_states = extra_states
    return metadata


def _collect_tensors(
    engine: TrainingEngine, model: nn.Module, metadata: StateMetadata
) -> dict[str, Tensor]:
    """Returns the whole model's tensors, and adds them and its late buffers to `metadata`."""
    modules = dict(model.named_modules())
    module_names = {module: name for name, module in engine.partition.model.named_modules()}
    tensors = {}
    known = set()
    for name, own_places in (
        engine.partition.registrations | engine.partition.buffer_registrations
    ).items():
        places = [(modules[module_names[module]], key) for module, key in own_places]
        known.update(places)
        tensor = getattr(*places[0])
        if tensor is not None and not tensor.is_sparse:
            tensors[name] = tensor.detach()
            metadata.tensors[name] = TensorEntry(name, "", tuple(tensor.shape), tensor.dtype)
    metadata.late_buffers = late_buffers_of(modules, known)
    return tensors


def _on_rank_0(entry: TensorEntry) -> Sharding:
    return Sharding(entry.shape, [], [0])


def _mapped_tensors(entries: list[TensorEntry], folder: Path | None) -> dict[str, Tensor]:
    """Makes empty tensors in one mapped file. That has no name, so a kill leaves nothing."""
    offsets = []
    size_bytes = 0
    for entry in entries:
        offsets.append(size_bytes)
        tensor_bytes = math.prod(entry.shape) * entry.dtype.itemsize
        size_bytes += (tensor_bytes // _ALIGNMENT_BYTES + 1) * _ALIGNMENT_BYTES
    with tempfile.TemporaryFile(dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, size_bytes + 1)  # or a full disk would be a SIGBUS
        memory = mmap.mmap(file.fileno(), 0)
    tensors = {}
    for entry, offset in zip(entries, offsets, strict=True):
        if count := math.prod(entry.shape):
            flat = torch.frombuffer(memory, dtype=entry.dtype, count=count, offset=offset)
            tensors[entry.name] = flat.view(entry.shape)
        else:
            tensors[entry.name] = torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
    return tensors
