"""This module tells whether `state_dict` or `load_state_dict` would run a model's own code."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

# The code in these modules of torch only renames, reshards or upgrades old checkpoints. A copy in
# place gives the same result.
_HARMLESS = {
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "torch.distributed.fsdp._fully_shard._fsdp_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
}
_LOAD_METHODS = "load_state_dict", "_load_from_state_dict", "set_extra_state"
_SAVE_METHODS = "state_dict", "_save_to_state_dict", "get_extra_state"


def has_load_code(module: nn.Module) -> bool:
    """Looks at the module itself, and not at its children."""
    hooks = module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    return _has_code(module, _LOAD_METHODS, hooks)


def has_save_code(module: nn.Module) -> bool:
    """Looks at the module itself, and not at its children."""
    hooks = module._state_dict_pre_hooks, module._state_dict_hooks
    return _has_code(module, _SAVE_METHODS, hooks)


def overrides_load_state_dict(module: nn.Module) -> bool:
    return _has_code(module, ("load_state_dict",), ())


def _has_code(module: nn.Module, methods: tuple[str, ...], hooks: Iterable[dict[int, Any]]) -> bool:
    functions = [hook for some in hooks for hook in some.values()]
    functions += (vars(module).get(name) or getattr(type(module), name) for name in methods)
    return not all(map(_is_harmless, functions))


def _is_harmless(function: Any) -> bool:
    if isinstance(function, nn.modules.module._WrappedHook):
        function = function.hook
    if isinstance(function, functools.partial):
        function = function.func
    # Unlike `__module__`, this is not copied by `functools.wraps`.
    return getattr(function, "__globals__", {}).get("__name__") in _HARMLESS
