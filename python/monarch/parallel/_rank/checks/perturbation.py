"""This module moves a model's weights away from their values for a while, without copying them.

A new model can hide that its loss compares samples: a last layer of zeros gives all the same score,
and so does a policy that still equals its reference.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

#: For each type, the integer type of the same width, and the mantissa's bit that is worth an
#: eighth.
_BITS = {
    torch.float64: (torch.int64, 1 << 49),
    torch.float32: (torch.int32, 1 << 20),
    torch.float16: (torch.int16, 1 << 7),
    torch.bfloat16: (torch.int16, 1 << 4),
}


@contextlib.contextmanager
def perturbed(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Flips one bit of each element, or fills a weight of zeros at random, and then undoes that.

    Ranks that hold the same values perturb them alike.
    """
    with contextlib.ExitStack() as undo:
        for name, weight in weights.items():
            if type(weight) is not Tensor or weight.dtype not in _BITS or not weight.numel():
                continue
            integer_type, bit = _BITS[weight.dtype]
            bits = weight.data.view(integer_type)
            if bits[(0,) * bits.dim()] or bits.any():  # the first element usually saves a scan
                bits.bitwise_xor_(bit)
                undo.callback(bits.bitwise_xor_, bit)
                continue
            generator = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
            bound = math.prod(weight.shape[1:]) ** -0.5
            undo.callback(bits.zero_)
            weight.data.uniform_(-bound if weight.dim() > 1 else 0, bound, generator=generator)
        yield
