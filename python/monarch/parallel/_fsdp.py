"""This module applies torch's FSDP2, which shards weights and gathers them for each call."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from monarch._torch import pytree
from monarch._torch.fsdp import clear_post_forward_order
from monarch._torch.operators import UNSAFE_VIEW
from monarch._torch.tensors import view_base_of

_T = TypeVar("_T")


class FSDPRoot(nn.Module):
    """This is FSDP's outermost module. Its call returns even if a stage cuts the model's short."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        return unaliased(work())


def apply_fsdp(
    module: Any,
    mesh: DeviceMesh,
    *,
    reshard_after_forward: bool,
    ignored: set[nn.Parameter],
    reduce_unused: bool = False,
) -> None:
    """Shards the module's parameters, apart from `ignored` and those that are sharded already.

    Call it for each block, and last for the root. With `reduce_unused`, a rank that has not used a
    parameter still takes part in the sum of its gradient.
    """
    fully_shard(
        module, mesh=mesh, reshard_after_forward=reshard_after_forward, ignored_params=ignored
    )
    if reduce_unused and hasattr(module, "set_reduce_scatter_unused_params"):  # from torch 2.13
        module.set_reduce_scatter_unused_params(True, recurse=False)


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
