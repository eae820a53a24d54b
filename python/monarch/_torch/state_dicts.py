"""This module knows the private parts of a module's `state_dict` and `load_state_dict`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final

from torch import nn

#: This is the last part of the key under which a state dict holds a module's extra state.
EXTRA_STATE: Final = "_extra_state"
#: `torch.compile`, activation checkpointing and FSDP put these parts into names.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
#: These Python modules define the hooks with which those wrappers and FSDP2 rename and reshard.
WRAPPER_HOOK_MODULES = (
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "torch.distributed.fsdp._fully_shard._fsdp_param",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group",
)

#: These are the names of a module's methods, and of its dicts of hooks, that save and load it.
SAVE_METHODS = "state_dict", "_save_to_state_dict"
LOAD_METHODS = "load_state_dict", "_load_from_state_dict"
SAVE_HOOKS = "_state_dict_pre_hooks", "_state_dict_hooks"
LOAD_HOOKS = "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"

save_hook_dicts: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter(*SAVE_HOOKS)
load_hook_dicts: Callable[[nn.Module], tuple[dict[int, Any], ...]] = attrgetter(*LOAD_HOOKS)


def has_state_dict_hooks(module: nn.Module) -> bool:
    """Returns whether the module itself has a hook that runs when it is saved or loaded."""
    return any(vars(module).get(name) for name in (*SAVE_HOOKS, *LOAD_HOOKS))


def loads_by_copying(model: nn.Module) -> bool:
    """Returns whether only torch's own code runs when the model is loaded.

    That only copies each value into its tensor, so the two may be the same memory.
    """
    modules = [*model.modules()]
    kinds = {*map(type, modules)}
    functions = [getattr(kind, name) for kind in kinds for name in LOAD_METHODS]
    for module in modules:
        if not vars(module).keys().isdisjoint(LOAD_METHODS):
            return False
        for hooks in load_hook_dicts(module):
            functions += map(unwrap_hook, hooks.values())
    origins = {str(getattr(each, "__module__", "")) for each in functions}
    return all(
        each.startswith("torch.nn.modules.") or each in WRAPPER_HOOK_MODULES for each in origins
    )


def unwrap_hook(hook: Any) -> Any:
    """Returns the function that was registered, for a value in one of those dicts."""
    return hook.hook if isinstance(hook, nn.modules.module._WrappedHook) else hook


def metadata_of(state_dict: object) -> Any:
    """Returns what `state_dict` has noted under each module's path. A plain dict gives None."""
    return getattr(state_dict, "_metadata", None)


def set_metadata(state_dict: object, metadata: Any) -> None:
    """Attaches to an `OrderedDict` what `load_state_dict` passes on to each module, by its path."""
    vars(state_dict)["_metadata"] = metadata


def default_metadata(module: nn.Module) -> dict[str, int]:
    """Returns what `state_dict` notes for this module, unless a hook adds to it."""
    return {"version": module._version}
