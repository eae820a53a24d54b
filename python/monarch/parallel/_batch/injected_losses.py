"""This module finds, and refuses, a loss that a model adds to the backward pass by itself.

Some routers pass their auxiliary loss to an `autograd.Function`, whose backward pass gives it a
gradient of 1. That term is in no loss that can be compared or weighted, so every micro-batch would
add all of it.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from monarch._base.errors import UsageError
from monarch._torch import autograd

_PRODUCTS = "Mm", "Addmm", "Bmm", "Convolution"


def refuse_injected_loss(loss: Tensor) -> None:
    for node in _nodes_before(loss.grad_fn):
        if not issubclass(type(node), BackwardCFunction) or _is_scalar(node):
            continue
        scalars = (each for each, _ in node.next_functions if each is not None and _is_scalar(each))
        # A scalar that comes from weights alone, such as a learnt scale, is the same for every
        # micro-batch. One that comes from a matrix product depends on the batch.
        if any(e.name().startswith(_PRODUCTS) for each in scalars for e in _nodes_before(each)):
            raise UsageError(
                f"the model gives {node.name().removesuffix('Backward')}, an autograd.Function, a "
                "single number that it has computed from the batch, so its gradient cannot be "
                "shared out. If that is an auxiliary loss, return it and add it to the loss"
            )


def _is_scalar(node: Any) -> bool:
    return all(not each.shape for each in autograd.results_of(node))


def _nodes_before(last: Any) -> Iterator[Any]:
    pending, seen = [last], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += (earlier for earlier, _ in node.next_functions)
