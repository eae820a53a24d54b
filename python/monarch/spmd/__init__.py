"""Running `torch.distributed` code on a mesh of procs."""

from monarch.spmd._elastic import setup_torch_elastic_env, setup_torch_elastic_env_async

__all__ = ["setup_torch_elastic_env", "setup_torch_elastic_env_async"]
