"""These functions give a proc its rank variables and choose its GPU."""

import os

import torch

from monarch._native import Shape
from monarch._torchrun import env


def set_rank_variables(procs: Shape, rank: int, procs_per_host: int) -> None:
    """Sets torchrun's variables and `CUDA_VISIBLE_DEVICES`. Call it before any use of a GPU."""
    point = procs.coordinates(procs.ndslice.get(rank))
    gpu_dim = next((name for name in ("gpus", "gpu") if name in point), None)
    if gpu_dim:
        local_rank, local_world_size = point[gpu_dim], procs.extent[gpu_dim]
    else:
        local_rank, local_world_size = rank % procs_per_host, procs_per_host
    env.export_rank(
        rank=rank, world_size=len(procs), local_rank=local_rank, local_world_size=local_world_size
    )
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        all_gpus = ",".join(map(str, range(torch.cuda.device_count() or local_rank + 1)))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible[local_rank % len(visible)]


def own_gpu() -> int:
    """Returns the index of this proc's GPU.

    It is 0 unless `CUDA_VISIBLE_DEVICES` came too late for the driver, or does not bind it.
    """
    # Before this, torch counts by reading the variables, and the driver may see other GPUs.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
