"""This module reads what torch keeps private on an optimizer."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, Final

from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)

#: Once an optimizer has a scheduler, its `step` sets an attribute of this name on it.
STEPPED_FLAG: Final = "_opt_called"
#: These dicts hold the hooks that run around the step of every optimizer.
GLOBAL_OPTIMIZER_HOOKS: tuple[dict[int, Any], ...] = (
    _global_optimizer_pre_hooks,
    _global_optimizer_post_hooks,
)

#: Returns the dicts of the hooks that run before and after this optimizer's step.
step_hook_dicts: Callable[[Optimizer], tuple[dict[int, Any], ...]] = attrgetter(
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
)


def has_scheduler(optimizer: Optimizer) -> bool:
    """Returns whether one of torch's schedulers has been made for the optimizer."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")
