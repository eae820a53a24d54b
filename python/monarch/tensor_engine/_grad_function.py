"""A shorter way to write an autograd function."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def grad_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` returns its output, and a function from that one's gradients to its arguments'."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            output, ctx.closure = function(*args)
            return output

        @staticmethod
        def backward(ctx: Any, *gradients: Any) -> Any:
            return ctx.closure(*gradients)

    @functools.wraps(function)
    def apply(*args: Any) -> Any:
        return Function.apply(*args)  # type: ignore[no-untyped-call]

    return apply
