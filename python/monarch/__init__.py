"""PyTorch Monarch's programming model on a C++ runtime. Most programs start at `monarch.actor`."""

from monarch import _private_paths
from monarch._native import Extent, Region, Shape
from monarch._native import Slice as NDSlice
from monarch.config import (
    clear_runtime_config,
    configure,
    configured,
    get_global_config,
    get_runtime_config,
)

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

_private_paths.install()
