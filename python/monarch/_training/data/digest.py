"""`digest` tells whether samples that were read again, perhaps elsewhere, are the same ones."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import numpy
import torch

_EXACT = {type(None), bool, int, str, bytes}


def digest(value: Any, crc: int = 0) -> int:
    """Returns a checksum of the numbers, texts, arrays and images in a value.

    Floats count by the first digits of their sum, since another CPU may round them differently.
    """
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        tensor = value.detach().cpu()
        value = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    kinds = {*map(type, value)} if isinstance(value, list | tuple) else {type(value)}
    if kinds == {float}:
        value = numpy.asarray(value)
    if kinds <= _EXACT:
        return zlib.crc32(ascii(value).encode(), crc)
    if isinstance(value, numpy.ndarray | numpy.generic):
        if value.dtype.kind in "fc":
            return digest(f"{value.shape} {value.sum(dtype=complex):.3e}", crc)
        if not value.dtype.hasobject:
            return zlib.crc32(value.tobytes(), crc)
        value = value.tolist()
    if dataclasses.is_dataclass(value):
        value = [getattr(value, each.name) for each in dataclasses.fields(value)]
    elif isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    elif hasattr(value, "__array_interface__"):
        return digest(numpy.asarray(value), crc)
    for member in value if isinstance(value, list | tuple) else ():
        crc = digest(member, crc)
    return crc
