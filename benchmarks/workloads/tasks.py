"""The sizes and the torch work that all systems share. Only the rows that use torch import it."""

from collections.abc import Callable
from typing import Any

from sampling import Samples, time_calls

GAP_S = 0.001
IN_FLIGHT = 10_000
PACKET_BYTES_MIN = 54  # the Ethernet, IP and TCP headers
PROCS = 8
READ_BYTES = 256 << 20
TENSOR_BYTES = 64 << 20

# By the row's name: bytes, and the calls in a burst. Each call multiplies the elements by the
# number of ranks, so a longer burst would overflow.
ALL_REDUCES = {"4k": (4 << 10, 32), "1m": (1 << 20, 16), "64m": (64 << 20, 2)}


def add_ends(tensor: Any) -> float:
    return float(tensor[0]) + float(tensor[-1])


def time_tensor_calls(call: Callable[[Any], float]) -> Samples:
    """Times a `call` that answers with `add_ends`. Both ends change, so a stale copy shows."""
    import torch

    tensor = torch.ones(TENSOR_BYTES // 4, dtype=torch.float32)

    def stamp_and_call(i: int) -> float:
        tensor[0] = tensor[-1] = i
        return call(tensor)

    return time_calls(stamp_and_call, lambda i: 2.0 * i)


def first_optimizer_step() -> bool:
    """Imports torch and trains a small model for one step. True if its weights moved."""
    import torch

    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    before = model.weight.detach().clone()
    model(torch.randn(4, 16)).square().mean().backward()
    optimizer.step()
    return not torch.equal(model.weight, before)
