"""Copies a nest of tensors and other values into one block of CPU memory, and back."""

import io
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_ALIGNMENT = 64


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def shaped_like(model: Tensor, shard: Tensor) -> Tensor:
    """`shard`, as this rank's part of a tensor that is laid out as `model` is."""
    return DTensor(shard, model._spec, requires_grad=False) if isinstance(model, DTensor) else shard


def strides_like(tensor: Tensor) -> tuple[int, ...]:
    """Without gaps, and in the same order: fused optimizers count on that."""
    return torch.empty_like(tensor, device="meta").stride()


def is_plain(value: object) -> bool:
    """Whether it is a tensor that has nothing but its elements, or a DTensor of one."""
    if not isinstance(value, Tensor):
        return False
    shard = local(value)
    is_dense = shard.layout is torch.strided and not shard.is_quantized
    return is_dense and type(shard) in (Tensor, torch.nn.Parameter)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, Mapping | list | tuple):
        for key, branch in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(branch, f"{path}.{key}" if path else str(key))
    else:
        yield path, tree


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, stand_in: Callable[[Any], Any]) -> None:
        self._stand_in = stand_in
        super().__init__(file)

    def persistent_id(self, value: Any) -> Any:
        return self._stand_in(value)


class _Unpickler(pickle.Unpickler):
    look_up: Callable[[Any], Any]

    def persistent_load(self, stand_in: Any) -> Any:
        return self.look_up(stand_in)


def dumps(tree: Any, stand_in: Callable[[Any], Any]) -> bytes:
    """A pickle, with `stand_in(value)` in the place of each value for which that is not None."""
    _Pickler(file := io.BytesIO(), stand_in).dump(tree)
    return file.getvalue()


def loads(data: bytes, look_up: Callable[[Any], Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.look_up = look_up
    return unpickler.load()


def checksum(tree: Any) -> int:
    """Of tensors, arrays and plain values. Other objects have no one form to compare."""
    total = 0
    for path, leaf in leaves(tree):
        data: Any
        if is_plain(leaf):
            data = local(leaf).detach().cpu().resolve_conj().contiguous()
            data = data.as_strided([data.numel()], [1]).view(torch.uint8).numpy()
        elif isinstance(leaf, numpy.ndarray | numpy.generic) and not leaf.dtype.hasobject:
            data = leaf.tobytes()
        elif isinstance(leaf, int | float | complex | str | bytes | None):
            data = ascii(leaf).encode()
        else:
            continue
        total += zlib.crc32(data, zlib.crc32(ascii(path).encode()))
    return total % 2**32


def fingerprint(value: Any) -> int:
    """A checksum of anything that can be pickled. Unlike a pickle, it depends on no address."""

    def stand_in(each: Any) -> Any:
        if is_plain(each):
            return f"{each.dtype} {tuple(each.shape)} {checksum(each)}".encode()
        if isinstance(each, set | frozenset):
            return repr(sorted(map(fingerprint, each))).encode()
        # A pickle tells whether two equal strings are one object.
        return each.encode(errors="surrogatepass") if type(each) is str else None

    return zlib.crc32(dumps(value, stand_in))


@dataclass
class Packed:
    skeleton: bytes
    block: Tensor

    @classmethod
    def of(cls, tree: Any) -> "Packed":
        copies: list[tuple[tuple[Any, ...], Tensor]] = []
        known: dict[int, tuple[Tensor, Any]] = {}  # a tensor that occurs twice stays one
        size = 0

        def stand_in(value: Any) -> Any:
            nonlocal size
            if not is_plain(value):
                return None
            if id(value) in known:
                return known[id(value)][1]
            shard = local(value).detach()
            place = size, shard.dtype, tuple(shard.shape), strides_like(shard)
            size += -(-shard.nbytes // _ALIGNMENT) * _ALIGNMENT
            copies.append((place, shard))
            spec = value._spec if isinstance(value, DTensor) else None
            known[id(value)] = value, (len(copies), place, shard.is_cpu, spec)
            return known[id(value)][1]

        skeleton = dumps(tree, stand_in)
        packed = cls(skeleton, new_block(max(size, _ALIGNMENT)))
        for place, shard in copies:
            packed._view(*place).copy_(shard)
        return packed

    def open(self, gpu: torch.device | None = None) -> Any:
        """Its tensors are views of the block. With `gpu` they are copies, and those that came
        from a GPU go there."""

        opened: dict[int, Tensor] = {}

        def look_up(stand_in: Any) -> Tensor:
            number, place, was_on_cpu, spec = stand_in
            if number not in opened:
                shard = self._view(*place)
                if gpu is not None:
                    shard = shard.to("cpu" if was_on_cpu else gpu, copy=True)
                opened[number] = DTensor(shard, spec, requires_grad=False) if spec else shard
            return opened[number]

        return loads(self.skeleton, look_up)

    def _view(self, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
        start = (self.block.storage_offset() + offset) // dtype.itemsize  # it may be in another
        return self.block.view(dtype).as_strided(shape, strides, int(start))


def new_block(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")
