"""Ordinary torch code, run on every proc of a mesh. These names are also in `monarch`."""

from monarch.tensor_engine._arguments import OpaqueRef
from monarch.tensor_engine._controller import dispatch  # noqa: F401, which makes operators work
from monarch.tensor_engine._controller.communication import reduce, reduce_, slice_mesh, to_mesh
from monarch.tensor_engine._controller.engine import coalescing
from monarch.tensor_engine._controller.fetch import fetch_shard, inspect
from monarch.tensor_engine._controller.mesh import DeviceMesh, get_active_mesh, no_mesh
from monarch.tensor_engine._controller.process_groups import RemoteProcessGroup
from monarch.tensor_engine._controller.remote import call_on_shard_and_fetch, remote
from monarch.tensor_engine._controller.streams import Stream, get_active_stream
from monarch.tensor_engine._controller.tasks import replicate
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._errors import RemoteException
from monarch.tensor_engine._grad_function import grad_function
from monarch.tensor_engine._replay.replay import replayed

__all__ = [
    "DeviceMesh",
    "OpaqueRef",
    "RemoteException",
    "RemoteProcessGroup",
    "Stream",
    "Tensor",
    "call_on_shard_and_fetch",
    "coalescing",
    "fetch_shard",
    "get_active_mesh",
    "get_active_stream",
    "grad_function",
    "inspect",
    "no_mesh",
    "reduce",
    "reduce_",
    "remote",
    "replayed",
    "replicate",
    "slice_mesh",
    "to_mesh",
]
