"""This module runs a layer that keeps the weights of all its experts in a few tensors.

The layer's own `forward` does the computing. It sees only this rank's experts, or this tensor
rank's features of them, and the tokens that all ranks have sent to those.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from monarch._torch.modules import parameter_dict
from monarch.parallel._experts.layers import ALIGNMENT, ExpertLayer, Kind
from monarch.parallel._model.all_to_all import AllToAll
from monarch.parallel._model.blocks import replacing_tensors
from monarch.parallel._tensor_parallel.context import ContextTensor
from monarch.parallel._tensor_parallel.tensor import TPGroup, TPTensor, take_apart, whole

#: This calls `work(*tensors)` while the experts' weights are gathered, and returns its results.
Gathering = Callable[..., list[Tensor]]


def without_gathering(work: Callable[..., list[Tensor]], *tensors: Tensor) -> list[Tensor]:
    return work(*tensors)


class FusedExperts:
    """This takes over the `forward` of one such layer.

    With a `tp_group` the layer's weights are this tensor rank's shards, and with `all_to_all` they
    have this expert rank's experts.
    """

    def __init__(
        self,
        module: Any,
        layer: ExpertLayer,
        tp_group: TPGroup | None = None,
        all_to_all: AllToAll | None = None,
        gathering: Gathering = without_gathering,
    ) -> None:
        self._module = module
        self._layer = layer
        self._tp_group = tp_group
        self._all_to_all = all_to_all
        self._gathering = gathering
        self._own_count = layer.count // (all_to_all.size if all_to_all else 1)
        self._forward = module.forward
        signature = inspect.signature(module.forward)

        @functools.wraps(module.forward)
        def run(*args: Any, **kwargs: Any) -> Tensor:
            given = signature.bind(*args, **kwargs)
            if given.kwargs and not (tp_group or all_to_all):
                return self._forward(*args, **kwargs)  # type: ignore[no-any-return]
            return self._on_own_positions(*given.args)

        module.forward = torch.compiler.disable(run) if all_to_all else run  # type: ignore[no-untyped-call]

    def _on_own_positions(self, tokens: Tensor, *routing: Tensor) -> Tensor:
        """Each token's result depends on no other, so context ranks need not exchange any."""
        copies = self._layer.count if self._layer.kind is Kind.DENSE else 1
        if not isinstance(tokens, ContextTensor) or tokens.axis or tokens.repeats % copies:
            tokens, *others = (
                whole(t) if type(t) is ContextTensor else t for t in (tokens, *routing)
            )
            return self._on_own_features(tokens, *others)

        def own(tensor: Tensor) -> Tensor:
            layout = 0, tokens.repeats
            if isinstance(tensor, ContextTensor) and (tensor.axis, tensor.repeats) == layout:
                return tensor.local
            return tokens.tp_group.shard_of(whole(tensor), *layout)

        return tokens.with_local(self._on_own_features(tokens.local, *map(own, routing)), 0)

    def _on_own_features(self, tokens: Tensor, *routing: Tensor) -> Tensor:
        # In a dry run, the weights themselves say that they are split.
        group = self._tp_group or getattr(self._module.down_proj, "tp_group", None)
        dtype = tokens.dtype
        tokens = tokens.to(self._narrow_type(tokens) or dtype)
        if group is None:
            return self._dispatch(None, *map(whole, (tokens, *routing))).to(dtype)
        partial = self._dispatch(group, *map(group.to_region, (tokens, *routing)))
        if isinstance(tokens, TPTensor) and group.splits_sequence:
            own = group.scatter_from_region(partial, tokens.axis, tokens.repeats)
            return tokens.with_local(own.to(dtype), tokens.axis)
        return group.reduce_from_region(partial).to(dtype)

    def _narrow_type(self, tokens: Tensor) -> torch.dtype | None:
        """Returns the type of autocast, which does not cover grouped products by itself."""
        down = self._module.down_proj
        is_aligned = all(size % ALIGNMENT == 0 for size in take_apart(down)[0].shape[1:])
        if torch.is_autocast_enabled(tokens.device.type) and down.dtype is not torch.float64:
            return torch.get_autocast_dtype(tokens.device.type) if is_aligned else None
        return None

    def _dispatch(self, group: TPGroup | None, tokens: Tensor, *routing: Tensor) -> Tensor:
        compute = functools.partial(self._compute, group)
        if self._all_to_all is None:
            return compute(tokens, *routing)
        if self._layer.kind is Kind.DENSE:
            return self._dispatch_copies(self._all_to_all, compute, tokens)
        return self._dispatch_routed(self._all_to_all, compute, tokens, *routing)

    def _dispatch_routed(
        self,
        all_to_all: AllToAll,
        compute: Callable[..., Tensor],
        tokens: Tensor,
        chosen: Tensor,
        weights: Tensor,
    ) -> Tensor:
        """Sends each token once to each rank that has any of its experts."""
        is_wanted = chosen.new_zeros(all_to_all.size, len(tokens), dtype=torch.bool)
        is_wanted.scatter_(0, chosen.T.long() // self._own_count, True)
        positions = is_wanted.nonzero()[:, 1]
        sent = is_wanted.sum(1).tolist()
        received = all_to_all.counts(sent)
        arrived, chosen, weights = (
            all_to_all(each.index_select(0, positions), sent, received)
            for each in (tokens, chosen, weights)
        )
        chosen = chosen - all_to_all.rank * self._own_count
        rows, slots = ((chosen >= 0) & (chosen < self._own_count)).nonzero().unbind(1)
        pairs = [
            arrived.index_select(0, rows),
            chosen[rows, slots, None],
            weights[rows, slots, None],
        ]
        if not len(rows):  # the backward pass must still go through the experts and the exchanges
            pairs = [torch.cat([each, each.new_zeros(1, each.shape[1])]) for each in pairs]
        results = _sum_by_row(compute(*pairs)[: len(rows)], rows, len(arrived))
        return _sum_by_row(all_to_all(results, received, sent), positions, len(tokens))

    def _dispatch_copies(
        self, all_to_all: AllToAll, compute: Callable[..., Tensor], copies: Tensor
    ) -> Tensor:
        sent = [len(copies) // all_to_all.size] * all_to_all.size
        received = all_to_all.counts(sent)
        own, width = self._own_count, copies.shape[1]
        by_rank = all_to_all(copies, sent, received).split(received)  # type: ignore[no-untyped-call]
        by_expert = torch.cat([each.view(own, len(each) // own, width) for each in by_rank], 1)
        results = compute(by_expert.view(-1, width)).view(own, by_expert.shape[1], -1)
        pieces = results.split([count // own for count in received], 1)  # type: ignore[no-untyped-call]
        return all_to_all(torch.cat([each.flatten(0, 1) for each in pieces]), received, sent)

    def _compute(self, group: TPGroup | None, tokens: Tensor, *routing: Tensor) -> Tensor:
        def work(tokens: Tensor, *routing: Tensor) -> list[Tensor]:
            with self._own_weights(group, self._narrow_type(tokens)):
                return [self._forward(tokens, *routing)]

        return self._gathering(work, tokens, *routing)[0]

    @contextlib.contextmanager
    def _own_weights(self, group: TPGroup | None, dtype: torch.dtype | None) -> Iterator[None]:
        def prepared(key: str, weight: Tensor) -> Tensor:
            weight, _ = take_apart(weight)
            if group and key == "down_proj_bias":  # each rank adds it to its partial result
                weight = group.copy_to_region(weight) / group.size
            return weight.to(dtype or weight.dtype)

        module = self._module
        keys = [key for key, each in parameter_dict(module).items() if each is not None]
        vars(module)["num_experts"] = self._own_count
        try:
            with replacing_tensors(
                {(module, key): functools.partial(prepared, key) for key in keys}
            ):
                yield
        finally:
            vars(module)["num_experts"] = self._layer.count


def _sum_by_row(terms: Tensor, rows: Tensor, count: int) -> Tensor:
    """Each of the two ways adds in a fixed order on its kind of device."""
    total = terms.new_zeros(count, terms.shape[1])
    return (
        total.index_add_(0, rows, terms) if terms.is_cpu else total.index_put_([rows], terms, True)
    )
