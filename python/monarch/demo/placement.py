"""This module decides on which hosts and devices the demo's procs run."""

from typing import Any

import torch

from monarch.actor import Actor, HostMesh, endpoint, this_host


class GpuCounter(Actor):
    """This actor tells how many GPUs torch sees on its host."""

    @endpoint
    def count(self) -> int:
        return _count_gpus()


def _count_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def fewest_gpus(hosts: HostMesh) -> int:
    """Returns the number of GPUs that each of the hosts has at least."""
    if hosts == this_host():
        return _count_gpus()
    procs = hosts.spawn_procs(name="gpu_counter")
    counts = procs.spawn("gpu_counter", GpuCounter).count.call().get()
    procs.stop().get()
    return min(counts.values())


def placement(hosts: int, trainers: int, gpus_per_host: int) -> dict[str, Any]:
    """Returns the options of `parallelize` that put equally many trainers on each host it uses.

    The hosts that are left over are spares. Without a GPU for each, a host's trainers share one.
    """
    used = max(count for count in range(1, hosts + 1) if trainers % count == 0)
    per_host = trainers // used
    options = {"per_host": {"trainers": per_host}, "spares": hosts - used}
    if gpus_per_host >= per_host:
        return options | {"device": "auto"}
    if gpus_per_host:
        return options | {"device": "cuda:0", "preload": ["monarch.demo.shared_gpu"]}
    return options | {"device": "cpu"}
