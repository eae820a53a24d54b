"""Distributed tensors run ordinary torch code on every proc of a mesh.

The script holds tensors without elements. `_controller` turns their operations into instructions,
`_worker` runs those on each proc, and `_replay` records whole steps. The modules beside this one
serve both the controller and the workers. The public names are also in `monarch`.
"""

from monarch.tensor_engine._actor_hooks import register_with_actor_layer
from monarch.tensor_engine._arguments import OpaqueRef
from monarch.tensor_engine._controller.coalescing import coalescing
from monarch.tensor_engine._controller.constants import replicate
from monarch.tensor_engine._controller.fetch import fetch_shard, inspect
from monarch.tensor_engine._controller.mesh import DeviceMesh, no_mesh
from monarch.tensor_engine._controller.placement import get_active_mesh
from monarch.tensor_engine._controller.process_groups import RemoteProcessGroup
from monarch.tensor_engine._controller.random import patch_torch_generator_functions
from monarch.tensor_engine._controller.remote import call_on_shard_and_fetch, remote
from monarch.tensor_engine._controller.streams import Stream, get_active_stream
from monarch.tensor_engine._controller.tensor import Tensor, reduce, reduce_, slice_mesh, to_mesh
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

patch_torch_generator_functions()
# This comes last, so that no other thread finds a package that is half imported.
register_with_actor_layer()
