"""Checks the tensors of an operation, and issues a task on them."""

import itertools
from collections.abc import Sequence
from pickle import loads
from typing import Any

import torch
from torch.utils import _pytree as pytree

from monarch._native import TensorRef
from monarch._runtime.serialization.pickling import dumps
from monarch.actor import SupervisionError
from monarch.tensor_engine._aliases import copy_together
from monarch.tensor_engine._controller.engine import Holds, follow_settings, turns
from monarch.tensor_engine._controller.mesh import DeviceMesh, get_active_mesh
from monarch.tensor_engine._controller.streams import Stream, get_active_stream
from monarch.tensor_engine._controller.tensor import Tensor, native_layout, wrap
from monarch.tensor_engine._errors import refusal
from monarch.tensor_engine._layout import Layout
from monarch.tensor_engine._worker.worker import Job, Task

#: A name for messages, a tensor or an `OpaqueRef`, and whether it is written.
Use = tuple[str, Any, bool]
#: A layout, or None for an `OpaqueRef`; and the input that it is a view of, or -1.
Output = tuple[Layout | None, int]

_CONSTANT_ELEMENTS_MAX = 1024
_MEANINGS = {
    "LOCAL_TENSOR": "is an ordinary tensor: make it under procs.activate(), or replicate it",
    "BORROWED": "is lent to another stream, which may change it",
    "MUTATING_BORROW": "would be mutated while it is borrowed",
}


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def place_of(
    what: object, uses: Sequence[Use], any_stream: bool = False
) -> tuple[DeviceMesh, Stream]:
    """Raises `TypeError` with a code for each tensor that cannot be used."""
    follow_settings()
    refs = [each._ref for _, each, _ in uses if hasattr(each, "_ref")]
    mesh = refs[0].mesh if refs else None
    stream = refs[0].stream if refs and (any_stream or in_backward()) else get_active_stream()
    problems = []
    for name, each, is_written in uses:
        ref = getattr(each, "_ref", None)
        code = ref.storage.objection(is_written) if ref else "LOCAL_TENSOR"
        meaning = _MEANINGS.get(code)
        if ref and ref.mesh._engine.failure:
            raise SupervisionError(ref.mesh._engine.failure)
        if ref and code == "DROPPED":
            meaning = f"was dropped at {ref.storage.dropped_at}"
        elif ref and ref.mesh is not mesh:
            code, meaning = "WRONG_MESH", f"is on {ref.mesh}, and not {mesh}: to_mesh moves it"
        elif ref and ref.stream is not stream:
            code, meaning = "WRONG_STREAM", f"is on {ref.stream}, and not {stream}: borrow it"
        if code:
            problems.append(f"\n  {code}: {name} {meaning}")
    if problems:
        refusal.last = TypeError(text := f"{what} cannot use these tensors:{''.join(problems)}")
        raise TypeError(text)
    return get_active_mesh() if mesh is None else mesh, stream


@turns.sharing
def add_task(
    task: Task,
    mesh: DeviceMesh,
    stream: Stream,
    uses: Sequence[Use] = (),
    outputs: Sequence[Output] = (),
    also: Sequence[DeviceMesh] = (),
) -> list[TensorRef]:
    """It runs on `mesh`, where its outputs are. The uses must have been checked."""
    lane = mesh._engine.lane(stream)
    lane.admit(mesh, *also)
    refs, written = [each._ref for _, each, _ in uses], [use[2] for use in uses]
    layouts = [(layout and native_layout(layout), base) for layout, base in outputs]
    made = lane.native.add_task(task, mesh._id, refs, written, layouts, mesh)
    for ref, is_written in zip(refs, written, strict=True):
        ref.storage.is_watched &= not is_written
    if Holds.recording:
        Holds.recording.note([each for _, each, _ in uses], made)
    return made


def lift(local: torch.Tensor, mesh: DeviceMesh, stream: Stream) -> Tensor:
    """A copy on each proc."""
    with torch._C._DisableTorchDispatch():
        own = local.detach().to("cpu", copy=True).resolve_conj().resolve_neg()
        layout = Layout.of(own)._replace(device=Layout.of(local).device)
        is_small = own.numel() <= _CONSTANT_ELEMENTS_MAX
        is_zero = not is_small and own.is_contiguous() and not own.view(torch.uint8).any()
        task = _constant, layout, None if is_zero else dumps(own)
    tensor = wrap(*add_task(task, mesh, stream, outputs=[(layout, -1)]))
    if is_small and not (own.dim() and (own.is_floating_point() or own.is_complex())):
        remember(tensor, own)
    return tensor


def _constant(job: Job, layout: Layout, data: bytes | None) -> list[torch.Tensor]:
    tensor = layout.empty(job.worker.use(layout.device))
    return [tensor.zero_() if data is None else tensor.copy_(loads(data))]


def remember(tensor: Tensor, value: torch.Tensor) -> None:
    """The controller follows a scalar that it made itself, such as an optimizer's count of steps,
    so that reading it needs no round trip."""
    tensor._ref.constant, tensor._ref.storage.is_watched = (value, Holds.discards), True


def known_value(tensor: Any) -> torch.Tensor | None:
    """What every proc holds, if the controller knows."""
    ref = getattr(tensor, "_ref", None)
    if ref and ref.constant and ref.storage.is_watched and not ref.storage.objection(False):
        value, discards = ref.constant
        return value if discards == Holds.discards else None
    return None


def replicate(value: Any) -> Any:
    """With a copy on each proc of the active mesh in the place of each local tensor."""
    mesh, stream = get_active_mesh(), get_active_stream()
    leaves, structure = pytree.tree_flatten(value)
    is_local = (isinstance(each, torch.Tensor) and not isinstance(each, Tensor) for each in leaves)
    local = {id(each): each for each in itertools.compress(leaves, is_local)}
    copies = copy_together([*local.values()], lambda tensor: lift(tensor, mesh, stream))
    sent = {
        key: copy.requires_grad_(local[key].requires_grad)
        for key, copy in zip(local, copies, strict=True)
    }
    return pytree.tree_unflatten([sent.get(id(each), each) for each in leaves], structure)
