"""This module times a trace's operations on this CPU, where speeds differ too much to guess."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from monarch.parallel._deferred_init.replay import Operation, View, map_arguments

#: Larger operations are not timed, since they run near the speeds that the mesh has shown.
_BYTES_MAX, _FLOPS_MAX = 32 << 20, 2e9
_SIDE = 384


class OpTimer:
    """This gives an operation's time as the FLOPs that a large matrix product does in that time.

    In that unit the figures suit any proc, and not only the one that has measured them.
    """

    def __init__(self) -> None:
        matrix = torch.full((_SIDE, _SIDE), 1 / _SIDE, device="cpu")
        self._flops = 2 * _SIDE**3 / _seconds(lambda: matrix @ matrix, 9)
        self._known: dict[str, float | None] = {}

    def flops(self, operation: Operation, counted: float) -> float | None:
        """Returns None for a large operation, or one whose inputs cannot be made up, as indices."""
        views = [*operation.inputs, *operation.outputs.values()]
        if not (operation.inputs and (operation.outputs or operation.changes)):
            return None
        if counted > _FLOPS_MAX or sum(each.storage.meta.nbytes() for each in views) > _BYTES_MAX:
            return None
        if any(each.dtype not in (torch.float32, torch.bool) for each in operation.inputs):
            return None
        layouts = map_arguments(View, lambda v: (v.shape, v.strides), operation.arguments)
        key = f"{operation.function}{layouts}"
        if key not in self._known:
            self._known[key] = self._time(operation)
        return self._known[key]

    def _time(self, operation: Operation) -> float | None:
        def made_up(view: View) -> Tensor:
            count = view.storage.meta.nbytes() // view.dtype.itemsize
            return view.on(torch.full([count], 0.5, device="cpu").to(view.dtype).untyped_storage())

        args, kwargs = map_arguments(View, made_up, operation.arguments)
        try:
            return _seconds(lambda: operation.function(*args, **kwargs), 3) * self._flops
        except RuntimeError:  # it does not accept the made-up values
            return None


def _seconds(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
