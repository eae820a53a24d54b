"""This module spreads the experts of a `ModuleList`, which its parent calls one after another.

Which experts a rank calls depends on its tokens, so no call can wait for other ranks. The parent's
`forward` runs twice instead. The first time, each expert only notes its input. The ranks then
exchange and compute all of those at once, and the second time each expert returns its result.
"""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._torch import pytree
from monarch._torch.modules import BUFFERS, buffer_dict, default_call_of, override_call
from monarch.parallel._deferred_init.deferred_model import preserving_rng_state
from monarch.parallel._experts.fused import Gathering
from monarch.parallel._experts.layers import ExpertLayer
from monarch.parallel._model import attributes
from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._model.blocks import replacing_tensors
from monarch.parallel._tensor_parallel.tensor import put_together, take_apart, whole


class _Request(NamedTuple):
    """This is one call of an expert, as the other ranks hear of it."""

    expert: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class ListedExperts:
    """This takes over the `forward` of a list's parent, and the calls of its experts."""

    def __init__(
        self,
        name: str,
        parent: nn.Module,
        experts: list[nn.Module],
        layer: ExpertLayer,
        all_to_all: AllToAll,
        gathering: Gathering,
        device: torch.device,
    ) -> None:
        self._name = name
        self._parent = parent
        self._layer = layer
        self._all_to_all = all_to_all
        self._gathering = gathering
        self._device = device
        self._own_count = layer.count // all_to_all.size
        self._real_calls = [*map(default_call_of, experts)]
        #: The calls of the first run, and then the results that the second has yet to take.
        self._noted: list[tuple[_Request, Tensor]] | None = None
        self._results: collections.deque[tuple[_Request, Tensor]] = collections.deque()
        for index, expert in enumerate(experts):
            override_call(expert, functools.partial(self._call_expert, index))
        forward = parent.forward

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            with self._noting() as noted:
                forward(*args, **kwargs)
            results, link = self._exchange(noted)
            self._results = collections.deque(results)
            output = forward(*args, **kwargs)
            if self._results:
                raise self._diverged()
            return _tied_to(link, output)

        parent.forward = torch.compiler.disable(run)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def _noting(self) -> Iterator[list[tuple[_Request, Tensor]]]:
        """The first run leaves no trace in the generators, the buffers or the attributes."""
        buffers = {
            (module, key): Tensor.clone
            for module in self._parent.modules()
            for key, buffer in buffer_dict(module).items()
            if buffer is not None and self._layer.is_stateful
        }
        before = attributes.snapshot(self._parent, None) if self._layer.is_stateful else None
        self._noted = []
        try:
            with preserving_rng_state(), replacing_tensors(buffers, BUFFERS):
                yield self._noted
        finally:
            self._noted = None
            if before:
                attributes.restore(self._parent, before)

    def _call_expert(self, index: int, /, *args: Any, **kwargs: Any) -> Tensor:
        (tokens,) = *args, *kwargs.values()
        request = _Request(index, tuple(tokens.shape), tokens.dtype)
        if self._noted is not None:
            self._noted.append((request, whole(tokens).flatten().clone()))
            dtype = self._layer.result[1]
            return torch.zeros(self._result_shape(request), dtype=dtype, device=self._device)
        if not self._results or self._results[0][0] != request:
            raise self._diverged()
        return self._results.popleft()[1].clone()  # the caller may change it in place

    def _result_shape(self, request: _Request) -> tuple[int, ...]:
        return *request.shape[:-1], self._layer.result[0]

    def _exchange(
        self, noted: list[tuple[_Request, Tensor]]
    ) -> tuple[list[tuple[_Request, Tensor]], Tensor]:
        """Returns each call's result, and a tensor whose gradient starts the exchange's own."""
        all_to_all = self._all_to_all
        order = sorted(range(len(noted)), key=lambda number: noted[number][0].expert)
        requests = [noted[number][0] for number in order]
        with all_to_all.timer.paused():
            everyones: list[list[_Request]] = gather(all_to_all.group, requests)
        asking = [self._for_rank(requests, rank) for rank in range(all_to_all.size)]
        asked = [self._for_rank(each, all_to_all.rank) for each in everyones]
        served = [request for each in asked for request in each]
        dtype = next((each[0].dtype for each in everyones if each), torch.float32)
        result_type = self._layer.result[1]

        def input_size(request: _Request) -> int:
            return math.prod(request.shape)

        def result_size(request: _Request) -> int:
            return math.prod(self._result_shape(request))

        def work(arrived: Tensor) -> list[Tensor]:
            pieces = arrived.split([*map(input_size, served)]) if served else []  # type: ignore[no-untyped-call]
            results = [
                self._real_calls[request.expert](piece.view(request.shape).clone())
                for request, piece in zip(served, pieces, strict=True)
            ]
            return [torch.cat([each.flatten().to(result_type) for each in (arrived[:0], *results)])]

        # A rank that calls no expert must still take part in the backward pass.
        anchor = torch.zeros(0, dtype=dtype, device=self._device, requires_grad=True)
        sent = torch.cat([anchor, *(noted[number][1] for number in order)])
        counts = ([sum(map(input_size, own)) for own in side] for side in (asking, asked))
        (computed,) = self._gathering(work, all_to_all(sent, *counts))
        counts = ([sum(map(result_size, own)) for own in side] for side in (asked, asking))
        returned = all_to_all(computed, *counts)
        pieces = returned.split([*map(result_size, requests)]) if requests else []  # type: ignore[no-untyped-call]
        by_number = dict(zip(order, pieces, strict=True))
        results = [
            (request, by_number[number].view(self._result_shape(request)))
            for number, (request, _) in enumerate(noted)
        ]
        return results, returned[:0]

    def _for_rank(self, requests: list[_Request], rank: int) -> list[_Request]:
        return [each for each in requests if each.expert // self._own_count == rank]

    def _diverged(self) -> UsageError:
        return UsageError(
            f"which of {self._name} are called depends on their results, or they are called "
            "outside of the module that has them. Use expert=1"
        )


def _tied_to(link: Tensor, output: Any) -> Any:
    """Returns `output`, whose backward pass now reaches `link`."""
    if not link.requires_grad:
        return output
    leaves, structure = pytree.tree_flatten(output)
    floats = [n for n, t in enumerate(leaves) if isinstance(t, Tensor) and t.is_floating_point()]
    position = max(floats, key=lambda each: leaves[each].dim())
    local, splits = take_apart(leaves[position])
    leaves[position] = put_together(_Tie.apply(local, link), splits)  # type: ignore[no-untyped-call]
    return pytree.tree_unflatten(leaves, structure)


class _Tie(torch.autograd.Function):
    """This copies a tensor, and gives another, which is empty, its gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, link: Tensor) -> Tensor:
        context.save_for_backward(link)  # so a recomputation begins here, on all ranks alike
        return tensor.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, torch.zeros_like(*context.saved_tensors)
