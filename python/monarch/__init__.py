"""This package is PyTorch Monarch's programming model on a C++ runtime.

Most programs start at `monarch.actor`.
"""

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

# These names come from `monarch.tensor_engine` on first use, because that imports torch.
_TENSOR_NAMES = """DeviceMesh OpaqueRef RemoteException RemoteProcessGroup Stream Tensor
call_on_shard_and_fetch coalescing fetch_shard get_active_mesh get_active_stream grad_function
inspect no_mesh reduce reduce_ remote replayed replicate slice_mesh to_mesh"""


def __getattr__(name: str) -> Any:
    if name not in _TENSOR_NAMES.split():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import monarch.tensor_engine

    return globals().setdefault(name, getattr(monarch.tensor_engine, name))


# The rest connects the runtime to the higher layers that extend it. Each is imported on first use,
# because most processes need only some of them, and all would start later.


def _import_actor_api() -> None:
    import monarch.actor  # noqa: F401 - it registers itself


def _import_tensor_engine() -> None:
    import monarch.tensor_engine  # noqa: F401 - it registers itself


def _register_inspection_answers() -> None:
    from monarch._inspection.proc import answers

    _hooks.answer_inspection.register(answers.answer)


def _register_post_mortem() -> None:
    from monarch._inspection.controller import post_mortem

    _hooks.save_history.register(post_mortem.save)


_hooks.start_controller.load_with(_import_actor_api)
_hooks.call_interceptor.load_with(_import_tensor_engine)
_hooks.handle_methods.load_with(_import_tensor_engine)
_hooks.answer_inspection.load_with(_register_inspection_answers)
_hooks.save_history.load_with(_register_post_mortem)
_private_paths.install()
