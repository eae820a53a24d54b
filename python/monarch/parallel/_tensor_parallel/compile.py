"""This module runs `torch.compile` on a block with split weights.

Dynamo cannot trace a `TPTensor`. So it is shown one opaque call, whose arguments are all of the
block's tensors, and the compiler behind it traces the operations on the shards, with the
collectives.
"""

import functools
import itertools
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from monarch._torch import pytree
from monarch._torch.c10d import functional_collectives
from monarch._torch.dynamo import compiler_error_type
from monarch._torch.modules import BUFFERS, PARAMETERS
from monarch.parallel._model.blocks import Registration, registrations_of, replacing_tensors
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor

_CONSTANTS = type(None), bool, int, float, str


class _FunctionalGroup(TPGroup):
    """This group uses functional collectives, which change no tensor and so fit in a graph."""

    has_values = False

    def reduce_from_region(self, partial: Tensor) -> Tensor:
        return _Sum.apply(partial.contiguous(), self._group.group_name)  # type: ignore[no-untyped-call, no-any-return]

    def _all_gather(self, gathered: Tensor, own: Tensor) -> None:
        gathering = functional_collectives.all_gather_into_tensor(
            own, self.size, self._group.group_name
        )
        gathered.copy_(functional_collectives.wait_tensor(gathering))


class _Sum(torch.autograd.Function):
    """This is an all-reduce whose backward pass hands the gradient on unchanged."""

    @staticmethod
    def forward(context: Any, partial: Tensor, group: str) -> Any:
        summing = functional_collectives.all_reduce(partial, "sum", group)
        return functional_collectives.wait_tensor(summing)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def compile_split_block(
    name: str,
    block: nn.Module,
    eager: Callable[..., Any],
    shard_specs: Mapping[Registration, ShardSpec],
    tp_group: TPGroup,
    compile: Callable[[Any], Any],
) -> Callable[..., Any]:
    """Returns a compiled `forward` for the block.

    It calls `eager` if an argument is neither a tensor nor a constant, as a cache is, and once the
    compiler has failed.
    """
    forward = block.forward
    tp_group = _FunctionalGroup(tp_group._group, tp_group.rank, tp_group.size, tp_group._timer)
    weights = list(itertools.chain(*registrations_of(block, PARAMETERS).values()))
    buffers = list(itertools.chain(*registrations_of(block, BUFFERS).values()))
    # These hold the template of the arguments and that of the result, for each kind of call.
    calls: dict[str, Any] = {}
    results: dict[str, Any] = {}
    has_failed = False

    def replacement(registration: Registration, local: Tensor) -> Callable[[Any], Tensor]:
        if shard_spec := shard_specs.get(registration):
            return lambda _: TPTensor.from_weight(shard_spec, tp_group, local)
        return lambda _: local

    @torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
    def traced(key: str, *tensors: Tensor) -> list[Tensor]:
        given = iter(tensors)
        new_weights = {each: replacement(each, next(given)) for each in weights}
        new_buffers = {each: replacement(each, next(given)) for each in buffers}
        args, kwargs = _fill_template(calls[key], given)
        try:
            with replacing_tensors(new_weights), replacing_tensors(new_buffers, BUFFERS):
                results[key], outputs = _extract_tensors(
                    tp_group.gather_outputs(forward(*args, **kwargs))
                )
        finally:
            tp_group.clear_cache()
        return outputs

    def entry(key: str, *tensors: Tensor) -> Any:
        return traced(key, *tensors)

    # Dynamo keeps only a few graphs for each code object, so each block gets its own.
    code = entry.__code__.replace(co_name=f"block {name}")
    compiled = compile(types.FunctionType(code, entry.__globals__, closure=entry.__closure__))

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_failed
        template, tensors = _extract_tensors((args, kwargs))
        if has_failed or not all(
            each is Tensor or type(each) in _CONSTANTS for each in template[0]
        ):
            return eager(*args, **kwargs)
        key = repr((template, [each.training for each in block.modules()]))
        calls[key] = template
        own = [getattr(module, attribute) for module, attribute in (*weights, *buffers)]
        try:
            outputs = compiled(key, *own, *tensors)
        except compiler_error_type() as error:
            warnings.warn(f"{name} runs without the compiler: {error}", stacklevel=1)
            has_failed = True
            return eager(*args, **kwargs)
        return _fill_template(results[key], iter(outputs))

    return run


def _extract_tensors(value: Any) -> tuple[Any, list[Tensor]]:
    """Returns a template, with the class `Tensor` in each tensor's place, and the tensors."""
    leaves, structure = pytree.tree_flatten(value)
    template = [Tensor if isinstance(each, Tensor) else each for each in leaves], structure
    return template, [each for each in leaves if isinstance(each, Tensor)]


def _fill_template(template: Any, tensors: Any) -> Any:
    leaves = [next(tensors) if each is Tensor else each for each in template[0]]
    return pytree.tree_unflatten(leaves, template[1])
