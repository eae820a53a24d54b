"""These functions check the operands of an operation, and issue a task on them.

A task is a call of a function of `_worker`, which has its place among the torch operators.
"""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from monarch._native import TensorRef
from monarch.actor import SupervisionError
from monarch.tensor_engine._aliases import NO_BASE
from monarch.tensor_engine._arguments import Operand
from monarch.tensor_engine._controller.engine import issue_lock, sync_settings
from monarch.tensor_engine._controller.instruction_queue import issue_state
from monarch.tensor_engine._controller.proxy import native_layout, wrap
from monarch.tensor_engine._layout import Output, StridedLayout
from monarch.tensor_engine._worker.worker import Task

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh
    from monarch.tensor_engine._controller.streams import Stream
    from monarch.tensor_engine._controller.tensor import Tensor

#: The output of a task that makes an `OpaqueRef` or a process group.
OPAQUE_OUTPUT: Output = None, NO_BASE
# The keys are the documented codes of misuse.
_EXPLANATIONS = {
    "LOCAL_TENSOR": "is an ordinary tensor: make it under procs.activate(), or replicate it",
    "BORROWED": "is lent to another stream, which may change it",
    "MUTATING_BORROW": "would be mutated while it is borrowed",
}


class LastMisuse(threading.local):
    """This keeps the last error of `require_usable`, which operators such as `+` would swallow."""

    error: TypeError | None = None


last_misuse = LastMisuse()


def require_usable(
    what: object, operands: Sequence[Operand], stream: "Stream | None" = None
) -> TensorRef | None:
    """Raises `TypeError`, with a code for each operand that the operation cannot use.

    All must be on one mesh, and on `stream`, which by default is that of the first. Returns the
    first one's ref, or None if there is no operand.
    """
    sync_settings()
    first: TensorRef | None = None
    problems = []
    for name, operand, is_written in operands:
        ref = getattr(operand, "_ref", None)
        if ref is None:
            problems.append(f"\n  LOCAL_TENSOR: {name} {_EXPLANATIONS['LOCAL_TENSOR']}")
            continue
        if ref.mesh._engine.failure:
            raise SupervisionError(ref.mesh._engine.failure)
        if first is None:
            first = ref
            stream = stream or ref.stream
        code = ref.storage.objection(is_written)
        explanation = _EXPLANATIONS.get(code)
        if code == "DROPPED":
            explanation = f"was dropped at {ref.storage.dropped_at}"
        elif ref.mesh is not first.mesh:
            code = "WRONG_MESH"
            explanation = f"is on {ref.mesh}, and not {first.mesh}: to_mesh moves it"
        elif ref.stream is not stream:
            code = "WRONG_STREAM"
            explanation = f"is on {ref.stream}, and not {stream}: borrow it"
        if code:
            problems.append(f"\n  {code}: {name} {explanation}")
    if problems:
        text = f"{what} cannot use these tensors:{''.join(problems)}"
        # The raised error is another object: its traceback would keep the operands alive.
        last_misuse.error = TypeError(text)
        raise TypeError(text)
    return first


@issue_lock.sharing
def issue_task(
    task: Task,
    mesh: "DeviceMesh",
    stream: "Stream",
    operands: Sequence[Operand] = (),
    outputs: Sequence[Output] = (),
    other_meshes: Sequence["DeviceMesh"] = (),
) -> list[TensorRef]:
    """Issues a task that runs on `mesh`, and returns its outputs, which are there too.

    The caller has checked the operands. `other_meshes` are any others that the task names.
    """
    queue = mesh._engine.queue(stream)
    queue.prepare(mesh, *other_meshes)
    refs = [operand._ref for _, operand, _ in operands]
    written = [is_written for _, _, is_written in operands]
    layouts = [(layout and native_layout(layout), base) for layout, base in outputs]
    made = queue.native.add_task(task, mesh._id, refs, written, layouts, mesh)
    for ref, is_written in zip(refs, written, strict=True):
        if is_written:
            ref.storage.is_watched = False  # the controller no longer knows its value
    if issue_state.recorder:
        issue_state.recorder.note_instruction([operand for _, operand, _ in operands], made)
    return made


def issue_for_tensor(
    task: Task,
    mesh: "DeviceMesh",
    stream: "Stream",
    layout: StridedLayout,
    operands: Sequence[Operand] = (),
    other_meshes: Sequence["DeviceMesh"] = (),
) -> "Tensor":
    """Issues a task whose only output is a new tensor with this layout, and returns that."""
    [ref] = issue_task(task, mesh, stream, operands, [(layout, NO_BASE)], other_meshes)
    return wrap(ref)
