"""This module makes a trace on the CPU show the attention that a GPU would run."""

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class FusedAttention(TorchFunctionMode):
    """This mode keeps attention on the CPU's fused kernel, at the cost of its values.

    With dropout, or with values that are narrower than the keys, the CPU makes the whole matrix of
    scores, which a GPU does not.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.scaled_dot_product_attention or len(args) != 3:
            return func(*args, **kwargs or {})
        query, key, value = args
        width, missing = value.shape[-1], key.shape[-1] - value.shape[-1]
        kwargs = (kwargs or {}) | {"dropout_p": 0.0}
        if not 0 < missing <= width:
            return func(query, key, value, **kwargs)
        return func(query, key, torch.cat([value, value[..., :missing]], -1), **kwargs)[..., :width]
