"""`are_equal` compares users' objects by value, where `==` would compare them by identity."""

import collections
import enum
import functools
import random
import types
from typing import Any

import cloudpickle
import numpy
import torch
from torch import Tensor, nn

from monarch._torch.dynamo import DYNAMO_MODULE

#: Objects from these packages are handles to something else, so their attributes are no values.
HANDLE_PACKAGES = (
    *("monarch.", "torch.distributed.", f"{DYNAMO_MODULE}.", "torch.fx.", "torch.jit."),
    *("logging.", "threading.", "queue.", "multiprocessing.", "concurrent.", "asyncio."),
)
CODE_TYPES = type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum
GENERATOR_TYPES = torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState


def are_equal(one: Any, other: Any) -> bool:
    """Compares by value, through containers and objects' attributes. NaN equals NaN."""
    if one is other:
        return True
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return _are_equal_tensors(one, other)
    if type(one) is not type(other):
        return False
    if isinstance(one, numpy.ndarray):
        return bool(one.shape == other.shape and one.tobytes() == other.tobytes())
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple | collections.deque):
        return len(one) == len(other) and all(map(are_equal, one, other))
    if isinstance(one, set | frozenset | str):
        return bool(one == other)
    kind: type = type(one)
    if _keeps_state_in_dict(kind) and vars(one):
        return are_equal(vars(one), vars(other))
    return bool(cloudpickle.dumps(one) == cloudpickle.dumps(other))


def _are_equal_tensors(one: Tensor, other: Tensor) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one = one.detach().to_dense()
    other = other.detach().to_dense().to(one.device)
    return torch.equal(one, other) or bool(((one == other) | one.isnan() & other.isnan()).all())


@functools.lru_cache(1024)
def _keeps_state_in_dict(kind: type) -> bool:
    """Tells whether `__dict__` holds the whole value of an instance of this class."""
    if issubclass(kind, (*CODE_TYPES, *GENERATOR_TYPES, nn.Module, bytearray)):
        return False
    if f"{kind.__module__}.".startswith(HANDLE_PACKAGES):
        return False
    has_slots = any(
        isinstance(attribute, types.MemberDescriptorType)
        for base in kind.__mro__
        if hasattr(base, "__slots__")
        for attribute in vars(base).values()
    )
    return bool(kind.__dictoffset__) and not has_slots
