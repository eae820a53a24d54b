"""This module reaches the state that FSDP2 keeps for the modules that `fully_shard` was given.

It does not import FSDP, which is slow: no such module exists before that is done.
"""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn


def set_fsdp_root(root: Any) -> None:
    """Call it once all is sharded, or FSDP takes whichever module is called first for the root."""
    root._get_fsdp_state()._lazy_init()


def is_fsdp_hook(hook: Any) -> bool:
    """Returns whether this is a hook by which FSDP gathers or frees a module's weights."""
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")


def clear_post_forward_order(module: Any) -> None:
    """Clears FSDP's log of forward passes, which it does itself only in a backward pass."""
    state = module._get_fsdp_state()
    state._comm_ctx.post_forward_order.clear()
    for group in _groups_in(state):
        group._post_forward_indices.clear()


def widen_missing_gradients(module: Any) -> None:
    """Gives zeros to the weights that have not yet got a gradient in the type of the reduction.

    FSDP refuses to reduce gradients that it has accumulated in that type together with others.
    """
    for group in parameter_groups_of(module):
        records = [each for each in group.fsdp_params if each.sharded_param.requires_grad]
        sums = [each.unsharded_accumulated_grad for each in records]
        if (example := next((each for each in sums if each is not None), None)) is not None:
            for record in records:
                if record.unsharded_accumulated_grad is None:
                    record.unsharded_accumulated_grad = example.new_zeros(record._orig_size)


def parameter_groups_of(module: Any) -> list[Any]:
    """Returns the groups of parameters that FSDP gathers for this module itself.

    Each has a `mesh_info`, and in `fsdp_params` a record for each parameter.
    """
    return _groups_in(module._get_fsdp_state())


def _groups_in(state: Any) -> list[Any]:
    # Older versions of torch have at most one group for a module.
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def parameter_record_types() -> tuple[type[Any], ...]:
    """Returns the class of FSDP's record of a parameter, or no class if FSDP is not imported.

    A record has the shard in `sharded_param`, also while its module holds the gathered weight.
    """
    defining = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    kind = getattr(defining, "FSDPParam", None)
    return () if kind is None else (kind,)


def module_of_record(record: Any) -> "nn.Module":
    """Returns the module that has the parameter of which this is FSDP's record."""
    module: nn.Module = record._module_info.module
    return module
