"""What the procs of the tests of WeightStore run."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import monarch.distributed  # noqa: F401
from monarch.actor import Actor, endpoint


def build(seed, width=10):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(7, width), nn.Linear(width, 3), nn.BatchNorm1d(3))


def filled(value, count=1000):
    return {name: torch.full([count], float(value)) for name in "abc"}


def split(model, how):
    if how in ("tensor", "both"):
        mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("d", "t"))
        parallelize_module(model, mesh["t"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["d"]) if how == "both" else model
    shape = (2, dist.get_world_size() // 2) if how == "hybrid" else (dist.get_world_size(),)
    names = ("copies", "shards")[-len(shape) :]
    return fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=names))


def whole(model):
    return {n: getattr(t, "full_tensor", t.clone)() for n, t in model.state_dict().items()}


def held_bytes(pid):
    """The memory that a host cache's files take."""
    files = [each.path for each in os.scandir(f"/proc/{pid}/fd")]
    shards = [os.stat(each) for each in files if os.readlink(each) == "/memfd:monarch (deleted)"]
    return sum({each.st_ino: each.st_blocks * 512 for each in shards}.values())


class User(Actor):
    def __init__(self, store):
        self.store = store

    @endpoint
    def run(self, function, *args):
        return function(self.store, *args)

    @endpoint
    def publish_flat_out(self, count):
        state = filled(0, count)
        for version in range(1, 10**9):
            [each.fill_(version) for each in state.values()]
            self.store.publish(state, version=version).get()
