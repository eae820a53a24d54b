"""These functions keep the controller's view of tensors right while users' code has the real ones.

Remote functions and endpoints both use them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from monarch.tensor_engine._aliases import NO_BASE, base_of
from monarch.tensor_engine._arguments import OpaqueRef
from monarch.tensor_engine._layout import Output
from monarch.tensor_engine._results import changed_inputs, outputs_in, versions_of


def aliases_of(inputs: list[Any]) -> list[Any]:
    """Users' code may change a tensor's shape or flags, which must not reach the stream's own."""
    return [each.detach() if isinstance(each, torch.Tensor) else each for each in inputs]


@contextlib.contextmanager
def tainting_changed_inputs(inputs: list[Any]) -> Iterator[None]:
    """Makes an error in the block also taint the inputs that were changed without a declaration."""
    versions = versions_of(inputs)
    try:
        yield
    except BaseException as error:
        # The native interpreter reads this attribute, and removes it.
        vars(error)["_changed_inputs"] = changed_inputs(inputs, versions)
        raise


def conformed_outputs(
    what: str, result: Any, inputs: list[Any], outputs: list[Output], may_be_kept: bool = False
) -> list[Any]:
    """Returns a result's outputs, with the layouts and the aliasing that the controller expects.

    An output is copied if it might share memory that the controller does not know of.
    `may_be_kept` says that the user's code may still hold the result.
    """
    leaves = outputs_in(result) if outputs else []
    if len(leaves) != len(outputs):
        raise RuntimeError(f"{what} gave {len(leaves)} tensors, where {len(outputs)} were expected")
    if any(isinstance(each, OpaqueRef) for each in (*inputs, *leaves)):
        may_be_kept = True
    conformed: list[Any] = []
    for leaf, (layout, base) in zip(leaves, outputs, strict=True):
        if layout is None:
            if not isinstance(leaf, OpaqueRef):
                raise TypeError(f"{what} gave a tensor, where an OpaqueRef was expected")
            conformed.append(leaf)
            continue
        tensor = layout.conform(leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, what)
        if base == NO_BASE and (may_be_kept or base_of(tensor, inputs + conformed) != NO_BASE):
            tensor = layout.empty(tensor.device).copy_(tensor)
        conformed.append(tensor)
    return conformed
