"""A tensor tree is any picklable value, split into its tensors and a pickle of all the rest.

That lets a caller move, cut or replace the tensors without knowing the objects that hold them.
"""

import io
import math
import pickle
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import Any, NamedTuple

import cloudpickle
import numpy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from monarch._base.stored_pickles import StoredUnpickler
from monarch._native import TensorFinder, digest_tree
from monarch._torch.dtensor import local_shard, spec_of
from monarch._torch.tensors import copy_all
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


class TensorGroup(NamedTuple):
    """A `TensorGroup` stands for those of a tree's tensors that have one layout."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    #: They leave no gaps, even if the tensors' own do.
    strides: tuple[int, ...]
    is_on_cpu: bool
    indices: list[int]

    @property
    def pitch_bytes(self) -> int:
        """The distance from one of its tensors to the next, in a block."""
        size_bytes = math.prod(self.shape) * self.dtype.itemsize
        return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES

    @property
    def size_bytes(self) -> int:
        return self.pitch_bytes * len(self.indices)

    def is_layout_of(self, tensor: Tensor) -> bool:
        """Tells whether the tensor's memory is laid out as that of a `new_tensor`."""
        layout = tensor.dtype, tensor.shape, tensor.stride()
        return layout == self[:3] and not (tensor.is_conj() or tensor.is_neg())

    def new_tensor(self, device: torch.device | str) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


class GroupedTree(NamedTuple):
    """A `GroupedTree` describes a value, and its plain tensors in groups.

    Native code finds and groups the tensors, and torch copies a whole group in one call. So the
    work in Python grows with the number of layouts and of DTensors, not with that of tensors.
    """

    #: A pickle of the value, in which each plain tensor is replaced by its index.
    skeleton: bytes
    groups: list[TensorGroup]
    #: The `DTensorSpec` of each DTensor, by its index.
    specs: dict[int, Any]

    @classmethod
    def of(cls, value: Any) -> tuple["GroupedTree", list[Tensor]]:
        """Also returns the tensors themselves by index, or for a DTensor its local shard."""
        finder = TensorFinder(lambda tensor: local_shard(tensor) if is_plain(tensor) else None)
        skeleton = dumps(value, finder.index_of)
        shards = finder.shards
        groups = [
            TensorGroup(dtype, tuple(shape), strides_like(shards[indices[0]]), is_on_cpu, indices)
            for (dtype, shape, _, is_on_cpu), indices in finder.groups.items()
        ]
        specs = {index: spec_of(each) for index, each in finder.wrappers.items()}
        return cls(skeleton, groups, specs), shards

    def open(self, shards: dict[int, Tensor]) -> Any:
        """Builds a new copy of the value around these tensors."""
        wrapped = {
            index: DTensor(shards[index], spec, requires_grad=False)
            for index, spec in self.specs.items()
        }
        return loads(self.skeleton, (shards | wrapped).__getitem__)


def pack(groups: list[TensorGroup], shards: list[Tensor]) -> Tensor:
    """Copies the tensors of these groups into one block of CPU memory."""
    block = new_block(max(sum(group.size_bytes for group in groups), _ALIGNMENT_BYTES))
    with torch.no_grad():
        for group, stack in _stacks(groups, block):
            copy_all(stack.unbind(), [*map(shards.__getitem__, group.indices)])
    return block


def unpack(
    groups: list[TensorGroup], block: Tensor, device: torch.device | None
) -> dict[int, Tensor]:
    """Returns the tensors that `pack` has copied, by index, as views of the block.

    With a `device` they are copies instead, and those that came from a GPU go to that device.
    """
    shards: dict[int, Tensor] = {}
    for group, stack in _stacks(groups, block):
        tensors: Iterable[Tensor] = stack.unbind()
        if device is not None:
            tensors = map(
                methodcaller("to", "cpu" if group.is_on_cpu else device, copy=True), tensors
            )
        shards.update(zip(group.indices, tensors, strict=True))
    return shards


def _stacks(groups: list[TensorGroup], block: Tensor) -> Iterator[tuple[TensorGroup, Tensor]]:
    """Yields for each group a view of the block, whose first dimension runs over its tensors."""
    offset_bytes = int(block.storage_offset())  # it may be a view of another packed tree's block
    for group in groups:
        itemsize = group.dtype.itemsize
        shape = len(group.indices), *group.shape
        strides = group.pitch_bytes // itemsize, *group.strides
        yield group, block.view(group.dtype).as_strided(shape, strides, offset_bytes // itemsize)
        offset_bytes += group.size_bytes


@dataclass
class PackedTree:
    """A `PackedTree` is a copy of a value in two buffers, which can be kept or sent."""

    #: A pickle of the value's `GroupedTree`.
    skeleton: bytes
    block: Tensor

    @classmethod
    def of(cls, value: Any) -> "PackedTree":
        """Packs the plain tensors of `value`. Other kinds are pickled with the skeleton."""
        tree, shards = GroupedTree.of(value)
        return cls(cloudpickle.dumps(tree), pack(tree.groups, shards))

    def open(self, device: torch.device | None = None) -> Any:
        """Builds the value, with the tensors that `unpack` gives."""
        tree: GroupedTree = pickle.loads(self.skeleton)
        return tree.open(unpack(tree.groups, self.block, device))


def new_block(size_bytes: int) -> Tensor:
    return torch.empty(size_bytes, dtype=torch.uint8, device="cpu")


def shaped_like(example: Tensor, shard: Tensor) -> Tensor:
    """Returns `shard` as this rank's part of a tensor that is distributed as `example` is."""
    if isinstance(example, DTensor):
        return DTensor(shard, spec_of(example), requires_grad=False)
    return shard


def strides_like(tensor: Tensor) -> tuple[int, ...]:
    """Returns strides without gaps but in the tensor's order, which fused optimizers count on."""
    if tensor.is_contiguous():  # the other way is far slower
        return tensor.stride()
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


def dumps(tree: Any, reference_to: Callable[[Any], Any]) -> bytes:
    """Pickles `tree`, with `reference_to(value)` in the place of each value unless that is None."""
    file = io.BytesIO()
    pickler = cloudpickle.Pickler(file)
    pickler.persistent_id = reference_to
    pickler.dump(tree)
    return file.getvalue()


class _Unpickler(pickle.Unpickler):
    """This subclass has a `__dict__`, in which newer Pythons keep its `persistent_load`."""


def loads(data: bytes, look_up: Callable[[Any], Any]) -> Any:
    """Opens a pickle from `dumps`, with `look_up(reference)` in the place of each reference."""
    return _load(_Unpickler(io.BytesIO(data)), look_up)


def loads_stored(data: bytes, look_up: Callable[[Any], Any]) -> Any:
    """Does what `loads` does, for a pickle that an earlier release may have written."""
    return _load(StoredUnpickler(io.BytesIO(data)), look_up)


def _load(unpickler: Any, look_up: Callable[[Any], Any]) -> Any:
    unpickler.persistent_load = look_up
    return unpickler.load()


def digest(tree: Any) -> int:
    """Covers what `checksum` does, in native code. Unlike that, it must never be stored."""
    return digest_tree(tree, _simplify)


def _simplify(leaf: Any) -> Tensor | bytes | dict[Any, Any] | None:
    if is_plain(leaf):
        shard = local_shard(leaf).detach()
        return shard.cpu().resolve_conj().resolve_neg().contiguous() if shard.numel() else b""
    if isinstance(leaf, numpy.ndarray | numpy.generic) and not leaf.dtype.hasobject:
        return leaf.tobytes()
    if isinstance(leaf, float | complex | str):
        return ascii(leaf).encode()
    return dict(leaf) if isinstance(leaf, Mapping) else None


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
