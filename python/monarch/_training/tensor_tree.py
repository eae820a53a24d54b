"""A tensor tree is any picklable value, split into its tensors and a pickle of all the rest.

That lets a caller move, cut or replace the tensors without knowing the objects that hold them.
"""

import io
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from monarch._base.stored_pickles import StoredUnpickler
from monarch._torch.dtensor import local_shard, spec_of
from monarch._training.equality import are_equal

_ALIGNMENT_BYTES = 64


@dataclass
class TensorTree:
    """A `TensorTree` is a value whose tensors are taken out, so that others can replace them."""

    #: A pickle of the value, in which each leaf is replaced by its index in `leaves`.
    skeleton: bytes
    #: A leaf that occurs several times in the value is listed once.
    leaves: list[Any]

    @classmethod
    def of(cls, value: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor) -> "TensorTree":
        indices: dict[int, int] = {}
        found: list[Any] = []

        def index_of(member: Any) -> int | None:
            if not is_leaf(member):
                return None
            if id(member) not in indices:
                indices[id(member)] = len(found)
                found.append(member)
            return indices[id(member)]

        return cls(dumps(value, index_of), found)

    def open(self) -> Any:
        """Builds a new copy of the value around the present leaves."""
        return loads(self.skeleton, self.leaves.__getitem__)

    def map(self, function: Callable[[Any], Any]) -> "TensorTree":
        return TensorTree(self.skeleton, [*map(function, self.leaves)])

    def is_like(self, other: "TensorTree") -> bool:
        """Tells whether the two values are equal apart from their leaves."""
        if len(self.leaves) != len(other.leaves):
            return False
        if self.skeleton == other.skeleton:
            return True
        # Equal values may have different pickles.
        return are_equal(TensorTree(other.skeleton, self.leaves).open(), self.open())

    def pack(self) -> "PackedTree":
        """Copies the leaves, which must all be plain tensors, into one block of CPU memory."""
        shards = [local_shard(leaf).detach() for leaf in self.leaves]
        locations = []
        size_bytes = 0
        for leaf, shard in zip(self.leaves, shards, strict=True):
            spec = spec_of(leaf) if isinstance(leaf, DTensor) else None
            shape, strides = tuple(shard.shape), strides_like(shard)
            locations.append(_Location(size_bytes, shard.dtype, shape, strides, shard.is_cpu, spec))
            size_bytes += -(-shard.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        block = new_block(max(size_bytes, _ALIGNMENT_BYTES))
        for location, shard in zip(locations, shards, strict=True):
            location.view(block).copy_(shard)
        return PackedTree(cloudpickle.dumps((self.skeleton, locations)), block)


class _Location(NamedTuple):
    """A `_Location` says where a tensor lies in a packed tree's block, and where it came from."""

    offset_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    was_on_cpu: bool
    #: The `DTensorSpec`, if the tensor is the local shard of a DTensor.
    spec: Any

    def view(self, block: Tensor) -> Tensor:
        # The block may itself be a view of another packed tree's block.
        start = (block.storage_offset() + self.offset_bytes) // self.dtype.itemsize
        return block.view(self.dtype).as_strided(self.shape, self.strides, int(start))


@dataclass
class PackedTree:
    """A `PackedTree` is a copy of a `TensorTree` in two buffers, which can be kept or sent."""

    #: A pickle of the tree's skeleton, and of each leaf's location in the block.
    skeleton: bytes
    block: Tensor

    @classmethod
    def of(cls, value: Any) -> "PackedTree":
        """Packs the plain tensors of `value`. Other kinds are pickled with the skeleton."""
        return TensorTree.of(value, is_plain).pack()

    def open(self, device: torch.device | None = None) -> Any:
        """Builds the value, whose tensors are views of the block.

        With a `device` they are copies instead, and those that came from a GPU go to that device.
        """
        skeleton, locations = pickle.loads(self.skeleton)

        def tensor_at(location: _Location) -> Tensor:
            shard = location.view(self.block)
            if device is not None:
                shard = shard.to("cpu" if location.was_on_cpu else device, copy=True)
            return DTensor(shard, location.spec, requires_grad=False) if location.spec else shard

        return TensorTree(skeleton, locations).map(tensor_at).open()


def new_block(size_bytes: int) -> Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device="cpu")


def shaped_like(example: Tensor, shard: Tensor) -> Tensor:
    """Returns `shard` as this rank's part of a tensor that is distributed as `example` is."""
    if isinstance(example, DTensor):
        return DTensor(shard, spec_of(example), requires_grad=False)
    return shard


def strides_like(tensor: Tensor) -> tuple[int, ...]:
    """Returns strides without gaps but in the tensor's order, which fused optimizers count on."""
    return torch.empty_like(tensor, device="meta").stride()


def is_plain(value: object) -> bool:
    """Tells whether this is a dense tensor of no special class, or a DTensor of such tensors."""
    if not isinstance(value, Tensor):
        return False
    shard = local_shard(value)
    is_dense = shard.layout is torch.strided and not shard.is_quantized
    return is_dense and type(shard) in (Tensor, torch.nn.Parameter)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields all that nested mappings, lists and tuples hold, each with its dotted path."""
    if isinstance(tree, Mapping | list | tuple):
        branches = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        for key, branch in branches:
            yield from leaves(branch, f"{path}.{key}" if path else str(key))
    else:
        yield path, tree


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler writes a reference in the place of each object for which it is given one."""

    def __init__(self, file: io.BytesIO, reference_to: Callable[[Any], Any]) -> None:
        self._reference_to = reference_to
        super().__init__(file)

    def persistent_id(self, value: Any) -> Any:
        return self._reference_to(value)


class _Unpickler(pickle.Unpickler):
    """This unpickler looks up the references that `_Pickler` has written."""

    look_up: Callable[[Any], Any]

    def persistent_load(self, reference: Any) -> Any:
        return self.look_up(reference)


class _StoredUnpickler(_Unpickler, StoredUnpickler):
    """This unpickler also finds the classes that have moved since a checkpoint was written."""


def dumps(tree: Any, reference_to: Callable[[Any], Any]) -> bytes:
    """Pickles `tree`, with `reference_to(value)` in the place of each value unless that is None."""
    file = io.BytesIO()
    _Pickler(file, reference_to).dump(tree)
    return file.getvalue()


def loads(data: bytes, look_up: Callable[[Any], Any]) -> Any:
    """Opens a pickle from `dumps`, with `look_up(reference)` in the place of each reference."""
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.look_up = look_up
    return unpickler.load()


def loads_stored(data: bytes, look_up: Callable[[Any], Any]) -> Any:
    """Does what `loads` does, for a pickle that an earlier release may have written."""
    unpickler = _StoredUnpickler(io.BytesIO(data))
    unpickler.look_up = look_up
    return unpickler.load()


def checksum(tree: Any) -> int:
    """Sums up the tensors, arrays and plain values. Other objects have no one form to compare."""
    total = 0
    for path, leaf in leaves(tree):
        data: Any
        if is_plain(leaf):
            data = local_shard(leaf).detach().cpu().resolve_conj().contiguous()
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
    """Returns a checksum of anything that can be pickled. It depends on no object's address."""

    def canonical_form(member: Any) -> bytes | None:
        if is_plain(member):
            return f"{member.dtype} {tuple(member.shape)} {checksum(member)}".encode()
        if isinstance(member, set | frozenset):
            return repr(sorted(map(fingerprint, member))).encode()
        # A pickle would show whether two equal strings are one object.
        return member.encode(errors="surrogatepass") if type(member) is str else None

    return zlib.crc32(dumps(value, canonical_form))
