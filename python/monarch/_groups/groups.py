"""This module forms process groups that need no default group of their ranks. So one proc can serve
several trainers, on different meshes, beside whatever else uses `torch.distributed` there.

Ranks get over a failure in three steps:

1. A rank that fails calls `Groups.abort`, so that no other rank waits for it.
2. All ranks agree that there was a failure. They call `any_rank` on a group that the failure has
   not touched, or else a controller tells them.
3. All ranks call `Groups.reform`.

Groups whose members change, as those of `monarch.ft` do, call `ProcessGroupMonarch.reform`, on
which the third step rests.
"""

import pickle
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import HashStore  # type: ignore[attr-defined]
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import PrefixStore, Store

from monarch._runtime.serialization.pickling import dumps
from monarch._torch import c10d, patches
from monarch.distributed import ProcessGroupMonarch

_lock = threading.Lock()
_open_groups: weakref.WeakSet["Groups"] = weakref.WeakSet()
#: The default group, if this module has made it.
_our_default: list[Any] = []


@dataclass
class _Formed:
    """This is a group with what is needed to form it again."""

    group: ProcessGroupMonarch
    members: Sequence[int]
    #: Torch's `PrefixStore` does not keep a store that is written in Python alive.
    store: Store
    #: How often it has been formed again on that store, each time under other keys.
    reforms: int = 0


class Groups:
    """A `Groups` holds the named process groups of one rank, which meet on `store`.

    With `needs_default`, a process that has no default group gets one of a single rank, because
    DDP and FSDP2 ask the default group for their rank.
    """

    def __init__(self, store: Store, rank: int, needs_default: bool = True) -> None:
        self._store = store
        self.rank = rank
        self._formed: dict[str, _Formed] = {}
        self._lost_while_forming: set[int] = set()
        self._needs_default = needs_default
        self._open()

    def _open(self) -> None:
        with _lock:
            patches.keep_device_guard()
            if self._needs_default and not dist.is_initialized():
                dist.init_process_group("monarch", store=HashStore(), rank=0, world_size=1)
                _our_default[:] = [dist.group.WORLD]
            _open_groups.add(self)

    def form(self, name: str, members: Sequence[int]) -> Any:
        """Forms a group, and makes it known to torch. Members must form theirs in one order."""
        store = PrefixStore(f"{name}/{members[0]}", self._store)
        try:
            group = ProcessGroupMonarch(store, members.index(self.rank), len(members))
        except dist.DistBackendError as error:
            if (peer := getattr(error, "lost_peer", None)) is not None:
                self._lost_while_forming.add(members[peer])
            raise
        self._formed[name] = _Formed(group, members, self._store)
        self._register(group, members)
        return group

    def reform(self, name: str, store: Store | None = None) -> None:
        """Forms a group again with the same members. It stays the same object.

        With `store`, which must be new to all members, this and all later groups meet there.
        """
        formed = self._formed[name]
        if store is None:
            formed.reforms += 1
        else:
            formed.group.shutdown()  # while its old store is still alive
            self._store = formed.store = store
            formed.reforms = 0
        members = formed.members
        keys = PrefixStore(f"{name}/{members[0]}/again/{formed.reforms}", formed.store)
        formed.group.reform(keys, members.index(self.rank), len(members))
        if c10d.is_registered(formed.group):
            c10d.set_registered_store(formed.group, keys)
        else:  # the user has destroyed the default group, and with it torch's record of all
            self._open()
            self._register(formed.group, members)

    def _register(self, group: ProcessGroupMonarch, members: Sequence[int]) -> None:
        ranks = {self._alias(member): rank for rank, member in enumerate(members)}
        c10d.register_group(group, "monarch", ranks)

    def __getitem__(self, name: str) -> Any:
        return self._formed[name].group

    def __contains__(self, name: str) -> bool:
        return name in self._formed

    def members(self, name: str) -> Sequence[int]:
        return self._formed[name].members

    def mesh(self, device: torch.device, groups: dict[str, Any], members: Sequence[int]) -> Any:
        """Makes a `DeviceMesh` with a dimension for each group, of `members` in row-major order."""
        ranks = torch.tensor([*map(self._alias, members)], device="cpu")
        shape = [group.size() for group in groups.values()]
        return DeviceMesh.from_group(
            [*groups.values()], device.type, ranks.view(shape), mesh_dim_names=tuple(groups)
        )

    def _alias(self, member: int) -> int:
        """Gives the number by which torch knows a member.

        Torch takes its number in the default group for this rank's, so the two must be equal. The
        other members only need numbers that differ, which XOR preserves.
        """
        return member ^ self.rank ^ (dist.get_rank() if dist.is_initialized() else self.rank)

    def abort(self, names: Iterable[str] | None = None) -> None:
        """Fails the operations of these groups, or of all, on every member. Any thread."""
        chosen = list(self._formed.values()) if names is None else [self._formed[n] for n in names]
        for formed in chosen:
            formed.group.abort()

    def failures(self) -> list[str]:
        """Returns the cause that each group that has ended gives in the errors that it raises."""
        errors = (formed.group.errored() for formed in self._formed.values())
        return [str(error) for error in errors if error]

    def lost_members(self) -> set[int]:
        """Returns the members whose death or broken link this rank has seen end a group."""
        peers = ((formed.members, formed.group._lost_peer()) for formed in self._formed.values())
        return self._lost_while_forming | {ranks[peer] for ranks, peer in peers if peer is not None}

    def close_all_but(self, kept: str | None) -> None:
        """Leaves the other groups, the newest first, and makes torch forget them."""
        for name in reversed([name for name in self._formed if name != kept]):
            formed = self._formed.pop(name)
            formed.group.shutdown()
            c10d.unregister_group(formed.group)

    def close(self) -> None:
        """Leaves all groups. The last `Groups` also ends the default group, if it is ours."""
        self.close_all_but(None)
        with _lock:
            _open_groups.discard(self)
            if not _open_groups and _our_default and _our_default.pop() is dist.group.WORLD:
                dist.destroy_process_group()


def gather(group: Any, own: Any) -> list[Any]:
    """Returns each rank's picklable value. Torch's `all_gather_object` would go through a GPU."""
    data = torch.frombuffer(bytearray(dumps(own)), dtype=torch.uint8)
    sizes = torch.empty(group.size(), dtype=torch.int64, device="cpu")
    c10d.all_gather_flat(group, sizes, torch.tensor([len(data)], device="cpu")).wait()
    parts = data.new_empty(int(sizes.sum())).split_with_sizes(sizes.tolist())
    group.allgather([list(parts)], [data]).wait()
    return [pickle.loads(part.numpy().data) for part in parts]


def any_rank(group: Any, flag: bool) -> bool:
    """Returns whether `flag` is true on any rank of the group."""
    count = torch.tensor([int(flag)], device="cpu")
    group.allreduce([count]).wait()
    return bool(count)


def is_same_on_all_ranks(group: Any, number: int) -> bool:
    """Returns whether all ranks of the group have this number, which must fit into 63 bits."""
    # One reduction finds both the highest number and the negative of the lowest.
    bounds = torch.tensor([number, -number], device="cpu")
    dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    return not int(bounds.sum())
