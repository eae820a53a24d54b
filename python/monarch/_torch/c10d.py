"""This module gives the private parts of process groups, and of torch's record of them."""

import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions as AllgatherOptions
from torch._C._distributed_c10d import ErrorType as ErrorType
from torch.distributed import distributed_c10d

#: These collectives return new tensors in the place of changing any, so they fit into a graph.
functional_collectives: Any = torch.ops._c10d_functional


def default_store() -> distributed_c10d.Store:
    return distributed_c10d._get_default_store()


def register_group(group: Any, backend: str, ranks: dict[int, int]) -> None:
    """Enters a group for CPUs and GPUs in torch's record, under a new name, as `new_group` would.

    `ranks` gives each member's rank in the group by its global rank.
    """
    name: Any = f"{backend}-{uuid.uuid4().hex}"
    group.setGroupName(name)
    distributed_c10d._register_process_group(name, group)  # type: ignore[attr-defined]
    world = distributed_c10d._world
    world.pg_map[group] = backend, group.get_group_store()
    world.pg_names[group] = name
    world.pg_backend_config[group] = f"cpu:{backend},cuda:{backend}"
    world.pg_group_ranks[group] = ranks


def is_registered(group: Any) -> bool:
    """Returns whether torch's record has the group. Destroying the default group clears it."""
    return group in distributed_c10d._world.pg_map


def set_registered_store(group: Any, store: distributed_c10d.Store) -> None:
    """Replaces the store that torch's record has for a group."""
    groups = distributed_c10d._world.pg_map
    backend, _ = groups[group]
    groups[group] = backend, store


def unregister_group(group: Any) -> None:
    """Undoes `register_group`, unless torch has forgotten the group already."""
    world = distributed_c10d._world
    if name := world.pg_names.pop(group, None):
        distributed_c10d._unregister_process_group(name)  # type: ignore[attr-defined]
        del world.pg_map[group], world.pg_backend_config[group], world.pg_group_ranks[group]


def all_gather_flat(group: Any, gathered: Tensor, own: Tensor, *options: Any) -> Any:
    """Starts `all_gather_into_tensor` on a group that torch's record need not have."""
    return group._allgather_base(gathered, own, *options)


def reduce_scatter_flat(group: Any, own: Tensor, whole: Tensor, *options: Any) -> Any:
    """Starts `reduce_scatter_tensor` on a group that torch's record need not have."""
    return group._reduce_scatter_base(own, whole, *options)


def devices_of(group: Any) -> list[torch.device]:
    """Returns a device without an index for each type of device whose tensors the group takes."""
    devices: list[torch.device] = group._device_types
    return devices


def set_options_timeout(options: Any, timeout: timedelta) -> None:
    """Sets the time-out in the options from which a backend will be made."""
    options._timeout = timeout


def set_only_backend(group: Any, device: torch.device, kind: Any, backend: Any) -> None:
    """Has a new `ProcessGroup` pass its operations on to this backend, of that `BackendType`."""
    group._set_default_backend(kind)
    group._register_backend(device, kind, backend)


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def is_connected(nccl_backend: Any) -> bool:
    """Returns whether NCCL's backend has made its communicator."""
    return bool(nccl_backend._is_initialized())


def start_coalescing(group: Any, device: torch.device) -> None:
    """Has the group hold back its operations on that type of device until `end_coalescing`."""
    group._start_coalescing(device)


def end_coalescing(group: Any, device: torch.device) -> dist.Work | None:
    """Starts the operations that the group has held back, and returns one `Work` for all."""
    work: dist.Work | None = group._end_coalescing(device)
    return work
