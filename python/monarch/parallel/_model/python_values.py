"""This module lists the Python values that a model's code can reach, without copying any.

Two such lists show whether a call has changed something. The walk in `attributes` cannot serve
here: it copies tensors, which a trace would record as the model's work, and it has no limit of
depth, which globals need.
"""

import collections
import itertools
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from monarch._torch.modules import FORWARD_HOOK_REGISTRIES
from monarch._training.variables import Variable, VariableFinder

ATOM_TYPES = type(None), bool, int, float, str
CODE_TYPES = type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module
TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_LIBRARIES = "logging", "monarch", "torch."
_DEPTH_MAX = 4
_PLAIN_VALUES_MAX = 1024


def variables_by_module(model: nn.Module) -> dict[nn.Module, list[Variable]]:
    """Returns the globals, class attributes and closures' variables that each module may use."""

    def subjects_of(module: nn.Module) -> list[Any]:
        own = vars(module)
        held = [value for key, value in own.items() if key not in TORCH_ATTRIBUTES]
        held += [own.get(registry) for registry in FORWARD_HOOK_REGISTRIES]
        return [module, *(each for value in held for each in _walk(value))]

    subjects = {module: subjects_of(module) for module in model.modules()}
    of_all = VariableFinder()
    if not _variables(of_all, itertools.chain.from_iterable(subjects.values())):
        return {}
    return {each: _variables(VariableFinder(of_all.names), subjects[each]) for each in subjects}


def _variables(finder: VariableFinder, subjects: Iterable[Any]) -> list[Variable]:
    return [variable for each in subjects for variable in finder.add(each)]


def plain_values(value: Any) -> list[Any]:
    """Returns the first numbers and strings among `value` and what it holds."""
    first = itertools.islice(_walk(value), _PLAIN_VALUES_MAX)
    return [each for each in first if isinstance(each, ATOM_TYPES)]


def reachable_values(value: Any) -> list[Any]:
    """Returns `value` and what it holds, to a fixed depth."""
    return [*_walk(value)]


def _walk(value: Any, depth: int = _DEPTH_MAX) -> Iterator[Any]:
    """Yields `value` and what it holds. It does not look into libraries' objects, as loggers."""
    members: Any = ()
    if isinstance(value, dict):
        members = value.values()
    elif isinstance(value, list | tuple | set | collections.deque):
        members = value
    elif not (
        isinstance(value, (Tensor, *ATOM_TYPES, *CODE_TYPES))
        or type(value).__module__.startswith(_LIBRARIES)
    ):
        members = getattr(value, "__dict__", {}).values()
    yield value
    if depth:
        for member in members:
            yield from _walk(member, depth - 1)


def differ(one: list[Any], other: list[Any]) -> bool:
    """Compares two results of `reachable_values` by identity."""
    return len(one) != len(other) or not all(map(operator.is_, one, other))
