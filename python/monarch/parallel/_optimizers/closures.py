"""This module carries the numbers that step hooks and `LambdaLR`'s functions keep in variables.

No `state_dict` has those, so a checkpoint does not either, but they survive a move to other ranks.
"""

import copy
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from monarch._torch.optimizers import step_hook_dicts
from monarch._training.variables import Variable, VariableFinder

_NUMBERS = bool, int, float


def variables_of(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> list[Variable]:
    hooks = [hook for each in optimizers for own in step_hook_dicts(each) for hook in own.values()]
    lambdas = [function for each in schedulers for function in getattr(each, "lr_lambdas", ())]
    finder = VariableFinder()
    return [variable for function in (*hooks, *lambdas) for variable in finder.add(function)]


def values_of(variables: Sequence[Variable]) -> dict[int, Any]:
    """Returns by their positions those that are numbers, or lists or dicts of numbers."""
    values = enumerate(each.get() for each in variables)
    return {position: copy.copy(value) for position, value in values if _is_numeric(value)}


def put_values(variables: Sequence[Variable], values: dict[int, Any]) -> None:
    """A list or a dict is changed in place, since several functions may share it."""
    for position, value in values.items():
        own = variables[position].get()
        if type(own) is type(value) is list:
            own[:] = value
        elif type(own) is type(value) is dict:
            own.clear()
            own.update(value)
        else:
            variables[position].set(copy.copy(value))


def _is_numeric(value: Any) -> bool:
    if type(value) is dict:
        has_plain_keys = all(type(key) in (str, int) for key in value)
        return has_plain_keys and _is_numeric([*value.values()])
    if type(value) is list:
        return all(type(each) in _NUMBERS for each in value)
    return type(value) in _NUMBERS
