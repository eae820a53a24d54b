"""This module copies between a rank's tensors and the shards of a version.

The native `ShardLayout` and `VersionLayout` decide where each tensor lies and which boxes a reader
needs. What is left here is the part that needs torch.
"""

import contextlib
import functools
import math
import mmap
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from monarch._native import ReadPlan, ShardLayout, StoredTensor, VersionLayout, copy_runs
from monarch.rdma._weights.state_dicts import METADATA, LocalTensor, LocalTensors

#: Each is a target and its source.
Copies = list[tuple[Tensor, Tensor]]


def arrange_shard(tensors: LocalTensors) -> ShardLayout:
    """Gives each tensor its place in the shard that this rank publishes."""
    tie_ids: dict[object, int] = {}
    return ShardLayout.arrange(
        [
            (
                name,
                *_name_and_size(tensor.local.dtype),
                tensor.shape,
                tensor.local.shape,
                tensor.pieces,
                tensor.is_pickle,
                tie_ids.setdefault(tensor.identity(), len(tie_ids)),
            )
            for name, tensor in tensors.items()
        ]
    )


@functools.cache
def _name_and_size(dtype: torch.dtype) -> tuple[str, int]:
    return str(dtype).removeprefix("torch."), dtype.itemsize


def copies_to_shard(tensors: LocalTensors, layout: ShardLayout, memory: mmap.mmap) -> Copies:
    by_start = {  # tied tensors have one start, and are copied once
        start: tensor.local
        for tensor, start in zip(tensors.values(), layout.starts(), strict=True)
        if tensor.pieces
    }
    return [
        (_view(memory, start, local.dtype, local.shape), local) for start, local in by_start.items()
    ]


def checksums(tensors: LocalTensors, layout: ShardLayout, memory: mmap.mmap) -> list[int]:
    """Returns a checksum of each tensor in a shard that has been written."""
    return [
        _checksum(_view(memory, start, torch.uint8, [tensor.local.nbytes])) if tensor.pieces else 0
        for tensor, start in zip(tensors.values(), layout.starts(), strict=True)
    ]


def _checksum(data: Tensor) -> int:
    """Sums the 8-byte words, which is much quicker than hashing them."""
    end_of_words = len(data) // 8 * 8
    total = data[:end_of_words].view(torch.int64).sum().item()
    return hash((total, *data[end_of_words:].tolist()))


def plan_reads(tensors: LocalTensors, layout: VersionLayout) -> ReadPlan:
    """Raises `ValueError` if the version does not fit the tensors."""
    for name, tensor in tensors.items():
        _require_fit(name, tensor, layout.first(name))
    return layout.plan([(name, tensor.pieces) for name, tensor in tensors.items()])


def _require_fit(name: str, tensor: LocalTensor, stored: StoredTensor) -> None:
    local = tensor.local
    shape = tuple(stored.shape)
    dtype = dtype_of(stored)
    if stored.is_pickle and not tensor.is_pickle:
        raise ValueError(f"{name} is a tensor in the model, but not in the version")
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has the shape {tensor.shape} in the model, but {shape} in the version"
        )
    if local.dtype != dtype and not (local.dtype.is_floating_point and dtype.is_floating_point):
        raise ValueError(f"{name} is {local.dtype} in the model, but {dtype} in the version")
    if local.numel() and is_expanded(local):
        raise ValueError(f"{name} is an expanded view in the model, which cannot be written")


def copies_from_shards(
    tensors: LocalTensors, plan: ReadPlan, memories: dict[int, mmap.mmap]
) -> Copies:
    """Raises `ValueError` if tied weights would get two values."""
    found: dict[object, tuple[str, Tensor, Tensor]] = {}
    for shard, stored, source_offset, target_offset, size in plan.reads():
        name = stored.name
        tensor = tensors[name]
        whole_source = _view(memories[shard], stored.start, dtype_of(stored), stored.local_shape)
        source = _box(whole_source, source_offset, size)
        key = tensor.identity(), *target_offset, *size
        if key in found:
            first_name, _, first_source = found[key]
            require_equal_ties(first_name, first_source, name, source)
        else:
            found[key] = name, _box(tensor.local, target_offset, size), source
    return [(target, source) for _, target, source in found.values()]


def require_equal_ties(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.data_ptr() != other.data_ptr() and not torch.equal(value, other):
        raise ValueError(
            f"the model ties {name} and {other_name}, but the version has them different"
        )


def require_same_names(missing: Iterable[str], unexpected: Iterable[str]) -> None:
    """Raises `ValueError` for the names that the version lacks, and those that the model lacks."""
    complaints = []
    if names := set(missing):
        complaints.append(f"the model has {_first_few(names)}, which the version lacks")
    if names := {name for name in unexpected if not name.startswith(METADATA)}:
        complaints.append(f"the version has {_first_few(names)}, which the model lacks")
    if complaints:
        raise ValueError("; ".join(complaints))


def _first_few(names: set[str]) -> str:
    listed = ", ".join(sorted(names)[:3])
    return f"{listed} and {len(names) - 3} more" if len(names) > 3 else listed


def dtype_of(stored: StoredTensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, stored.dtype)
    return dtype


def is_expanded(tensor: Tensor) -> bool:
    """Says whether several elements share their memory, so that it cannot be written."""
    if tensor.layout is not torch.strided:
        return False
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in dims)


def _view(memory: mmap.mmap, start: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    flat = torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start)
    return flat if len(shape) == 1 else flat.view(shape)


def _box(tensor: Tensor, offset: list[int], size: list[int]) -> Tensor:
    if size == list(tensor.shape):
        return tensor
    dims = zip(offset, size, strict=True)
    return tensor[tuple(slice(first, first + count) for first, count in dims)]


@contextlib.contextmanager
def on_streams(streams: list[torch.cuda.Stream]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(torch.cuda.stream(stream))
        yield


def copy_all(copies: Copies, streams: list[torch.cuda.Stream]) -> None:
    """Runs the copies, after the work that is queued on `streams`."""
    with on_streams(streams), torch.inference_mode():
        runs = []
        for target, source in copies:
            if target.dtype == source.dtype and _is_one_run(target) and _is_one_run(source):
                runs.append((target, source))
            else:
                target.copy_(source)
        copy_runs(
            [(target.data_ptr(), source.data_ptr(), target.nbytes) for target, source in runs]
        )
        torch.autograd.graph.increment_version([target for target, _ in runs])


def _is_one_run(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
