"""This module seeds the random generators of torch, NumPy and Python, global or not."""

import random
from typing import Any

import numpy
import torch


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)


def is_seedable(generator: Any) -> bool:
    return not isinstance(generator, random.SystemRandom)


def state_of(generator: Any) -> Any:
    if isinstance(generator, numpy.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def seed_generator(generator: Any, seed: int) -> None:
    if isinstance(generator, numpy.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)
