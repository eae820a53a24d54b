"""This module makes distributed tensors from the controller's own values.

The controller remembers the small ones, such as an optimizer's count of steps, and follows their
changes, so that reading one needs no round trip.
"""

from typing import TYPE_CHECKING, Any

import torch

from monarch._runtime.serialization.pickling import dumps
from monarch._torch import pytree
from monarch._torch.dispatch import no_dispatch
from monarch.tensor_engine._aliases import copy_together
from monarch.tensor_engine._controller.instruction_queue import issue_state
from monarch.tensor_engine._controller.placement import get_active_mesh
from monarch.tensor_engine._controller.proxy import TensorProxy
from monarch.tensor_engine._controller.streams import Stream, get_active_stream
from monarch.tensor_engine._controller.tasks import issue_for_tensor
from monarch.tensor_engine._layout import StridedLayout
from monarch.tensor_engine._worker.constants import make_constant, make_rank
from monarch.tensor_engine._worker.worker import make_task

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh
    from monarch.tensor_engine._controller.tensor import Tensor

_KNOWN_ELEMENTS_MAX = 1024
_INT64_SCALAR = StridedLayout((), (), torch.int64, torch.device("cpu"), False, False, 0, 1)


def copy_to_procs(local: torch.Tensor, mesh: "DeviceMesh", stream: Stream) -> "Tensor":
    with no_dispatch():
        value = local.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
        layout = StridedLayout.of(value)._replace(device=StridedLayout.of(local).device)
        is_small = value.numel() <= _KNOWN_ELEMENTS_MAX
        is_zero = not is_small and value.is_contiguous() and not value.view(torch.uint8).any()
        task = make_task(make_constant, layout, None if is_zero else dumps(value))
    tensor = issue_for_tensor(task, mesh, stream, layout)
    is_scalar_or_integers = not value.dim() or not (value.is_floating_point() or value.is_complex())
    if is_small and is_scalar_or_integers:
        set_known_value(tensor, value)
    return tensor


def set_known_value(tensor: TensorProxy, value: torch.Tensor) -> None:
    tensor._ref.constant = value, issue_state.discard_count
    tensor._ref.storage.is_watched = True  # so that Python sees each operator that uses it


def known_value(tensor: TensorProxy) -> torch.Tensor | None:
    """Returns what every proc holds, if the controller knows that."""
    ref = getattr(tensor, "_ref", None)
    if ref and ref.constant and ref.storage.is_watched and not ref.storage.objection(False):
        value, discard_count = ref.constant
        return value if discard_count == issue_state.discard_count else None
    return None


def rank_tensor(mesh: "DeviceMesh", dims: tuple[str, ...]) -> "Tensor":
    task = make_task(make_rank, mesh._id, dims)
    return issue_for_tensor(task, mesh, get_active_stream(), _INT64_SCALAR)


def replicate(value: Any) -> Any:
    """Copies the local tensors in a nested structure to every proc of the active mesh."""
    mesh, stream = get_active_mesh(), get_active_stream()
    leaves, structure = pytree.tree_flatten(value)
    local = {
        id(leaf): leaf
        for leaf in leaves
        if isinstance(leaf, torch.Tensor) and not isinstance(leaf, TensorProxy)
    }
    copies = copy_together([*local.values()], lambda tensor: copy_to_procs(tensor, mesh, stream))
    sent = {
        key: copy.requires_grad_(local[key].requires_grad)
        for key, copy in zip(local, copies, strict=True)
    }
    return pytree.tree_unflatten([sent.get(id(leaf), leaf) for leaf in leaves], structure)
