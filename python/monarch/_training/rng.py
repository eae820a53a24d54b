"""`seed_all` seeds the global random generators of torch, NumPy and Python."""

import random

import numpy
import torch


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.manual_seed(seed)
