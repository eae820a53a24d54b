"""Brings values back. Every proc answers, since any may know that a value rests on a failure."""

from collections.abc import Callable
from typing import Any

from monarch._native import Ticket
from monarch._runtime.future import Outcome, future_of
from monarch.actor import Future, SupervisionError
from monarch.tensor_engine._aliases import copy_together
from monarch.tensor_engine._arguments import Parcel, unpack
from monarch.tensor_engine._controller.engine import Holds, turns
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.streams import Stream
from monarch.tensor_engine._controller.tasks import Use, add_task, place_of
from monarch.tensor_engine._controller.tensor import Tensor
from monarch.tensor_engine._errors import RemoteException
from monarch.tensor_engine._worker.worker import Job, Task, always, operator_named


def require_answerable(what: str) -> None:
    if not turns.is_held_here():
        return
    if Holds.recording:
        raise NotImplementedError(
            f"{what} needs a value from the procs, which a replay could not use. Return the tensor "
            "from the step instead. An optimizer that counts its steps needs fused=True"
        )
    if Holds.coalescing:
        raise NotImplementedError(
            f"{what} cannot fetch inside coalescing(), which has sent nothing"
        )


@turns.sharing
def ask(
    what: str,
    task: Task,
    mesh: DeviceMesh,
    stream: Stream,
    uses: list[Use],
    finish: Callable[[list[Any]], Any],
) -> Future[Any]:
    """`finish` gets the task's result on each proc of `mesh`."""
    require_answerable(what)
    engine = mesh._engine

    def read(ticket: Ticket) -> Outcome:
        succeeded, answers = ticket.outcome_by_rank()
        if not succeeded:
            engine.fail(str(answers.exception))
            return False, SupervisionError(engine.failure)
        if faults := [answer[0] for answer in answers if answer and answer[0]]:
            return False, RemoteException(min(faults))
        places = map(engine.procs._shape.ndslice.index, mesh._shape.ranks())
        return True, finish([answers[place][1] for place in places])

    lane = engine.lane(stream)
    with lane.lock:
        add_task(task, mesh, stream, uses)
        add_task((_answer,), mesh, stream, [(name, each, False) for name, each, _ in uses])
        return future_of(lane.flush(), read, what)


def keep(job: Job, value: Any) -> None:
    """For `ask`."""
    job.worker.stash = [value]


@always
def _answer(job: Job) -> None:
    worker = job.worker
    kept, worker.stash = worker.stash, None
    if fault := job.cause or (worker.last_fault if job.is_own and kept is None else None):
        worker.answer = fault, None
    elif job.is_own:
        worker.answer = None, kept[0]


def shard_of(
    mesh: DeviceMesh, shard: dict[str, int] | None, coordinates: dict[str, int]
) -> DeviceMesh:
    wanted = {**(shard or {}), **coordinates} or dict.fromkeys(mesh.names, 0)
    mesh.size(list(wanted))
    if missing := [name for name in mesh.names if name not in wanted]:
        raise ValueError(
            f"a shard needs every coordinate of {mesh.extent}, but {missing} are missing"
        )
    if not all(hasattr(index, "__index__") for index in wanted.values()):
        raise TypeError(f"a shard's coordinates are whole numbers, not {wanted}")
    return mesh.slice(**wanted)


def fetch_shard(obj: Any, shard: dict[str, int] | None = None, **coordinates: int) -> Future[Any]:
    """`obj` with one proc's copy, on the CPU, in the place of each distributed tensor."""
    parcel = Parcel(obj)
    if not all(isinstance(part, Tensor) for part in parcel.parts):
        raise TypeError("only tensors can be fetched, and no OpaqueRef or process group")
    mesh, stream = place_of("fetch_shard", parcel.uses(), any_stream=True)
    data = parcel.data
    one = shard_of(mesh, shard, coordinates)
    return ask(
        "fetch_shard", (_copy,), one, stream, parcel.uses(), lambda own: unpack(data, own[0])
    )


def inspect(obj: Any, shard: dict[str, int] | None = None, **coordinates: int) -> Any:
    """`fetch_shard`, and wait."""
    return fetch_shard(obj, shard, **coordinates).get()


def _copy(job: Job) -> None:
    keep(job, copy_together(job.inputs, lambda tensor: tensor.to("cpu", copy=True)))


def agreed(what: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The function's value, if it is the same on all procs."""

    def finish(values: list[Any]) -> Any:
        if other := next((n for n, v in enumerate(values) if repr(v) != repr(values[0])), 0):
            raise RuntimeError(
                f"{what} differs between procs: {values[0]!r:.60} on the first, and "
                f"{values[other]!r:.60} on rank {other}. Reduce the tensor, or fetch one proc's "
                "with monarch.inspect. A DataLoader belongs under monarch.no_mesh.activate()"
            )
        return values[0]

    parcel = Parcel((function, args, kwargs))
    mesh, stream = place_of(what, parcel.uses(), any_stream=True)
    return ask(what, (_evaluate, parcel.data), mesh, stream, parcel.uses(), finish).get()


def _evaluate(job: Job, data: bytes) -> None:
    function, args, kwargs = unpack(data, job.inputs)
    keep(job, function(*args, **kwargs))


def call_operator(name: str, *args: Any, **kwargs: Any) -> Any:
    return operator_named(name)(*args, **kwargs)
