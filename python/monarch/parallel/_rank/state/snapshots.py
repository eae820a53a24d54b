"""This module writes a rank's state into its host's store, and reads it back under any plan."""

import collections
import math
import mmap
import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from monarch._base.memory import MemoryAddress
from monarch._native import ShardLayout, VersionLayout, copy_runs
from monarch._runtime.serialization.pickling import PickledValue
from monarch._training.resharding import piece_view
from monarch._training.snapshot_store import SnapshotStore, quiet_rdma, transfer_timeout
from monarch.parallel._batch.split_report import SplitReport
from monarch.parallel._rank.state.sharded import LoadTarget, RankState, StateMetadata
from monarch.rdma import RDMAAction, RDMABuffer

#: What cannot be read straight into its tensor goes through about so much memory at a time.
_STAGING_BYTES = 256 << 20


@dataclass
class SnapshotHeader:
    """A `SnapshotHeader` is what a snapshot has beside its sharded tensors."""

    metadata: StateMetadata
    split_report: SplitReport
    #: These three are what Hugging Face's `Trainer` has set for the step under way.
    clip: float | None
    frozen: Collection[str]
    is_watched: bool


@dataclass
class WrittenShard:
    """A `WrittenShard` is one rank's answer to a capture."""

    steps: int
    layout: bytes
    #: The time for new memory, which later snapshots will not need.
    setup_seconds: float
    #: Rank 0 gives the sealed `SnapshotHeader`.
    header: PickledValue | None = None


class ShardWriter:
    """A `ShardWriter` copies one rank's tensors into shared memory, which it keeps mapped."""

    def __init__(self) -> None:
        self._mappings: dict[MemoryAddress, mmap.mmap] = {}

    def write(
        self, state: RankState, metadata: StateMetadata, store: SnapshotStore, snapshot: int
    ) -> WrittenShard:
        stored, tensors = [], []
        layout, rank = state.layout, state.rank
        data_rank, data_ranks = layout.index(rank, "data"), layout.size("data")
        first_copy = rank - data_rank * layout.stride("data")
        for number, (key, entry) in enumerate(metadata.tensors.items()):
            sharding, shard = state.source_shard(key, entry)
            # The data ranks have equal weights, and take turns to write them.
            turn = number % data_ranks if entry.name in layout.analysis.weights else 0
            if shard is not None and turn == data_rank and sharding.is_first_holder(first_copy):
                sizes = shard.element_size(), entry.shape, shard.shape
                stored.append((key, "", *sizes, sharding.pieces(rank), False, number))
                tensors.append(shard)
        arranged = ShardLayout.arrange(stored)
        began = time.perf_counter()
        memory = self._mapped(store.reserve.call_one(snapshot, rank, arranged.size).get())
        setup_seconds = time.perf_counter() - began
        _copy_into(torch.frombuffer(memory, dtype=torch.uint8), arranged.starts(), tensors)
        return WrittenShard(metadata.steps, arranged.to_bytes(), setup_seconds)

    def _mapped(self, address: MemoryAddress) -> mmap.mmap:
        """The store gives a rank two runs of memory in turn."""
        memory = self._mappings.pop(address, None) or address.mapped(mmap.MAP_POPULATE)
        self._mappings = dict([*self._mappings.items()][-1:]) | {address: memory}
        return memory


def _copy_into(memory: Tensor, starts: Sequence[int], tensors: Sequence[Tensor]) -> None:
    runs = []
    for start, tensor in zip(starts, tensors, strict=True):
        if _is_one_run(tensor):
            runs.append((memory.data_ptr() + start, tensor.data_ptr(), tensor.nbytes))
        elif tensor.numel():
            target = memory[start : start + tensor.nbytes].view(tensor.dtype)
            target.view(tensor.shape).copy_(tensor)
    copy_runs(runs)


def _is_one_run(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.is_cpu and tensor.is_contiguous()


@dataclass
class SnapshotSource:
    """A `SnapshotSource` tells new ranks where the shards of a snapshot are."""

    snapshot: int
    header: PickledValue
    shard_layouts: list[bytes]
    #: For each part, the stores that hold it, by their hosts. A part has equally many shards.
    holders: list[dict[int, SnapshotStore]]
    #: The hosts of the new ranks.
    hosts: list[int]
    patience: float


class ShardReader:
    """A `ShardReader` fills one rank's tensors from the shards that hold their pieces."""

    def __init__(self, source: SnapshotSource, rank: int) -> None:
        quiet_rdma()
        self._source = source
        self._layout = VersionLayout([*map(ShardLayout.from_bytes, source.shard_layouts)])
        self._rank = rank
        self._procs_per_host = len(source.shard_layouts) // len(source.holders)
        self._buffers: dict[int, RDMABuffer] = {}

    def fill(self, targets: Iterable[LoadTarget]) -> None:
        wanted = {
            key: (sharding.pieces(self._rank), shard)
            for key, _, (sharding, shard) in targets
            if shard is not None and shard.numel()
        }
        plan = self._layout.plan([(key, pieces) for key, (pieces, _) in wanted.items()])
        reads = collections.deque(plan.reads())
        while reads:
            action, staged, staged_bytes, total_bytes = RDMAAction(), [], 0, 0
            while reads and staged_bytes < _STAGING_BYTES:
                shard, stored, source_offset, target_offset, size = reads.popleft()
                target = piece_view(wanted[stored.name][1], target_offset, size)
                # Whole rows are one run of bytes in a shard, so those are what is read.
                rows, row_shape = target, stored.local_shape[1:]
                if size[1:] != row_shape or not _is_one_run(target):
                    rows = torch.empty([*size[:1], *row_shape], dtype=target.dtype, device="cpu")
                    within_rows = [0, *source_offset[1:]][: len(size)]
                    staged.append((target, piece_view(rows, within_rows, size)))
                    staged_bytes += rows.nbytes
                skipped = sum(source_offset[:1]) * math.prod(row_shape) * target.element_size()
                as_bytes = rows.reshape(-1).view(torch.uint8)
                action.read_remote(as_bytes, self._buffer(shard), offset=stored.start + skipped)
                total_bytes += rows.nbytes
            action.submit(timeout=transfer_timeout(total_bytes, self._source.patience)).get()
            for target, piece in staged:
                target.copy_(piece)

    def _buffer(self, shard: int) -> RDMABuffer:
        if shard not in self._buffers:
            source, count = self._source, self._procs_per_host
            holders = source.holders[shard // count]
            store = holders.get(source.hosts[self._rank // count], next(iter(holders.values())))
            ranks = range(shard - shard % count, shard - shard % count + count)
            buffers = store.expose.call_one(source.snapshot, ranks).get()
            self._buffers.update(zip(ranks, buffers, strict=True))
        return self._buffers[shard]
