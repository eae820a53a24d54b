"""This module brings values back from the procs.

Every proc of the engine answers a fetch, since any of them may know that the value is tainted.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch._native import Ticket
from monarch._runtime.future import Outcome, future_of
from monarch.actor import Future, SupervisionError
from monarch.tensor_engine._arguments import Operand, PackedValue, unpack
from monarch.tensor_engine._controller.engine import issue_lock
from monarch.tensor_engine._controller.instruction_queue import issue_state
from monarch.tensor_engine._controller.placement import placement_of
from monarch.tensor_engine._controller.proxy import TensorProxy
from monarch.tensor_engine._controller.streams import Stream
from monarch.tensor_engine._controller.tasks import issue_task
from monarch.tensor_engine._errors import RemoteException
from monarch.tensor_engine._worker.fetch import answer, copy_to_cpu, evaluate
from monarch.tensor_engine._worker.worker import Task, make_task

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.mesh import DeviceMesh


def require_can_fetch(what: str) -> None:
    """Raises if this thread is in `coalescing()`, or is recording a step."""
    if not issue_lock.is_held_here():
        return
    if issue_state.recorder:
        raise NotImplementedError(
            f"{what} needs a value from the procs, which a replay could not use. Return the tensor "
            "from the step instead. An optimizer that counts its steps needs fused=True"
        )
    if issue_state.coalescing_depth:
        raise NotImplementedError(
            f"{what} cannot fetch inside coalescing(), which has sent nothing"
        )


@issue_lock.sharing
def fetch(
    what: str,
    task: Task,
    mesh: "DeviceMesh",
    stream: Stream,
    operands: list[Operand],
    finish: Callable[[list[Any]], Any],
) -> Future[Any]:
    """Issues a task that calls `keep_for_fetch`, and sends it at once.

    `finish` gets the value of each proc of `mesh`, and gives the future's.
    """
    require_can_fetch(what)
    engine = mesh._engine

    def read(ticket: Ticket) -> Outcome:
        succeeded, answers = ticket.outcome_by_rank()
        if not succeeded:
            engine.fail(str(answers.exception))
            return False, SupervisionError(engine.failure)
        if faults := [each[0] for each in answers if each and each[0]]:
            return False, RemoteException(min(faults))
        ranks = map(engine.procs._shape.ndslice.index, mesh._shape.ranks())
        return True, finish([answers[rank][1] for rank in ranks])

    queue = engine.queue(stream)
    with queue.lock:
        issue_task(task, mesh, stream, operands)
        read_only = [(name, operand, False) for name, operand, _ in operands]
        issue_task(make_task(answer), mesh, stream, read_only)
        return future_of(queue.flush(), read, what)


def shard_of(
    mesh: "DeviceMesh", shard: dict[str, int] | None, coordinates: dict[str, int]
) -> "DeviceMesh":
    """Returns the one proc that these coordinates name, or without any, the first."""
    wanted = {**(shard or {}), **coordinates} or dict.fromkeys(mesh.names, 0)
    mesh.size(list(wanted))  # raises for an unknown dimension
    if missing := [name for name in mesh.names if name not in wanted]:
        raise ValueError(
            f"a shard needs every coordinate of {mesh.extent}, but {missing} are missing"
        )
    if not all(hasattr(index, "__index__") for index in wanted.values()):
        raise TypeError(f"a shard's coordinates are whole numbers, not {wanted}")
    return mesh.slice(**wanted)


def fetch_shard(obj: Any, shard: dict[str, int] | None = None, **coordinates: int) -> Future[Any]:
    """Gives `obj` with one proc's copy, on the CPU, in the place of each distributed tensor."""
    packed = PackedValue(obj)
    if not all(isinstance(handle, TensorProxy) for handle in packed.handles):
        raise TypeError("only tensors can be fetched, and no OpaqueRef or process group")
    operands = packed.operands()
    mesh, stream = placement_of("fetch_shard", operands, any_stream=True)
    proc = shard_of(mesh, shard, coordinates)
    data = packed.data  # so that the future does not keep the tensors alive

    def finish(values: list[Any]) -> Any:
        return unpack(data, values[0])

    return fetch("fetch_shard", make_task(copy_to_cpu), proc, stream, operands, finish)


def inspect(obj: Any, shard: dict[str, int] | None = None, **coordinates: int) -> Any:
    """Calls `fetch_shard`, and waits for its result."""
    return fetch_shard(obj, shard, **coordinates).get()


def fetch_common_value(what: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls the function on every proc, and returns its value. Raises unless all have the same."""

    def finish(values: list[Any]) -> Any:
        first = repr(values[0])
        for rank, value in enumerate(values[1:], 1):
            if repr(value) != first:
                raise RuntimeError(
                    f"{what} differs between procs: {first:.60} on the first, and "
                    f"{value!r:.60} on rank {rank}. Reduce the tensor, or fetch one proc's "
                    "with monarch.inspect. A DataLoader belongs under monarch.no_mesh.activate()"
                )
        return values[0]

    packed = PackedValue((function, args, kwargs))
    operands = packed.operands()
    mesh, stream = placement_of(what, operands, any_stream=True)
    return fetch(what, make_task(evaluate, packed.data), mesh, stream, operands, finish).get()
