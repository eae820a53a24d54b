"""This module tells whether `state_dict` or `load_state_dict` would run a model's own code."""

import functools
from collections.abc import Iterable
from typing import Any

from torch import nn

from monarch._torch.state_dicts import (
    LOAD_METHODS,
    SAVE_METHODS,
    WRAPPER_HOOK_MODULES,
    load_hook_dicts,
    save_hook_dicts,
    unwrap_hook,
)

# The code in these modules of torch only renames, reshards or upgrades old checkpoints. A copy in
# place gives the same result.
_HARMLESS = {
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    *WRAPPER_HOOK_MODULES,
}
_LOAD_METHODS = *LOAD_METHODS, "set_extra_state"
_SAVE_METHODS = *SAVE_METHODS, "get_extra_state"


def has_load_code(module: nn.Module) -> bool:
    """Looks at the module itself, and not at its children."""
    return _has_code(module, _LOAD_METHODS, load_hook_dicts(module))


def has_save_code(module: nn.Module) -> bool:
    """Looks at the module itself, and not at its children."""
    return _has_code(module, _SAVE_METHODS, save_hook_dicts(module))


def overrides_load_state_dict(module: nn.Module) -> bool:
    return _has_code(module, ("load_state_dict",), ())


def _has_code(module: nn.Module, methods: tuple[str, ...], hooks: Iterable[dict[int, Any]]) -> bool:
    functions = [hook for some in hooks for hook in some.values()]
    functions += (vars(module).get(name) or getattr(type(module), name) for name in methods)
    return not all(map(_is_harmless, functions))


def _is_harmless(function: Any) -> bool:
    function = unwrap_hook(function)
    if isinstance(function, functools.partial):
        function = function.func
    # Unlike `__module__`, this is not copied by `functools.wraps`.
    return getattr(function, "__globals__", {}).get("__name__") in _HARMLESS
