"""Saves and loads a trainer's state in torch's distributed format, in which no plan shows."""

import contextlib
import copy
import functools
import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import (
    planner,
    planner_helpers,
    state_dict_loader,
    state_dict_saver,
)
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import MetadataIndex

from monarch._base.errors import UsageError
from monarch._base.stored_pickles import load_stored
from monarch._groups.groups import gather
from monarch._runtime.serialization.pickling import dumps
from monarch._training.checkpoint import directory as files
from monarch._training.resharding import Held, box
from monarch.parallel._model.attributes import Origin, are_equal
from monarch.parallel._rank.engine import TrainingEngine
from monarch.parallel._rank.state import whole_model
from monarch.parallel._rank.state.checkpoint_files import (
    CATALOG,
    commit,
    locate,
    read_manifest,
    staging,
)
from monarch.parallel._rank.state.sharded import (
    Catalog,
    Entry,
    NewOptimizers,
    State,
    adopt_own_objects,
    first_unless_any_differs,
    model_destinations,
)

FORMAT = 2
_FORMATS_READ = 1, FORMAT

#: By a tensor's key and the offset of a piece.
_Pieces = dict[tuple[str, torch.Size], Tensor]


def save(engine: TrainingEngine, state: State, catalog: Catalog, path: Path) -> None:
    world, rank = engine.world, engine.rank
    with contextlib.nullcontext(None) if rank else staging(path) as own_folder:
        partial: Path = gather(world, own_folder)[0]
        if not partial.is_dir():
            raise UsageError(f"this host does not see rank 0's {partial.parent}: it must be shared")
        catalog.state_dicts = _own_state_dicts(engine, state, catalog, partial)
        saved = _saved_names(engine)
        catalog.tensors = {key: each for key, each in catalog.tensors.items() if each[0] in saved}
        catalog.late_buffers = {key: each for key, each in catalog.late_buffers.items() if each[1]}
        catalog.attributes = []
        held = ((key, state.held(key, entry)) for key, entry in catalog.tensors.items())
        pieces = _pieces(((key, h) for key, h in held if h[0].is_first_holder(rank)), rank)
        writer = dcp.FileSystemWriter(partial, per_thread_copy_ahead=0)  # type: ignore[attr-defined]
        _plainly(
            state_dict_saver.save,
            storage_writer=writer,
            planner=_Saver(pieces, catalog),
            process_group=world,
        )
        written = [*partial.glob(f"__{rank}_*")]
        if rank == 0:
            files.write(partial / CATALOG, dumps(vars(catalog)))
            written += partial / CATALOG, partial / ".metadata"
        sums = gather(world, {file.name: files.checksum(file) for file in written})
        if rank == 0:
            listed = {name: value for each in sums for name, value in each.items()}
            commit(partial, path, {"format": FORMAT, "steps": catalog.steps, "files": listed})


def _saved_names(engine: TrainingEngine) -> set[str]:
    """The weights, and the buffers that are persistent."""
    return {*engine.layout.analysis.weights} | {
        name
        for name, places in engine.stage.buffer_places.items()
        if any(key not in module._non_persistent_buffers_set for module, key in places)
    }


def _own_state_dicts(
    engine: TrainingEngine, state: State, catalog: Catalog, folder: Path
) -> list[dict[str, tuple[str | None, Any]]]:
    """Only a model with its own code for both directions can use more than its tensors."""
    own = engine.stage.model
    if not (whole_model.saves_in_its_own_way(own) and whole_model.loads_in_its_own_way(own)):
        return []
    if (whole := whole_model.gathered(engine, state, catalog, folder=folder)) is None:
        return []

    def identity(value: Any) -> Any:
        is_dense = type(value) in (Tensor, nn.Parameter) and not value.is_sparse
        return is_dense and (value.data_ptr(), value.shape, value.stride(), value.dtype)

    saved, found = _saved_names(engine), []
    for model in whole.as_each_data_rank():
        names = {identity(each): name for name, each in _tensors_of(model).items() if name in saved}
        names.pop(False, None)
        found.append(
            {
                key: (name, None)
                if (name := names.get(identity(value)))
                else (None, copy.deepcopy(value))
                for key, value in model.state_dict().items()
            }
        )
        if len(found) > 1 and are_equal(found[0], found[-1]):
            found[-1] = found[0]  # which frees its copies
    return first_unless_any_differs(found)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def read_catalog(engine: TrainingEngine, path: Path) -> Catalog:
    """It refuses a checkpoint that is damaged or does not fit, before anything has changed."""
    manifest = read_manifest(path)
    if (version := manifest["format"]) not in _FORMATS_READ:
        raise UsageError(
            f"{path} has the format {version!r}, and this release reads only those up to {FORMAT}"
        )
    for name, expected in sorted(manifest["files"].items())[engine.rank :: engine.world.size()]:
        if not (file := locate(path, manifest, name)).is_file() or files.checksum(file) != expected:
            raise UsageError(f"{path} is damaged: {name} is not as it was written")
    engine.world.barrier().wait()
    catalog = Catalog(**load_stored(locate(path, manifest, CATALOG).read_bytes()))
    catalog.has_first_order |= version == 1
    stored = {entry[0]: entry[2] for _, entry in catalog.entries(of_optimizers=False)}
    require_fit(engine, stored, str(path))
    catalog.require_data_ranks(engine.layout)
    if engine.optimizers and catalog.optimizers:
        own = engine.optimizers.settings()
        if own["kinds"] != catalog.optimizers["kinds"]:
            raise UsageError(f"{path} is of {catalog.optimizers['kinds']}, not of {own['kinds']}")
        if own["members"] != catalog.optimizers["members"]:
            raise UsageError(
                f"the optimizer of {path} has other parameters, or other groups of them"
            )
    engine.world.barrier().wait()
    return catalog


def require_fit(engine: TrainingEngine, shapes: dict[str, tuple[int, ...]], source: str) -> None:
    analysis = engine.layout.analysis
    wanted = {*analysis.weights, *(name for name in analysis.buffers if name in engine.stage.keys)}
    unknown = {*shapes} - wanted - _saved_names(engine)
    for names, verb in ((wanted - {*shapes}, "lacks"), (unknown, "has the unknown")):
        if names:
            raise UsageError(
                f"{source} {verb} {', '.join(sorted(names)[:3])}{', ...' * (len(names) > 3)}"
            )
    for name, weight in analysis.weights.items():
        if shapes[name] != weight.shape:
            raise UsageError(
                f"{name} is {weight.shape} in the model, but {shapes[name]} in {source}"
            )


def load(engine: TrainingEngine, origin: Origin, path: Path, catalog: Catalog) -> None:
    def fill(destinations: Iterable[tuple[str, Entry, Held]]) -> None:
        loader = _Loader(_pieces(((key, held) for key, _, held in destinations), engine.rank))
        reader = dcp.FileSystemReader(path)  # type: ignore[attr-defined]
        reader.fs = _Files(read_manifest(path))
        _plainly(
            state_dict_loader.load,
            storage_reader=reader,
            planner=loader,
            process_group=engine.world,
        )

    fill(model_destinations(engine, catalog))
    adopt_own_objects(engine, origin, catalog)
    if whole_model.loads_in_its_own_way(engine.stage.model):
        unstored = [None] * (1 + len(catalog.other_extra_states))
        loads = [
            functools.partial(_load_state_dict, each) for each in catalog.state_dicts or unstored
        ]
        whole_model.load_whole(engine, State.of(engine, origin), loads)
    optimizers = NewOptimizers(engine, catalog)
    fill(optimizers.destinations())
    optimizers.load()


def _load_state_dict(stored: dict[str, tuple[str | None, Any]] | None, model: nn.Module) -> None:
    """The model has the checkpoint's tensors already, also those that its hooks leave out."""
    given, tensors = model.state_dict(), _tensors_of(model)
    if stored is not None:
        given.clear()  # which keeps its metadata
        for key, (name, value) in stored.items():
            given[key] = value if name is None else tensors[name].detach()
    is_strict = "strict" not in inspect.signature(model.load_state_dict).parameters
    model.load_state_dict(given, **{} if is_strict else {"strict": False})


class _Files(FileSystem):
    def __init__(self, manifest: dict[str, Any]) -> None:
        self._manifest = manifest

    def concat_path(self, path: str | os.PathLike[str], suffix: str) -> Path:
        return locate(Path(path), self._manifest, suffix)


def _plainly(action: Any, **options: Any) -> None:
    try:
        action({}, **options)
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]  # which is no Exception
        raise next(iter(error.failures.values()))[0] from None


def _pieces(tensors: Iterable[tuple[str, Held]], rank: int) -> _Pieces:
    return {
        (key, torch.Size(piece.offset)): box(tensor, piece.local_offset, piece.size)
        for key, (sharding, tensor) in tensors
        if tensor is not None
        for piece in sharding.pieces(rank)
    }


class _Saver(dcp.DefaultSavePlanner):  # type: ignore[name-defined, misc]
    def __init__(self, pieces: _Pieces, catalog: Catalog) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces, self._catalog = pieces, catalog

    def create_local_plan(self) -> planner.SavePlan:
        items = [
            planner.WriteItem(
                MetadataIndex(key, offset),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    dcp.ChunkStorageMetadata(offset, piece.shape),  # type: ignore[attr-defined]
                    dcp.metadata.TensorProperties(piece.dtype),
                    torch.Size(self._catalog.tensors[key][2]),
                ),
            )
            for (key, offset), piece in self._pieces.items()
        ]
        self.plan = planner.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: Any) -> Tensor:
        return self._pieces[write_item.index.fqn, write_item.index.offset].contiguous()


class _Loader(dcp.DefaultLoadPlanner):  # type: ignore[name-defined, misc]
    def __init__(self, pieces: _Pieces) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> planner.LoadPlan:
        items = []
        for (key, offset), piece in self._pieces.items():
            chunks = [dcp.ChunkStorageMetadata(offset, piece.shape)]  # type: ignore[attr-defined]
            stored = self.metadata.state_dict_metadata[key]
            items += planner_helpers.create_read_items_for_chunk_list(key, stored, chunks)
        return planner.LoadPlan(items)

    def resolve_tensor(self, read_item: Any) -> Tensor:
        piece = self._pieces[read_item.dest_index.fqn, read_item.dest_index.offset]
        return box(piece, read_item.dest_offsets, read_item.lengths)
