"""This module is the one caller of torch's distributed checkpoint (DCP), for tensors' pieces."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import planner, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from monarch._training.resharding import piece_view
from monarch._training.sharded_state import TensorPieces

#: It gives the path of a checkpoint's file from its name.
Locator = Callable[[str], Path]


class StoredTensor(NamedTuple):
    """A `StoredTensor` describes a whole tensor in a checkpoint."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def save(folder: Path, tensors: Mapping[str, TensorPieces], group: Any) -> list[Path]:
    """Writes each piece once, and returns this rank's data files. It is collective."""
    writer = FileSystemWriter(folder, per_thread_copy_ahead=0)
    with _raising_first_cause():
        state_dict_saver.save(
            {}, storage_writer=writer, planner=_SavePlanner(tensors), process_group=group
        )
    return [*folder.glob(f"__{group.rank()}_*")]


def load(folder: Path, locate: Locator, tensors: Mapping[str, TensorPieces], group: Any) -> None:
    """Fills the pieces, however the saved ones were cut. It is collective."""
    reader = _reader(folder, locate)
    with _raising_first_cause():
        state_dict_loader.load(
            {}, storage_reader=reader, planner=_LoadPlanner(tensors), process_group=group
        )


def stored_tensors(folder: Path, locate: Locator) -> dict[str, StoredTensor]:
    entries = _reader(folder, locate).read_metadata().state_dict_metadata
    return {
        key: StoredTensor(tuple(entry.size), entry.properties.dtype)
        for key, entry in entries.items()
        if isinstance(entry, TensorStorageMetadata)
    }


@contextlib.contextmanager
def _raising_first_cause() -> Iterator[None]:
    """Unwraps torch's collection of the ranks' errors, which is no `Exception`."""
    try:
        yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def _reader(folder: Path, locate: Locator) -> FileSystemReader:
    reader = FileSystemReader(folder)
    reader.fs = _LocatingFileSystem(locate)
    return reader


class _LocatingFileSystem(FileSystem):
    """This file system finds a checkpoint's files also while some are in its partial folder."""

    def __init__(self, locate: Locator) -> None:
        self._locate = locate

    def concat_path(self, path: str | os.PathLike[str], suffix: str) -> Path:
        return self._locate(suffix)


class _SavePlanner(DefaultSavePlanner):
    """This planner saves pieces. Its base drops duplicates, and checks that they fill the whole."""

    def __init__(self, tensors: Mapping[str, TensorPieces]) -> None:
        super().__init__()
        self._tensors = tensors
        self._views: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        for key, tensor in tensors.items():
            for offset, view in tensor.views.items():
                self._views[key, offset] = view
            if not math.prod(tensor.shape):  # it has no pieces, but its key must be listed
                empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                self._views[key, (0,) * empty.dim()] = empty

    def create_local_plan(self) -> planner.SavePlan:
        items = [
            planner.WriteItem(
                MetadataIndex(key, offset),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    ChunkStorageMetadata(torch.Size(offset), view.shape),
                    TensorProperties(view.dtype),
                    torch.Size(self._tensors[key].shape),
                ),
            )
            for (key, offset), view in self._views.items()
        ]
        # With these, torch's tools give `model.0.weight` back as `["model"]["0.weight"]`.
        paths = {key: tuple(key.split(".", 1)) for key in self._tensors}
        self.plan = planner.SavePlan(items, planner_data=paths)
        return self.plan

    def resolve_data(self, write_item: Any) -> Tensor:
        return self._views[write_item.index.fqn, tuple(write_item.index.offset)].contiguous()


class _LoadPlanner(DefaultLoadPlanner):
    """This planner fills pieces from the stored chunks that overlap them."""

    def __init__(self, tensors: Mapping[str, TensorPieces]) -> None:
        super().__init__(flatten_state_dict=False)
        self._tensors = {key: tensor for key, tensor in tensors.items() if tensor.views}

    def create_local_plan(self) -> planner.LoadPlan:
        assert self.metadata
        items = []
        for key, tensor in self._tensors.items():
            stored = self.metadata.state_dict_metadata[key]
            assert isinstance(stored, TensorStorageMetadata)
            if tuple(stored.size) != tensor.shape:  # torch would fill only the overlap
                raise ValueError(f"{key} is stored as {tuple(stored.size)}, not {tensor.shape}")
            for offset, view in tensor.views.items():
                chunk = ChunkStorageMetadata(torch.Size(offset), view.shape)
                items += create_read_items_for_chunk_list(key, stored, [chunk])
        return planner.LoadPlan(items)

    def resolve_tensor(self, read_item: Any) -> Tensor:
        index = read_item.dest_index
        view = self._tensors[index.fqn].views[tuple(index.offset)]
        return piece_view(view, read_item.dest_offsets, read_item.lengths)
