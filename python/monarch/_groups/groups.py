"""Process groups that need no default group of their ranks. So one proc can serve several
trainers, on different meshes, beside whatever else uses `torch.distributed` there."""

import functools
import pickle
import threading
import uuid
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from monarch._runtime.serialization.pickling import dumps
from monarch.distributed import ProcessGroupMonarch

_lock = threading.Lock()
_open: weakref.WeakSet["Groups"] = weakref.WeakSet()
_our_default: list[Any] = []


class Groups:
    def __init__(self, store: Store, rank: int, needs_default: bool = True) -> None:
        self._store, self.rank = store, rank
        self._formed: dict[str, ProcessGroupMonarch] = {}
        with _lock:
            _keep_device_guard()
            if needs_default and not dist.is_initialized():  # DDP and FSDP2 ask it for the rank
                dist.init_process_group("monarch", store=HashStore(), rank=0, world_size=1)
                _our_default[:] = [dist.group.WORLD]
            _open.add(self)

    def form(self, name: str, members: Sequence[int]) -> Any:
        """All members form their groups in the same order."""
        store = PrefixStore(f"{name}/{members[0]}", self._store)
        group = self._formed[name] = ProcessGroupMonarch(
            store, members.index(self.rank), len(members)
        )
        unique: Any = f"monarch-{uuid.uuid4().hex}"
        group.setGroupName(unique)
        c10d._register_process_group(unique, group)  # type: ignore[attr-defined]
        world = c10d._world
        world.pg_map[group], world.pg_names[group] = ("monarch", store), unique
        world.pg_backend_config[group] = "cpu:monarch,cuda:monarch"
        world.pg_group_ranks[group] = {self._alias(m): n for n, m in enumerate(members)}
        return group

    def __getitem__(self, name: str) -> Any:
        return self._formed[name]

    def mesh(self, device: torch.device, groups: dict[str, Any], members: Sequence[int]) -> Any:
        """`members` are in the order of the groups, the last changing fastest."""
        ranks = torch.tensor([*map(self._alias, members)], device="cpu")
        shape = [group.size() for group in groups.values()]
        return DeviceMesh.from_group(
            [*groups.values()], device.type, ranks.view(shape), mesh_dim_names=tuple(groups)
        )

    def _alias(self, member: int) -> int:
        """Torch knows ranks by their numbers in the default group, so this one has its own."""
        return member ^ self.rank ^ (dist.get_rank() if dist.is_initialized() else self.rank)

    def abort(self) -> None:
        """The other ranks' operations fail. Any thread."""
        for group in list(self._formed.values()):
            group.abort()

    def close(self) -> None:
        world = c10d._world
        while self._formed:
            _, group = self._formed.popitem()
            group.shutdown()
            if unique := world.pg_names.pop(group, None):
                c10d._unregister_process_group(unique)  # type: ignore[attr-defined]
                del world.pg_map[group], world.pg_backend_config[group], world.pg_group_ranks[group]
        with _lock:
            _open.discard(self)
            if not _open and _our_default and _our_default.pop() is dist.group.WORLD:
                dist.destroy_process_group()


@functools.cache
def _keep_device_guard() -> None:
    """Without a GPU, torch 2.11 for CUDA keeps a global stand-in in the memory of the first thread
    that uses a DTensor, and crashes once that has ended, as an actor's does."""

    def hold() -> None:
        torch._C._ensureCUDADeviceGuardSet()
        is_set.set()
        threading.Event().wait()

    if torch.__version__ < "2.13" and torch.version.cuda and not torch.cuda.is_available():
        is_set = threading.Event()
        threading.Thread(target=hold, name="monarch-device-guard", daemon=True).start()
        is_set.wait()


def gather(group: Any, own: Any) -> list[Any]:
    """Each rank's picklable value. Torch's own function would go through a GPU."""
    data = torch.frombuffer(bytearray(dumps(own)), dtype=torch.uint8)
    sizes = torch.empty(group.size(), dtype=torch.int64, device="cpu")
    group._allgather_base(sizes, torch.tensor([len(data)], device="cpu")).wait()
    parts = data.new_empty(int(sizes.sum())).split_with_sizes(sizes.tolist())
    group.allgather([list(parts)], [data]).wait()
    return [pickle.loads(part.numpy().data) for part in parts]
