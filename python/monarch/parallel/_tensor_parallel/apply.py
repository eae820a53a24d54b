"""This module applies tensor parallelism to a block, by wrapping its `forward`.

The block's parameters are this rank's shards. While the block runs, a `TPTensor` takes the place of
each, so that the model's own code sees the full shapes.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from monarch._torch.fsdp import is_fsdp_hook
from monarch._torch.modules import forward_hook_dict, forward_pre_hook_dict, parameter_dict
from monarch.parallel._model.blocks import Registration, Replacements, replacing_tensors
from monarch.parallel._tensor_parallel.compile import compile_split_block
from monarch.parallel._tensor_parallel.tensor import ShardSpec, TPGroup, TPTensor

Forward = Callable[..., Any]


def apply_tensor_parallel(
    block: nn.Module,
    shard_specs: Mapping[Registration, ShardSpec],
    tp_group: TPGroup,
    *,
    compile: Callable[[Any], Any] | None = None,
    name: str = "",
) -> bool:
    """Makes the block compute with its shards of the split weights, and return full tensors.

    `shard_specs` may cover the whole model. This returns False, and changes nothing, if the block
    has none of those weights. With `compile`, the block is compiled too, under its `name`.
    """
    inside = set(block.modules())
    replacements = {
        (module, key): functools.partial(TPTensor.from_weight, shard_spec, tp_group)
        for (module, key), shard_spec in shard_specs.items()
        if module in inside
    }
    forwards = tensor_parallel_forwards(block, replacements, tp_group)
    if forwards and compile:
        eager = forwards[block]
        forwards[block] = compile_split_block(name, block, eager, shard_specs, tp_group, compile)
    for module, forward in forwards.items():
        module.forward = forward
    surround_hooks(block, replacements, tp_group)
    return bool(forwards)


def tensor_parallel_forwards(
    block: nn.Module, replacements: Replacements, tp_group: TPGroup
) -> dict[nn.Module, Forward]:
    """Returns a new `forward` for the block, and one for each layer in it that has split weights.

    The result is empty if the block has no such weights.
    """
    own = _within(block, replacements)
    if not (own or tp_group.splits_sequence):
        return {}
    forwards = {block: _with_split_weights(block.forward, own, tp_group)}
    owners = {module for module, _ in own}
    for layer in block.modules():
        if layer in owners and layer is not block:
            forwards[layer] = _layer_forward(layer, _within(layer, own))
    return forwards


def surround_hooks(
    block: nn.Module, replacements: Replacements, tp_group: TPGroup
) -> contextlib.ExitStack:
    """Has the block's own hooks see its split weights' full shapes, until the result is closed.

    The user's hooks stay the objects that they are, since they may have state.
    """
    undo = contextlib.ExitStack()
    replaced = undo.enter_context(contextlib.ExitStack())
    own = _within(block, replacements)

    def begin(*_: Any) -> None:
        replaced.enter_context(replacing_tensors(own))

    def end(module: nn.Module, args: Any, *result: Any) -> Any:
        replaced.close()
        return tp_group.gather_outputs(*result) if result else None

    before: Any = block.register_forward_pre_hook, forward_pre_hook_dict(block), False
    after: Any = block.register_forward_hook, forward_hook_dict(block), True
    for register, hooks, is_after in (before, after) if own else ():
        of_fsdp = [key for key, each in hooks.items() if is_fsdp_hook(each)]
        if len(hooks) > len(of_fsdp):
            undo.enter_context(register(begin, prepend=True))
            undo.enter_context(register(end))
            for key in of_fsdp:  # which stay outermost
                hooks.move_to_end(key, last=is_after)
    return undo


def _within(module: nn.Module, replacements: Replacements) -> Replacements:
    inside = set(module.modules())
    return {(owner, key): each for (owner, key), each in replacements.items() if owner in inside}


def _with_split_weights(forward: Forward, replacements: Replacements, tp_group: TPGroup) -> Forward:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        tp_group.clear_cache()
        try:
            with replacing_tensors(replacements):
                return tp_group.gather_outputs(forward(*args, **kwargs))
        finally:
            tp_group.clear_cache()

    return run


def _layer_forward(layer: nn.Module, replacements: Replacements) -> Forward:
    """The model's own `checkpoint` may call a layer again after its block's call has ended."""
    forward = layer.forward
    module, key = next(iter(replacements))

    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        is_block_running = isinstance(parameter_dict(module)[key], TPTensor)
        if is_block_running:
            return forward(*args, **kwargs)
        with replacing_tensors(replacements):
            return forward(*args, **kwargs)

    return run
