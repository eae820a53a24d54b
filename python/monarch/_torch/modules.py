"""This module reaches the dicts in which an `nn.Module` keeps its tensors, children and hooks.

Code that writes to these dicts bypasses the module's own `__setattr__` and torch's checks.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final, Literal

import torch
from torch import nn

#: A registry is the name of the attribute in which a module keeps its parameters or its buffers.
Registry = Literal["_parameters", "_buffers"]
PARAMETERS: Final = "_parameters"
BUFFERS: Final = "_buffers"
#: For the names of the dicts of forward hooks and pre-hooks, this gives those of the dicts that
#: say which of the hooks take keyword arguments. All have the ids of the hooks' handles as keys.
FORWARD_HOOK_REGISTRIES = {
    "_forward_hooks": "_forward_hooks_with_kwargs",
    "_forward_pre_hooks": "_forward_pre_hooks_with_kwargs",
}
#: If a module has a function under this name, then calling the module calls that instead.
CALL_OVERRIDE: Final = "_compiled_call_impl"

#: This is the base of all classes of batch normalisation, and of no instance normalisation.
BatchNormBase = nn.modules.batchnorm._BatchNorm

#: These dicts hold the hooks that run around the call of every module.
GLOBAL_MODULE_HOOKS: tuple[dict[int, Any], ...] = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_backward_pre_hooks,
    nn.modules.module._global_backward_hooks,
)

#: Returns the module's own buffers by name, including those that are None.
buffer_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter(BUFFERS)
#: Returns the module's children by name. For a TorchScript module the result is no `dict`.
child_dict: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
#: Returns the hooks that run after the module's `forward`, by the ids of their handles.
forward_hook_dict: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
#: Returns the hooks that run before it, likewise.
forward_pre_hook_dict: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
#: Returns all the module's dicts on which a call of it, and its backward pass, depend.
dicts_used_by_call: Callable[[nn.Module], tuple[dict[Any, Any], ...]] = attrgetter(
    PARAMETERS,
    BUFFERS,
    "_modules",
    *FORWARD_HOOK_REGISTRIES,
    "_backward_hooks",
    "_backward_pre_hooks",
)


def parameter_dict(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own parameters by name, including those that are None."""
    return module._parameters  # `torch.compile` traces some callers, but not an `attrgetter`


def is_constructed(module: nn.Module) -> bool:
    """Returns whether `nn.Module.__init__` has run on the module."""
    return "_modules" in vars(module)


def is_persistent_buffer(module: nn.Module, name: str) -> bool:
    """Returns whether `state_dict` includes the module's buffer of this name."""
    return name not in module._non_persistent_buffers_set


def script_attributes(module: Any) -> dict[str, Any]:
    """Returns a TorchScript module's own attributes, apart from its weights, buffers and children.

    Objects of TorchScript's classes are left out too, since they cannot be copied.
    """
    listed = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return {
        name: value
        for name, value in listed
        if not (name in module._parameters or name in module._buffers or name in module._modules)
        and not isinstance(value, torch.ScriptObject)
    }


def set_script_attribute(module: Any, name: str, value: Any) -> None:
    module._c.setattr(name, value)


def has_forward_hooks(module: nn.Module) -> bool:
    """Returns whether the module has a hook that runs before or after its `forward`."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def default_call_of(module: nn.Module) -> Callable[..., Any]:
    """Returns the function that runs the module's hooks and `forward`, whatever overrides it."""
    return module._call_impl


def override_call(module: nn.Module, call: Callable[..., Any] | None) -> None:
    """Has each call of the module go to `call`, as `Module.compile` does. None undoes that.

    Unlike a replaced `forward`, the function runs outside the module's hooks, such as FSDP's.
    """
    setattr(module, CALL_OVERRIDE, call)


def has_call_override(module: nn.Module) -> bool:
    return getattr(module, CALL_OVERRIDE) is not None
