"""This module is the one caller of torch's distributed checkpoint (DCP), for tensors' pieces."""

import contextlib
import io
import math
import os
import warnings
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.checkpoint import planner, state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from monarch._training.checkpoint.paths import Location, naming_file
from monarch._training.checkpoint.watch import WriteWatch
from monarch._training.resharding import piece_view
from monarch._training.sharded_state import TensorPieces

#: It gives the path of a checkpoint's file from its name.
Locator = Callable[[str], Location]

# A file is written and synced in parts, so that a slow disk shows progress.
_WRITE_BYTES_MAX = 16 << 20
_UNSYNCED_BYTES_MAX = 256 << 20


class StoredTensor(NamedTuple):
    """A `StoredTensor` describes a whole tensor in a checkpoint."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def save(
    folder: Location,
    tensors: Mapping[str, TensorPieces],
    group: Any,
    watch: WriteWatch,
    shared: tuple[Location, str] | None = None,
) -> dict[str, int]:
    """Writes each piece once, and returns the checksums of this rank's files. It is collective.

    `shared` is another checkpoint's folder, and the relative path to it. The index lists its
    tensors too.
    """
    storage = _Storage(folder.__truediv__, watch)
    writer = _Writer("", sync_files=False, per_thread_copy_ahead=0)
    writer.fs, writer.shared, writer.watch = storage, shared, watch
    with _raising_first_cause():
        state_dict_saver.save(
            {}, storage_writer=writer, planner=_SavePlanner(tensors), process_group=group
        )
    return storage.checksums


def load(locate: Locator, tensors: Mapping[str, TensorPieces], group: Any) -> None:
    """Fills the pieces, however the saved ones were cut. It is collective, if there is a group."""
    with _raising_first_cause(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        state_dict_loader.load(
            {},
            storage_reader=_reader(locate),
            planner=_LoadPlanner(tensors),
            process_group=group,
            no_dist=group is None,
        )


def stored_tensors(locate: Locator) -> dict[str, StoredTensor]:
    entries = _reader(locate).read_metadata().state_dict_metadata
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


def _reader(locate: Locator) -> FileSystemReader:
    reader = FileSystemReader("")
    reader.fs = _Storage(locate, WriteWatch())
    return reader


class _Storage(FileSystem):
    """This file system has the files of one checkpoint, by name, in a folder or at a URL."""

    def __init__(self, locate: Locator, watch: WriteWatch) -> None:
        self._locate = locate
        self._watch = watch
        #: The CRC-32 of each file that has been written.
        self.checksums: dict[str, int] = {}

    def concat_path(self, path: str | os.PathLike[str], suffix: str) -> str:
        # Torch renames its index into place, but the whole checkpoint is committed later.
        return suffix.removesuffix(".tmp")

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[Any, None, None]:
        file = self._locate(os.fspath(path))
        if "r" in mode:
            with file.open(mode) as stream:
                yield stream
            return
        with self._watch.in_storage(), naming_file(file), file.open(mode) as stream:
            summing = _SummingStream(stream, self._watch, is_local=isinstance(file, Path))
            try:
                yield summing
            finally:
                if summing.error:  # which `torch.save` hides behind one of its own
                    raise summing.error from None
            summing.sync()
        self.checksums[os.fspath(path)] = summing.crc

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False  # a save begins in a new folder

    def mkdir(self, path: str | os.PathLike[str]) -> None:
        pass

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        pass


class _SummingStream(io.RawIOBase):
    """This stream takes the checksum of what it passes on, so that no file is read back."""

    def __init__(self, stream: IO[bytes], watch: WriteWatch, is_local: bool) -> None:
        self._stream = stream
        self._watch = watch
        self._is_local = is_local
        self._unsynced_bytes = 0
        self.crc = 0
        #: The first error of a write.
        self.error: Exception | None = None

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            for start in range(0, len(view), _WRITE_BYTES_MAX):
                part = view[start : start + _WRITE_BYTES_MAX]
                self.crc = zlib.crc32(part, self.crc)
                self._unsynced_bytes += self._stream.write(part)
                if self._unsynced_bytes >= _UNSYNCED_BYTES_MAX:
                    self.sync()
                self._watch.advance()
        except Exception as error:
            self.error = self.error or error
            raise
        return len(view)

    def sync(self) -> None:
        self._unsynced_bytes = 0
        if self._is_local:
            self._stream.flush()
            os.fsync(self._stream.fileno())

    def tell(self) -> int:
        return self._stream.tell()

    def writable(self) -> bool:
        return True


class _Writer(FileSystemWriter):
    """This writer adds the tensors of the `shared` checkpoint to the index."""

    shared: tuple[Location, str] | None = None
    watch: WriteWatch

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self.shared:
            folder, path = self.shared
            with self.watch.in_storage():
                other = _reader(folder.__truediv__).read_metadata()
            metadata.state_dict_metadata |= other.state_dict_metadata
            metadata.planner_data = {**metadata.planner_data, **other.planner_data}
            moved = [
                WriteResult(
                    index, at.length, replace(at, relative_path=f"{path}/{at.relative_path}")
                )
                for index, at in other.storage_data.items()
            ]
            results = [*results, moved]
        super().finish(metadata, results)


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
