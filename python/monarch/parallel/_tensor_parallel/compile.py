"""`torch.compile` for a block with split weights.

Dynamo cannot follow a `TPTensor`. So it is shown one call, whose arguments are all of the block's
tensors, and the compiler behind it traces the operations on the parts, with the collectives.
"""

import functools
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from monarch.parallel._model.blocks import Place, places_of
from monarch.parallel._tensor_parallel.apply import standing_in
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor

_CONSTANTS = type(None), bool, int, float, str
_functional: Any = torch.ops._c10d_functional


class _TracedTeam(TPGroup):
    """With collectives that change no tensor in place, which a graph can hold."""

    def add_up(self, partial: Tensor) -> Tensor:
        return _Sum.apply(partial.contiguous(), self._group.group_name)  # type: ignore[no-untyped-call, no-any-return]

    def _all_gather(self, parts: Tensor, own: Tensor) -> None:
        gathering = _functional.all_gather_into_tensor(own, self.size, self._group.group_name)
        parts.copy_(_functional.wait_tensor(gathering))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, partial: Tensor, group: str) -> Any:
        return _functional.wait_tensor(_functional.all_reduce(partial, "sum", group))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def compiled_with_splits(
    name: str,
    block: nn.Module,
    eager: Callable[..., Any],
    shard_specs: Mapping[Place, ShardSpec],
    tp_group: TPGroup,
    compile: Callable[[Any], Any],
) -> Callable[..., Any]:
    """A call with other arguments than tensors and constants, such as a cache, goes to `eager`."""
    forward, tp_group = (
        block.forward,
        _TracedTeam(tp_group._group, tp_group.rank, tp_group.size, tp_group._stopwatch),
    )
    weights, buffers = (
        [place for places in places_of(block, kind).values() for place in places]
        for kind in ("_parameters", "_buffers")
    )
    calls: dict[str, Any] = {}  # the form of each kind of call, and that of its result
    results: dict[str, Any] = {}
    has_failed = False

    def shown(place: Place, part: Tensor) -> Callable[[Any], Tensor]:
        if shard_spec := shard_specs.get(place):
            return lambda _: TPTensor.around(
                part, tp_group, shard_spec.axis, shard_spec.repeats, shard_spec
            )
        return lambda _: part

    @torch._dynamo.allow_in_graph  # type: ignore[untyped-decorator]
    def traced(key: str, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        makers = [
            {place: shown(place, next(given)) for place in each} for each in (weights, buffers)
        ]
        args, kwargs = _filled(calls[key], given)
        try:
            with standing_in(makers[0]), standing_in(makers[1], "_buffers"):
                results[key], made = _emptied(tp_group.leave(forward(*args, **kwargs)))
        finally:
            tp_group.forget()
        return made

    def entry(key: str, *tensors: Tensor) -> Any:
        return traced(key, *tensors)

    # Dynamo keeps only a few graphs for each code object, so each block gets its own.
    code = entry.__code__.replace(co_name=f"block {name}")
    compiled = compile(types.FunctionType(code, entry.__globals__, closure=entry.__closure__))

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        form, tensors = _emptied((args, kwargs))
        if has_failed or not all(each is Tensor or type(each) in _CONSTANTS for each in form[0]):
            return eager(*args, **kwargs)
        calls[key := repr((form, [each.training for each in block.modules()]))] = form
        own = [getattr(*place) for place in (*weights, *buffers)]
        try:
            made = compiled(key, *own, *tensors)
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(f"{name} runs without the compiler: {error}", stacklevel=1)
            has_failed = True
            return eager(*args, **kwargs)
        return _filled(results[key], iter(made))

    return run


def _emptied(value: Any) -> tuple[Any, list[Tensor]]:
    leaves, structure = pytree.tree_flatten(value)
    form = [Tensor if isinstance(each, Tensor) else each for each in leaves], structure
    return form, [each for each in leaves if isinstance(each, Tensor)]


def _filled(form: Any, tensors: Any) -> Any:
    leaves = [next(tensors) if each is Tensor else each for each in form[0]]
    return pytree.tree_unflatten(leaves, form[1])
