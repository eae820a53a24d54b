"""`shallow_signature` is a cheap way to notice that an object, such as a data set, has changed."""

import itertools
from typing import Any

import numpy
from torch import Tensor

from monarch._torch.tensors import version_of

# How many attributes or items of one object are looked at.
_MEMBERS_MAX = 32


def shallow_signature(value: Any, depth: int = 4) -> object:
    """Sums up an object's plain values and the identities of its other members, to some depth."""
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, Tensor):
        return id(value), None if value.is_inference() else version_of(value)
    if type(value) is numpy.ndarray:
        return id(value), value.flat[:_MEMBERS_MAX].tobytes()
    members = value if type(value) in (list, tuple) else getattr(value, "__dict__", {}).values()
    if len(members) > _MEMBERS_MAX:  # these are probably the samples
        depth = min(depth, 1)
    visited = itertools.islice(members, _MEMBERS_MAX if depth else 0)
    return id(value), len(members), [shallow_signature(each, depth - 1) for each in visited]
