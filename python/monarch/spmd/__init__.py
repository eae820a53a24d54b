"""This package runs `torch.distributed` code on a mesh of procs."""

from monarch.spmd._actor import SPMDActor
from monarch.spmd._elastic import setup_torch_elastic_env, setup_torch_elastic_env_async
from monarch.spmd._host_mesh import host_mesh_from_store

__all__ = [
    "SPMDActor",
    "host_mesh_from_store",
    "setup_torch_elastic_env",
    "setup_torch_elastic_env_async",
]
