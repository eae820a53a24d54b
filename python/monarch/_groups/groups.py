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

import functools
import pickle
import threading
import uuid
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from monarch._runtime.serialization.pickling import dumps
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
        self._needs_default = needs_default
        self._open()

    def _open(self) -> None:
        with _lock:
            _keep_device_guard()
            if self._needs_default and not dist.is_initialized():
                dist.init_process_group("monarch", store=HashStore(), rank=0, world_size=1)
                _our_default[:] = [dist.group.WORLD]
            _open_groups.add(self)

    def form(self, name: str, members: Sequence[int]) -> Any:
        """Forms a group, and makes it known to torch. Members must form theirs in one order."""
        store = PrefixStore(f"{name}/{members[0]}", self._store)
        group = ProcessGroupMonarch(store, members.index(self.rank), len(members))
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
        if formed.group in c10d._world.pg_map:
            c10d._world.pg_map[formed.group] = "monarch", keys
        else:  # the user has destroyed the default group, and with it torch's record of all
            self._open()
            self._register(formed.group, members)

    def _register(self, group: ProcessGroupMonarch, members: Sequence[int]) -> None:
        unique: Any = f"monarch-{uuid.uuid4().hex}"
        group.setGroupName(unique)
        c10d._register_process_group(unique, group)  # type: ignore[attr-defined]
        world = c10d._world
        world.pg_map[group] = "monarch", group.get_group_store()
        world.pg_names[group] = unique
        world.pg_backend_config[group] = "cpu:monarch,cuda:monarch"
        world.pg_group_ranks[group] = {self._alias(m): n for n, m in enumerate(members)}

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

    def close_all_but(self, kept: str | None) -> None:
        """Leaves the other groups, the newest first, and makes torch forget them."""
        world = c10d._world
        for name in reversed([name for name in self._formed if name != kept]):
            formed = self._formed.pop(name)
            group = formed.group
            group.shutdown()
            if unique := world.pg_names.pop(group, None):
                c10d._unregister_process_group(unique)  # type: ignore[attr-defined]
                del world.pg_map[group], world.pg_backend_config[group], world.pg_group_ranks[group]

    def close(self) -> None:
        """Leaves all groups. The last `Groups` also ends the default group, if it is ours."""
        self.close_all_but(None)
        with _lock:
            _open_groups.discard(self)
            if not _open_groups and _our_default and _our_default.pop() is dist.group.WORLD:
                dist.destroy_process_group()


@functools.cache
def _keep_device_guard() -> None:
    """Has torch make its CUDA device guard on a thread that never ends.

    Without a GPU, torch 2.11 for CUDA keeps a global dummy guard in the memory of the first thread
    that uses a DTensor. It crashes once that thread has ended, as an actor's does.
    """

    def hold() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        is_set.set()
        threading.Event().wait()

    if torch.__version__ < "2.13" and torch.version.cuda and not torch.cuda.is_available():
        is_set = threading.Event()
        threading.Thread(target=hold, name="monarch-device-guard", daemon=True).start()
        is_set.wait()


def gather(group: Any, own: Any) -> list[Any]:
    """Returns each rank's picklable value. Torch's `all_gather_object` would go through a GPU."""
    data = torch.frombuffer(bytearray(dumps(own)), dtype=torch.uint8)
    sizes = torch.empty(group.size(), dtype=torch.int64, device="cpu")
    group._allgather_base(sizes, torch.tensor([len(data)], device="cpu")).wait()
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
