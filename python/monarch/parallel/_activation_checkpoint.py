"""This module applies recomputation, which torch calls activation checkpointing, to a block."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from monarch._torch.autograd import in_backward


def apply_recompute(block: nn.Module, *, only_while_training: bool = False) -> None:
    """Makes the block drop its activations, and run its `forward` again in the backward pass.

    `only_while_training` is for a block that manages its own cache in evaluation mode, where it
    would fill that cache twice.
    """
    forward = block.forward

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or (only_while_training and not block.training):
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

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
