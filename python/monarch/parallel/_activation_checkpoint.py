"""This module applies recomputation, which torch calls activation checkpointing, to a block."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

from monarch._torch.autograd import in_backward
from monarch._torch.operators import GROUPED_MM
from monarch.parallel._tensor_parallel.tensor import as_shards

_PRODUCTS = {torch.ops.aten.mm, torch.ops.aten.addmm, GROUPED_MM}


def is_costly(operator: Any) -> bool:
    """Returns whether selective recomputation keeps the results of this operator's overload."""
    packet = getattr(operator, "overloadpacket", None)
    return packet in _PRODUCTS or "attention" in getattr(packet, "__name__", "")


def _selective_contexts() -> Any:
    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
        return is_costly(operator)

    return checkpoint.create_selective_checkpoint_contexts(policy)  # type: ignore[no-untyped-call]


def apply_recompute(
    block: nn.Module,
    *,
    is_selective: bool = False,
    may_stop_early: bool = True,
    only_while_training: bool = False,
) -> None:
    """Makes the block drop its activations, and run its `forward` again in the backward pass.

    It must not stop early if ranks that meet in it would stop at different points.
    `only_while_training` is for a block that manages its own cache in evaluation mode, where it
    would fill that cache twice.
    """
    forward = block.forward
    options: dict[str, Any] = {"context_fn": _selective_contexts} if is_selective else {}

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or (only_while_training and not block.training):
            return forward(*args, **kwargs)
        shards, put_back = as_shards(args)
        return checkpoint.checkpoint(
            lambda *shards: forward(*put_back(shards), **kwargs),
            *shards,
            use_reentrant=False,
            early_stop=may_stop_early,
            **options,
        )

    block.forward = run


def disable_own_checkpointing(model: nn.Module) -> set[nn.Module]:
    """Stops Hugging Face's layers from recomputing themselves. Returns all modules within them.

    They would run again without their shards of the weights, so `apply_recompute` has to do it for
    them. The modules around them keep their flag, so the model still keeps no cache.
    """
    flagged = {each for each in model.modules() if getattr(each, "gradient_checkpointing", False)}
    innermost: list[Any] = [each for each in flagged if flagged & {*each.modules()} == {each}]
    for layer in innermost:
        layer.gradient_checkpointing = False
    return {module for layer in innermost for module in layer.modules()}


def is_recomputing() -> bool:
    """Returns whether the caller runs inside a backward pass, as a recomputed `forward` does."""
    return in_backward()
