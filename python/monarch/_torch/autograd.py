"""This module looks at autograd's graph, and at how far a backward pass has come in it."""

from collections.abc import Callable, Sequence
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MEAN = 1  # in ATen's enum `Reduction`

#: Returns the node that the backward pass runs on this thread, or None.
current_node: Callable[[], Any] = torch._C._current_autograd_node
#: Returns the number that this thread's next node will get. Each new node increments it.
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
#: Returns the number that a node got when it was made.
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
#: Returns a record with a `shape` for each result of the operation that a node belongs to.
results_of: Callable[[Any], Sequence[Any]] = attrgetter("_input_metadata")


def in_backward() -> bool:
    """Returns whether the caller runs inside a backward pass."""
    return torch._C._current_graph_task_id() != -1


def in_custom_function() -> bool:
    """Returns whether the caller runs in the `forward` of an `autograd.Function`.

    Unlike `no_grad`, that turns forward-mode gradients off too.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_reduction(node: Any) -> bool:
    """Returns whether the node is of a loss function, or of a sum or mean over some dimensions."""
    if node.name().startswith(("Mean", "Sum")) and getattr(node, "_saved_self_sym_sizes", ()):
        return True
    return hasattr(node, "_saved_reduction")


def is_mean_loss(node: Any) -> bool:
    """Returns whether the node is of a loss function with `reduction="mean"`."""
    return bool(getattr(node, "_saved_reduction", None) == _MEAN)


def saved_input(node: Any) -> Any:
    """Returns the first operand of the node's operation, or None if the node has not kept it."""
    return getattr(node, "_saved_self", None)


def saved_other(node: Any) -> Any:
    """Returns the second operand of a product or quotient, or None if the node has not kept it."""
    return getattr(node, "_saved_other", None)


#: Returns how many elements the input of a mean had, from its node.
saved_element_count: Callable[[Any], int] = attrgetter("_saved_self_sym_numel")


class NllLossNode(NamedTuple):
    """This reads what the node of `nll_loss`, and so of `cross_entropy`, has saved."""

    node: Any

    @property
    def total_weight(self) -> Tensor:
        """Returns what the mean divides by, in the dtype of the loss."""
        return self.node._saved_total_weight  # type: ignore[no-any-return]

    @property
    def class_weights(self) -> Tensor | None:
        return self.node._saved_weight  # type: ignore[no-any-return]

    @property
    def target(self) -> Tensor:
        return self.node._saved_target  # type: ignore[no-any-return]

    @property
    def ignore_index(self) -> int:
        unsigned: int = self.node._saved_ignore_index
        return (unsigned + 2**63) % 2**64 - 2**63
