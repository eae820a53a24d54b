"""This module drives the reducer of `DistributedDataParallel`, which buckets the gradients."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def build_buckets(
    ddp: Any, parameters: Sequence[Tensor], zero_gradient: Callable[[Tensor], Tensor]
) -> None:
    """Shows a new DDP one backward pass of zeros, and has it lay out its final buckets. Collective.

    DDP has a single bucket until it has seen a backward pass, and keeps the gradients outside
    of its buckets until it has seen another.
    """
    ddp.reducer.prepare_for_backward([])
    for parameter in reversed(parameters):
        parameter.backward(zero_gradient(parameter))  # type: ignore[no-untyped-call]
    for parameter in parameters:
        parameter.grad = zero_gradient(parameter)
    ddp.reducer._rebuild_buckets()
