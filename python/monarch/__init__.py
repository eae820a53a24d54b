"""PyTorch Monarch's programming model on a C++ runtime. Most programs start at `monarch.actor`."""

import importlib
from typing import TYPE_CHECKING, Any

from monarch import _private_paths
from monarch._native import Extent, Region, Shape
from monarch._native import Slice as NDSlice
from monarch._runtime import hooks as _hooks
from monarch.config import (
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
)

if TYPE_CHECKING:
    from monarch.tensor_engine import *  # noqa: F403

__all__ = [
    "Extent",
    "NDSlice",
    "Region",
    "Shape",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]

# Of `monarch.tensor_engine`, which imports torch.
_TENSOR_NAMES = """DeviceMesh OpaqueRef RemoteException RemoteProcessGroup Stream Tensor
call_on_shard_and_fetch coalescing fetch_shard get_active_mesh get_active_stream grad_function
inspect no_mesh reduce reduce_ remote replayed replicate slice_mesh to_mesh"""


def __getattr__(name: str) -> Any:
    if name not in _TENSOR_NAMES.split():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(
        name, getattr(importlib.import_module("monarch.tensor_engine"), name)
    )


def _import_tensor_engine() -> None:
    import monarch.tensor_engine  # noqa: F401


_hooks.call_interceptor.load_with(_import_tensor_engine)
_hooks.handle_methods.load_with(_import_tensor_engine)
_private_paths.install()
