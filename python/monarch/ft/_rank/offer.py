"""An *offer* lets a replica that heals read a value, such as the state, from a member's memory.

The member copies what it has room for, and *lends* the other tensors where they are. The reader
takes those in pieces, straight into the tensors that will keep them. So neither side holds a large
value twice, but the member must leave what it has lent alone until that has been read.
"""

import pickle
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor

from monarch import rdma
from monarch._training.tensor_tree import GroupedTree, TensorGroup, digest, new_block, pack, unpack

# A loan has a fixed cost, so tensors up to this size are copied even if the rest is lent.
_SMALL_BYTES = 256 << 10
_SMALL_TOTAL_BYTES_MAX = 32 << 20
# A transfer needs no time-out, because the coordinator's progress clock bounds it.
_TIMEOUT_S = 365 * 24 * 3600


@dataclass
class Places:
    """`Places` are tensors that every replica has under the same names, such as its weights.

    What a member lends from one of its places is read into the reader's place of that name.
    """

    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    #: The names of those that the reader is likely to have built with the same values.
    frozen: Collection[str] = ()
    #: If they are not, their values are read into CPU memory.
    are_writable: bool = True
    #: Whether a read has begun to write to them.
    were_written: bool = False


class _Loan(NamedTuple):
    """A `_Loan` is the memory of one tensor, or of several that are tied."""

    #: Its layout, and the indices of those tensors.
    group: TensorGroup
    buffer: rdma.RDMABuffer
    #: The name of its place, if it has one, and its digest, if that is frozen.
    place: str | None
    digest: int | None


class Offer:
    """An `Offer` exposes one value until it is withdrawn.

    It copies all of a value that has at most `room_bytes`, if that memory is to be had.
    """

    def __init__(self, value: Any, places: Places, room_bytes: int) -> None:
        tree, shards = GroupedTree.of(value)
        self._buffers: list[rdma.RDMABuffer] = []
        copied = _groups_to_copy(tree.groups, room_bytes)
        try:
            block = pack(copied, shards)
        except (MemoryError, RuntimeError):  # torch raises the second when it lacks memory
            copied = [group for group in tree.groups if not group.size_bytes]
            block = pack(copied, shards)
        firsts = {group.indices[0] for group in copied}
        lent = [group for group in tree.groups if group.indices[0] not in firsts]
        self.copied_bytes = len(block)
        self.has_loans = bool(lent)
        try:
            contents = tree._replace(groups=copied), self._expose(block)
            #: What `read` takes. It is a pickle, since it passes a process that has no torch.
            self.description: bytes = cloudpickle.dumps(
                (*contents, self._lend(lent, shards, places))
            )
        except BaseException:
            self.withdraw()
            raise

    def withdraw(self) -> None:
        while self._buffers:
            self._buffers.pop().drop()

    def _lend(self, groups: list[TensorGroup], shards: list[Tensor], places: Places) -> list[_Loan]:
        names = {each.data_ptr(): name for name, each in places.tensors.items()} if groups else {}
        loans = []
        for group in groups:
            tied: dict[int, list[int]] = {}
            for index in group.indices:
                if not group.is_layout_of(shards[index]):  # it has gaps, or is a lazy view
                    shards[index] = group.new_tensor("cpu").copy_(shards[index].detach())
                tied.setdefault(shards[index].data_ptr(), []).append(index)
            for address, indices in tied.items():
                shard, name = shards[indices[0]], names.get(address)
                if name is not None and not group.is_layout_of(places.tensors[name]):
                    name = None
                checksum = digest(shard) if name in places.frozen else None
                buffer = self._expose(_memory_of(shard))
                loans.append(_Loan(group._replace(indices=indices), buffer, name, checksum))
        return loans

    def _expose(self, memory: Tensor) -> rdma.RDMABuffer:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", rdma.RDMATcpFallbackWarning)
            self._buffers.append(rdma.RDMABuffer(memory))
        return self._buffers[-1]


def read(description: bytes, places: Places, device: torch.device) -> Any:
    """Returns an offer's value, whose tensors are the caller's own. Raises `RDMATransferError`.

    Those that came from a GPU are on `device`, unless they belong in a place that was not written.
    """
    tree, buffer, loans = pickle.loads(description)
    block = new_block(buffer.size())
    action = rdma.RDMAAction().read_remote(block, buffer)
    shards: dict[int, Tensor] = {}
    filled: set[int] = set()
    for loan in loans:
        own = places.tensors.get(loan.place) if places.are_writable else None
        if own is None or not loan.group.is_layout_of(own) or own.data_ptr() in filled:
            is_for_cpu = loan.group.is_on_cpu or loan.place is not None
            own = loan.group.new_tensor("cpu" if is_for_cpu else device)
            action.read_remote(_memory_of(own), loan.buffer)
        elif loan.digest is None or loan.digest != digest(own):
            places.were_written = True
            action.read_remote(_memory_of(own), loan.buffer)
        filled.add(own.data_ptr())
        shards.update((index, own.detach()) for index in loan.group.indices)
    action.submit(timeout=_TIMEOUT_S).get()
    return tree.open(shards | unpack(tree.groups, block, device))


def _groups_to_copy(groups: list[TensorGroup], room_bytes: int) -> list[TensorGroup]:
    if sum(group.size_bytes for group in groups) <= room_bytes:
        return groups
    chosen, total_bytes = [], 0
    for group in sorted(groups, key=lambda each: each.pitch_bytes):
        fits = total_bytes + group.size_bytes <= _SMALL_TOTAL_BYTES_MAX
        if group.pitch_bytes <= _SMALL_BYTES and fits:
            chosen.append(group)
            total_bytes += group.size_bytes
    return chosen


def _memory_of(tensor: Tensor) -> Tensor:
    """Returns a flat view of a tensor that has no gaps."""
    return tensor.detach().as_strided([tensor.numel()], [1])
