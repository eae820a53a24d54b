"""`grad_function` is a shorter way to write a `torch.autograd.Function`."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def grad_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes an autograd function from one that returns its output and a closure.

    The closure is the backward pass: it maps the output's gradients to those of the arguments.
    """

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
