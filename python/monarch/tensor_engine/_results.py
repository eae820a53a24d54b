"""`ResultSpec` describes the result of a remote function or an endpoint, without its elements."""

import contextlib
from typing import Any, NamedTuple

import torch

from monarch._runtime.serialization.pickling import dumps
from monarch._torch import pytree
from monarch._torch.tensors import version_of
from monarch.tensor_engine._aliases import NO_BASE, base_of
from monarch.tensor_engine._arguments import OpaqueRef
from monarch.tensor_engine._layout import Output, StridedLayout

# The leaves of a result that stay on the workers. All others but None are its plain values.
_OUTPUT_TYPES = torch.Tensor, OpaqueRef


class OutputSlot:
    """This class itself marks the place of an output in `ResultSpec.skeleton`."""


class ResultSpec(NamedTuple):
    """A result spec is what the controller expects of a call, so that it need not wait for it."""

    skeleton: Any  # the result, with `OutputSlot` in the place of each output
    outputs: list[Output]
    written: frozenset[int]  # the indices of the inputs that the call changes

    @staticmethod
    def of(result: Any, inputs: list[Any], versions_before: list[int]) -> "ResultSpec":
        outputs: list[Output] = []
        for leaf in outputs_in(result):
            if isinstance(leaf, torch.Tensor):
                outputs.append((StridedLayout.of(leaf), base_of(leaf, inputs)))
            else:
                outputs.append((None, NO_BASE))
        skeleton = pytree.tree_map_only(_OUTPUT_TYPES, lambda _: OutputSlot, result)
        return ResultSpec(skeleton, outputs, frozenset(changed_inputs(inputs, versions_before)))

    def plain_values(self) -> list[Any]:
        leaves = pytree.tree_leaves(self.skeleton)
        return [leaf for leaf in leaves if leaf is not None and leaf is not OutputSlot]


#: The spec of a call that returns None and changes no argument.
NO_RESULT = ResultSpec(None, [], frozenset())


def outputs_in(result: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, _OUTPUT_TYPES)]


def plain_values_in(result: Any) -> list[Any]:
    leaves = pytree.tree_leaves(result)
    return [leaf for leaf in leaves if leaf is not None and not isinstance(leaf, _OUTPUT_TYPES)]


def are_equal(values: list[Any], others: list[Any]) -> bool:
    """Compares plain values with `==`, and failing that by their pickles."""
    with contextlib.suppress(ValueError):  # arrays have no truth value
        if values == others:
            return True
    return [dumps(value) for value in values] == [dumps(other) for other in others]


def versions_of(inputs: list[Any]) -> list[int]:
    """Returns the counters that torch increments whenever a tensor is changed in place."""
    return [version_of(each) if isinstance(each, torch.Tensor) else 0 for each in inputs]


def changed_inputs(inputs: list[Any], versions_before: list[int]) -> list[int]:
    versions = versions_of(inputs)
    return [index for index, version in enumerate(versions) if version != versions_before[index]]
