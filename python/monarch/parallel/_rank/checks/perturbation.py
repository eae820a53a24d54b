"""Moves a model's weights away from their first values for a while, without a copy of them.

A new model can hide that its loss compares samples: a last layer of zeros gives all the same score,
and so does a policy that still equals its reference.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

#: The integers of each type's width, and the bit of the mantissa that is worth an eighth.
_BITS = {
    torch.float64: (torch.int64, 1 << 49),
    torch.float32: (torch.int32, 1 << 20),
    torch.float16: (torch.int16, 1 << 7),
    torch.bfloat16: (torch.int16, 1 << 4),
}


@contextlib.contextmanager
def perturbed(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Ranks that hold the same values disturb them alike. Afterwards each bit is as it was."""
    with contextlib.ExitStack() as undoing:
        for name, weight in weights.items():
            if type(weight) is not Tensor or weight.dtype not in _BITS or not weight.numel():
                continue
            kind, bit = _BITS[weight.dtype]
            bits = weight.data.view(kind)
            if bits[(0,) * bits.dim()] or bits.any():
                bits.bitwise_xor_(bit)
                undoing.callback(bits.bitwise_xor_, bit)
                continue
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            bound = math.prod(weight.shape[1:]) ** -0.5
            undoing.callback(bits.zero_)
            weight.data.uniform_(-bound if weight.dim() > 1 else 0, bound, generator=generator)
        yield
