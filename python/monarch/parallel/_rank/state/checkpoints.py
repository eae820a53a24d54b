"""This module saves a trainer's state as a checkpoint, and loads one under any plan."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._base.stored_pickles import load_stored
from monarch._runtime.serialization.pickling import dumps
from monarch._torch.modules import is_persistent_buffer
from monarch._training.checkpoint.destinations import destination_at
from monarch._training.checkpoint.manifest import DamagedCheckpointError, Manifest, Writer
from monarch._training.checkpoint.paths import Location
from monarch._training.checkpoint.reader import CheckpointReader
from monarch._training.checkpoint.writer import open_writer
from monarch._training.data.sampling import Sampling
from monarch._training.equality import are_equal
from monarch._training.sharded_state import ShardedState, TensorPieces
from monarch.parallel._model.attributes import AttributeBaseline
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state import format1, ft_checkpoint, whole_model
from monarch.parallel._rank.state.sharded import (
    LoadTarget,
    OptimizerLoader,
    RankState,
    StateMetadata,
    StoredStateDict,
    first_unless_any_differs,
    model_destinations,
    restore_own_modules,
)

_NAMES_SHOWN_MAX = 3


def save(engine: TrainingEngine, state: RankState, metadata: StateMetadata, path: Location) -> None:
    """Writes a checkpoint at `path`, in the place of any earlier one. It is collective."""
    with open_writer(destination_at(path), metadata.steps, engine.world) as writer:
        scratch = writer.partial if isinstance(writer.partial, Path) else None
        writer.write(*capture(engine, state, metadata, scratch))


def capture(
    engine: TrainingEngine, state: RankState, metadata: StateMetadata, scratch: Path | None = None
) -> tuple[ShardedState, Manifest]:
    """Returns what this rank writes of a checkpoint. It is collective, and copies no weight.

    A model with its own `state_dict` code is made whole in a file in `scratch`.
    """
    saved_names = _saved_names(engine)
    saved = dataclasses.replace(
        metadata,
        state_dicts=_own_state_dicts(engine, state, metadata, scratch),
        tensors={key: each for key, each in metadata.tensors.items() if each.name in saved_names},
        late_buffers={
            key: (buffer, is_persistent)
            for key, (buffer, is_persistent) in metadata.late_buffers.items()
            if is_persistent
        },
    )
    tensors = {}
    for key, entry in saved.tensors.items():
        sharding, shard = state.source_shard(key, entry)
        if shard is not None and sharding.is_first_holder(engine.rank):
            tensors[key] = TensorPieces.of_shard(shard, sharding, engine.rank)
    skeleton = dumps(saved.to_fields()) if engine.rank == 0 else None
    return ShardedState(tensors, skeleton), _manifest_of(saved, engine.partition.model)


def read_metadata(engine: TrainingEngine, path: Location, is_verified: bool) -> StateMetadata:
    """Reads a checkpoint's metadata. It is collective, and changes nothing.

    A checkpoint that does not fit is refused here, and unless it `is_verified`, a damaged one too.
    """
    if not path.exists():
        raise UsageError(f"{path} does not exist on the host of rank {engine.rank}")
    try:
        Manifest.read(path)
    except (DamagedCheckpointError, OSError) as error:
        raise UsageError(
            f"{path} is not a checkpoint from save(), or a step-N of a checkpoint_dir: {error}"
        ) from None
    try:
        reader = (CheckpointReader if is_verified else CheckpointReader.verified)(
            path, engine.world
        )
    except DamagedCheckpointError as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    if reader.manifest.writer is Writer.FT:
        metadata = ft_checkpoint.read_metadata(engine, reader)
    elif reader.manifest.format == 1:
        metadata = StateMetadata.from_fields(format1.upgrade_fields(load_stored(reader.skeleton())))
    else:
        metadata = StateMetadata.from_fields(load_stored(reader.skeleton()))
    metadata.bookmark = reader.manifest.details.get("bookmark")
    shapes = {entry.name: entry.shape for _, entry in metadata.entries(of_optimizers=False)}
    require_fit(engine, shapes, str(path))
    metadata.require_data_ranks(engine.layout)
    if engine.optimizers and metadata.optimizers:
        own, stored = engine.optimizers.settings(), metadata.optimizers
        if own["kinds"] != stored["kinds"]:
            raise UsageError(f"{path} is of {stored['kinds']}, not of {own['kinds']}")
        if own["members"] != stored["members"]:
            raise UsageError(
                f"the optimizer of {path} has other parameters, or other groups of them"
            )
    engine.world.barrier().wait()
    return metadata


def load(
    engine: TrainingEngine, baseline: AttributeBaseline, path: Location, metadata: StateMetadata
) -> None:
    """Loads the checkpoint whose metadata `read_metadata` gave. It is collective."""
    reader = CheckpointReader(path, engine.world)

    def fill(targets: Iterable[LoadTarget]) -> None:
        reader.read_into(
            {
                key: TensorPieces.of_shard(shard, sharding, engine.rank)
                for key, _, (sharding, shard) in targets
                if shard is not None
            }
        )

    fill(model_destinations(engine, metadata))
    restore_own_modules(engine, baseline, metadata)
    if whole_model.loads_in_its_own_way(engine.partition.model):
        stored: list[StoredStateDict | None] = [*metadata.state_dicts]
        if not stored:  # the load hooks still run, once for each data rank with its own state
            stored = [None] * (1 + len(metadata.other_extra_states))
        loads = [functools.partial(_load_state_dict, each) for each in stored]
        whole_model.load_whole(engine, RankState.of(engine, baseline), loads)
    optimizers = OptimizerLoader(engine, metadata)
    fill(optimizers.destinations())
    optimizers.load()


def require_fit(engine: TrainingEngine, shapes: dict[str, tuple[int, ...]], source: str) -> None:
    """Refuses unless `shapes` are those of the model's weights and persistent buffers."""
    analysis = engine.layout.analysis
    wanted = {
        *analysis.weights,
        *(name for name in analysis.buffers if name in engine.partition.keys),
    }
    missing = wanted - shapes.keys()
    unknown = shapes.keys() - wanted - _saved_names(engine)
    for names, verb in (missing, "lacks"), (unknown, "has the unknown"):
        if names:
            listing = ", ".join(sorted(names)[:_NAMES_SHOWN_MAX])
            rest = ", ..." if len(names) > _NAMES_SHOWN_MAX else ""
            raise UsageError(f"{source} {verb} {listing}{rest}")
    for name, weight in analysis.weights.items():
        if shapes[name] != weight.shape:
            raise UsageError(
                f"{name} is {weight.shape} in the model, but {shapes[name]} in {source}"
            )


def _manifest_of(metadata: StateMetadata, model: Any) -> Manifest:
    assert metadata.seed is not None
    sampling = metadata.sampling or dataclasses.asdict(Sampling(metadata.seed, None, False))
    details = {"bookmark": metadata.bookmark}
    config: Any = vars(model).get("config")
    if hasattr(config, "to_json_string") and not hasattr(model, "peft_config"):
        with contextlib.suppress(TypeError):  # it is only for `monarch export`
            own = {"architectures": [type(model).__name__]}
            details["model_config"] = json.loads(config.to_json_string()) | own
    return Manifest(Writer.PARALLEL, metadata.steps, metadata.samples, sampling, details)


def _saved_names(engine: TrainingEngine) -> set[str]:
    """Returns the names of the weights and of the persistent buffers."""
    return {*engine.layout.analysis.weights} | {
        name
        for name, places in engine.partition.buffer_registrations.items()
        if any(is_persistent_buffer(module, key) for module, key in places)
    }


def _own_state_dicts(
    engine: TrainingEngine, state: RankState, metadata: StateMetadata, folder: Path | None
) -> list[StoredStateDict]:
    """Returns on rank 0 what the model's own `state_dict` gives for each data rank.

    Only a model with its own code for both saving and loading can use more than its tensors.
    """
    own = engine.partition.model
    if not (whole_model.saves_in_its_own_way(own) and whole_model.loads_in_its_own_way(own)):
        return []
    whole = whole_model.gather_whole(engine, state, metadata, folder=folder)
    if whole is None:
        return []
    saved_names = _saved_names(engine)
    found: list[StoredStateDict] = []
    for model in whole.as_each_data_rank():
        tensors = _tensors_of(model).items()
        names = {_view_identity(each): name for name, each in tensors if name in saved_names}
        names.pop(None, None)
        state_dict: StoredStateDict = {}
        for key, value in model.state_dict().items():
            name = names.get(_view_identity(value))
            state_dict[key] = (name, None) if name else (None, copy.deepcopy(value))
        if found and are_equal(found[0], state_dict):
            state_dict = found[0]  # which frees the copies
        found.append(state_dict)
    return first_unless_any_differs(found)


def _view_identity(value: Any) -> tuple[Any, ...] | None:
    """Returns what is equal for two dense tensors that are the same view of the same memory."""
    if type(value) not in (Tensor, nn.Parameter) or value.is_sparse:
        return None
    return value.data_ptr(), value.shape, value.stride(), value.dtype


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _load_state_dict(stored: StoredStateDict | None, model: nn.Module) -> None:
    """Runs the model's own loading, on the stored `state_dict` or else on its present one.

    The model has the checkpoint's tensors already, so it does no harm if its hooks leave some out.
    """
    state_dict = model.state_dict()
    if stored is not None:
        tensors = _tensors_of(model)
        state_dict.clear()  # which keeps its `_metadata`
        for key, (name, value) in stored.items():
            state_dict[key] = value if name is None else tensors[name].detach()
    if "strict" in inspect.signature(model.load_state_dict).parameters:
        model.load_state_dict(state_dict, strict=False)
    else:
        model.load_state_dict(state_dict)
