"""Copies between a rank's tensors and the shards of a version."""

import contextlib
import math
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from monarch._native import copy_runs
from monarch.rdma._weights.layout import METADATA, Layout, Piece, block_bytes, block_count
from monarch.rdma._weights.tensors import Box, Boxes

#: The pieces of each name, each with the number of its shard. The lowest rank's comes first.
Pieces = dict[str, list[tuple[int, Piece]]]
#: Each is a target and its source.
Pairs = list[tuple[Tensor, Tensor]]
Cut = tuple[slice, ...]


class Move(NamedTuple):
    shard: int
    piece: Piece
    source: Cut  # of the piece
    target: Cut  # of the rank's own tensor


def pieces_of(layouts: list[Layout]) -> Pieces:
    pieces: Pieces = defaultdict(list)
    for shard, layout in enumerate(layouts):
        for piece in layout:
            if not (piece.is_pickle and piece.name in pieces):
                pieces[piece.name].append((shard, piece))
    return dict(pieces)


def require_names(lacking: Iterable[str], spare: Iterable[str]) -> None:
    """Raises `ValueError` unless both are empty."""
    sides = [
        ({*lacking}, "the model has {}, which the version lacks"),
        (
            {n for n in spare if not n.startswith(METADATA)},
            "the version has {}, which the model lacks",
        ),
    ]
    if complaints := [text.format(_some(names)) for names, text in sides if names]:
        raise ValueError("; ".join(complaints))


def plan(boxes: Boxes, pieces: Pieces) -> list[Move]:
    """Raises `ValueError` if they do not fit."""
    moves = []
    for name, box in boxes.items():
        _require_fit(box, pieces[name][0][1])
        distinct = {
            (piece.offset, piece.size): (shard, piece) for shard, piece in pieces[name][::-1]
        }
        own = [move for shard, piece in distinct.values() if (move := _overlap(box, shard, piece))]
        if sum(math.prod(c.stop - c.start for c in m.target) for m in own) != box.local.numel():
            raise ValueError(f"the parts of {name} in the version overlap, or leave a gap")
        moves += own
    return moves


def pairs(boxes: Boxes, moves: list[Move], memories: dict[int, mmap.mmap]) -> Pairs:
    """Raises `ValueError` if tied weights would get two values."""
    found: dict[object, tuple[str, Tensor, Tensor]] = {}
    for shard, piece, source, target in moves:
        box, given = boxes[piece.name], view(memories[shard], piece)[source]
        key = box.identity(), piece.offset, piece.size
        name, _, first = found.setdefault(key, (piece.name, box.local[target], given))
        require_equal_ties(name, first, piece.name, given)
    return [(target, source) for _, target, source in found.values()]


def require_equal_ties(name: str, value: Tensor, other_name: str, other: Tensor) -> None:
    if value.data_ptr() != other.data_ptr() and not torch.equal(value, other):
        raise ValueError(
            f"the model ties {name} and {other_name}, but the version has them different"
        )


def _some(names: set[str]) -> str:
    return ", ".join(sorted(names)[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def _require_fit(box: Box, piece: Piece) -> None:
    own, given = box.local.dtype, getattr(torch, piece.dtype)
    if piece.is_pickle and not box.is_pickle:
        raise ValueError(f"{piece.name} is a tensor in the model, but not in the version")
    if box.shape != piece.shape:
        raise ValueError(
            f"{piece.name} has the shape {box.shape} in the model, but {piece.shape} in the version"
        )
    if own != given and not (own.is_floating_point and given.is_floating_point):
        raise ValueError(f"{piece.name} is {own} in the model, but {given} in the version")
    if (
        any(
            step == 0 and size > 1
            for step, size in zip(box.local.stride(), box.local.shape, strict=True)
        )
        and box.local.numel()
    ):
        raise ValueError(f"{piece.name} is an expanded view in the model, which cannot be written")


def _overlap(box: Box, shard: int, piece: Piece) -> Move | None:
    source, target = [], []
    if not (box.local.numel() and math.prod(piece.size)):
        return None
    for own, count, other, size in zip(
        box.offset, box.local.shape, piece.offset, piece.size, strict=True
    ):
        first, end = max(own, other), min(own + count, other + size)
        if first >= end:
            return None
        source.append(slice(first - other, end - other))
        target.append(slice(first - own, end - own))
    return Move(shard, piece, tuple(source), tuple(target))


def blocks_of(moves: Iterable[Move], shard_bytes: int) -> bytes:
    """A byte for each block of one shard, which is 1 if a move reads it."""
    block = block_bytes(shard_bytes)
    edges = torch.zeros(block_count(shard_bytes) + 1, dtype=torch.int64, device="cpu")
    for _, piece, cut, _ in moves:
        starts, run = (
            torch.tensor([piece.start], device="cpu"),
            getattr(torch, piece.dtype).itemsize,
        )
        stride = run
        for size, part in zip(piece.size[::-1], cut[::-1], strict=True):
            if run == stride:  # the dimensions inside this one are whole
                starts, run = starts + part.start * stride, run * (part.stop - part.start)
            else:
                steps = torch.arange(part.start, part.stop, device="cpu") * stride
                starts = (steps[:, None] + starts).flatten()
            stride *= size
        edges.index_add_(0, starts // block, torch.ones_like(starts))
        edges.index_add_(0, -(-(starts + run) // block), -torch.ones_like(starts))
    mask = bytearray(len(edges) - 1)
    torch.frombuffer(mask, dtype=torch.bool).copy_(edges.cumsum(0)[:-1] > 0)
    return bytes(mask)


def view(memory: mmap.mmap, piece: Piece) -> Tensor:
    dtype, count = getattr(torch, piece.dtype), math.prod(piece.size)
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=piece.start).view(piece.size)


def checksum(memory: mmap.mmap, piece: Piece) -> int:
    """A sum of its words, which is much quicker than a hash."""
    if not math.prod(piece.size):
        return 0
    data = view(memory, piece).flatten().view(torch.uint8)
    whole = len(data) // 8 * 8
    return hash((data[:whole].view(torch.int64).sum().item(), *data[whole:].tolist()))


@contextlib.contextmanager
def on_streams(streams: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for stream in streams:
            stack.enter_context(torch.cuda.stream(stream))
        yield


def copy_all(pairs: Pairs, streams: list[Any]) -> None:
    """It comes after the work on `streams`."""
    with on_streams(streams), torch.inference_mode():
        runs = []
        for target, source in pairs:
            if target.dtype == source.dtype and _is_one_run(target) and _is_one_run(source):
                runs.append((target, source))
            else:
                target.copy_(source)
        copy_runs([(to.data_ptr(), source.data_ptr(), to.nbytes) for to, source in runs])
        torch.autograd.graph.increment_version([target for target, _ in runs])


def _is_one_run(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
