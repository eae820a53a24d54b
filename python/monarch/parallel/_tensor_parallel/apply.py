"""The modules that a plan is made of, and what is wrapped around their `forward`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from monarch.parallel._model.blocks import (
    Place,
)
from monarch.parallel._tensor_parallel import rules  # noqa: F401, which registers them
from monarch.parallel._tensor_parallel.tensor import TPGroup, TPTensor


@contextlib.contextmanager
def standing_in(
    makers: Mapping[Place, Callable[[Any], Tensor]], kind: str = "_parameters"
) -> Iterator[None]:
    """Meanwhile each of these parameters is what its maker makes of it."""
    kept = {(module, key): getattr(module, kind)[key] for module, key in makers}
    try:
        for (module, key), make in makers.items():
            getattr(module, kind)[key] = make(kept[module, key])
        yield
    finally:
        for (module, key), parameter in kept.items():
            getattr(module, kind)[key] = parameter


def with_splits(
    block: nn.Module,
    forward: Callable[..., Any],
    makers: Mapping[Place, Callable[[Any], Tensor]],
    tp_group: TPGroup,
) -> Callable[..., Any]:
    """A `forward` that sees the block's split weights as `TPTensor`s, and gives whole results."""
    inside = set(block.modules())
    own = {place: make for place, make in makers.items() if place[0] in inside}

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with standing_in(own):
                return tp_group.leave(forward(*args, **kwargs))
        finally:
            tp_group.forget()

    return run if own else forward


def for_recomputation(
    block: nn.Module, makers: Mapping[Place, Callable[[Any], Tensor]]
) -> dict[nn.Module, Callable[..., Any]]:
    """A `forward` for each layer with split weights inside the block, since the model's own
    `checkpoint` may call those again after the block's call has ended."""

    def covered(layer: nn.Module) -> Callable[..., Any]:
        inside, forward = set(layer.modules()), layer.forward
        own = {place: make for place, make in makers.items() if place[0] in inside}
        module, key = next(iter(own))

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if isinstance(module._parameters[key], TPTensor):
                return forward(*args, **kwargs)
            with standing_in(own):
                return forward(*args, **kwargs)

        return run

    owners = {module for module, _ in makers}
    return {each: covered(each) for each in block.modules() if each in owners and each is not block}


def recomputed(
    forward: Callable[..., Any], only_while_training: nn.Module | None = None
) -> Callable[..., Any]:
    """Outside training, a module that manages its own cache may fill it twice."""

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        is_training = only_while_training is None or only_while_training.training
        if not (is_training and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    return run
