"""Times a trace's kinds of operation on this CPU, where their speeds differ too much to guess."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from monarch.parallel._deferred_init.replay import Operation, View

_BYTES_MAX, _FLOPS_MAX = 32 << 20, 2e9  # larger ones run near the speeds that the mesh has shown
_SIDE = 384


class Timer:
    """It counts in operations of a large matrix product, so that its figures suit any proc."""

    def __init__(self) -> None:
        matrix = torch.full((_SIDE, _SIDE), 1 / _SIDE, device="cpu")
        self._flops = 2 * _SIDE**3 / _seconds(lambda: matrix @ matrix, 9)
        self._known: dict[str, float | None] = {}

    def flops(self, operation: Operation, counted: float) -> float | None:
        """None for one that is large, or whose inputs cannot be made up, such as indices."""
        views = [*operation.inputs, *operation.outputs.values()]
        if not (operation.inputs and (operation.outputs or operation.changes)):
            return None
        if counted > _FLOPS_MAX or sum(each.cell.meta.nbytes() for each in views) > _BYTES_MAX:
            return None
        if any(each.dtype not in (torch.float32, torch.bool) for each in operation.inputs):
            return None
        layouts = pytree.tree_map_only(View, lambda v: (v.shape, v.strides), operation.arguments)
        if (key := f"{operation.function}{layouts}") not in self._known:
            self._known[key] = self._time(operation)
        return self._known[key]

    def _time(self, operation: Operation) -> float | None:
        def made_up(view: View) -> Tensor:
            count = view.cell.meta.nbytes() // view.dtype.itemsize
            return view.on(torch.full([count], 0.5, device="cpu").to(view.dtype).untyped_storage())

        args, kwargs = pytree.tree_map_only(View, made_up, operation.arguments)
        try:
            return _seconds(lambda: operation.function(*args, **kwargs), 3) * self._flops
        except RuntimeError:  # such values make no sense to it
            return None


def _seconds(work: Callable[[], Any], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)
