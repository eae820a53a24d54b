"""This module applies torch's FSDP2, which shards weights and gathers them for each call."""

import functools
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from monarch._torch import pytree
from monarch._torch.fsdp import clear_post_forward_order, is_fsdp_hook
from monarch._torch.modules import forward_hook_dict, forward_pre_hook_dict
from monarch._torch.operators import UNSAFE_VIEW
from monarch._torch.tensors import view_base_of
from monarch.parallel._tensor_parallel.tensor import as_shards

_T = TypeVar("_T")

_NARROW = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


class FSDPScope(nn.Module):
    """A call of this module does any work, while FSDP has the weights of `model` gathered.

    As FSDP's outermost module, it returns even if a stage cuts the model's call short.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[..., list[Tensor]], *tensors: Tensor) -> list[Tensor]:
        return unaliased(work(*tensors))


def apply_fsdp(
    module: Any,
    mesh: DeviceMesh,
    *,
    reshard_after_forward: bool,
    ignored: set[nn.Parameter],
    reduce_unused: bool = False,
    is_narrow: bool = False,
    by_second_axis: Collection[Tensor] = (),
) -> None:
    """Shards the module's parameters, apart from `ignored` and those that are sharded already.

    Call it for each block, and last for the root. With `reduce_unused`, a rank that has not used a
    parameter still takes part in the sum of its gradient. If it `is_narrow`, the weights are
    gathered in bfloat16, and their gradients summed in float32.
    """
    second = {*by_second_axis}
    fully_shard(
        module,
        mesh=mesh,
        reshard_after_forward=reshard_after_forward,
        ignored_params=ignored,
        shard_placement_fn=lambda parameter: Shard(int(parameter in second)),
        mp_policy=_NARROW if is_narrow else MixedPrecisionPolicy(),
    )
    if reduce_unused and hasattr(module, "set_reduce_scatter_unused_params"):  # from torch 2.13
        module.set_reduce_scatter_unused_params(True, recurse=False)


def pass_split_tensors(module: nn.Module) -> None:
    """Has FSDP's hooks on a module see the shards of split tensors, which autograd knows."""

    def before(hook: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        shards, put_back = as_shards((args, kwargs))
        return put_back(hook(module, *shards))

    def after(hook: Any, module: nn.Module, args: Any, result: Any) -> Any:
        shards, put_back = as_shards(result)
        return put_back(hook(module, args, unaliased(shards)))

    for hooks, wrapper in (
        (forward_pre_hook_dict(module), before),
        (forward_hook_dict(module), after),
    ):
        for key, hook in hooks.items():
            if is_fsdp_hook(hook):
                hooks[key] = functools.update_wrapper(functools.partial(wrapper, hook), hook)


def reshard(module: Any) -> None:
    """Frees the weights that a sharded module has gathered, also if no backward pass follows."""
    module.reshard()
    clear_post_forward_order(module)


def unaliased(result: _T) -> _T:
    """Returns a sharded module's result with no tensor that autograd takes for a view.

    FSDP's hook on a view is lost if the view is changed in place. This copies nothing.
    """

    def is_view(leaf: Any) -> bool:
        return isinstance(leaf, Tensor) and view_base_of(leaf) is not None and leaf.requires_grad

    def unalias(leaf: Any) -> Any:
        return UNSAFE_VIEW(leaf, leaf.shape) if is_view(leaf) else leaf

    if not any(map(is_view, pytree.tree_leaves(result))):
        return result
    return pytree.tree_map(unalias, result)  # type: ignore[no-any-return]
