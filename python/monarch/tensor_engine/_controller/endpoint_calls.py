"""Distributed tensors as the arguments and results of actors' endpoints.

The tensors are lent: their stream stops until the endpoint has returned, so that the call has its
place among the operations. A second message follows, to release a stream whose call never ran.
"""

import asyncio
import inspect
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from monarch._base.say import say
from monarch._groups.groups import gather
from monarch._native import Members, Target, Ticket
from monarch._runtime.future import future_of, reads_as
from monarch.actor import Future, Point, ProcMesh, context
from monarch.actor._endpoint import WITH_TENSORS
from monarch.tensor_engine._arguments import Parcel, unpack
from monarch.tensor_engine._controller import fetch
from monarch.tensor_engine._controller.engine import numbers, turns
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.remote import Propagate, _note_changes
from monarch.tensor_engine._controller.tasks import Output, add_task, place_of
from monarch.tensor_engine._errors import Fault, RemoteException
from monarch.tensor_engine._results import (
    NOTHING,
    conformed,
    lent,
    noting_changes,
    propagated,
)
from monarch.tensor_engine._worker.shared_state import Share
from monarch.tensor_engine._worker.worker import Job, always


class Order(NamedTuple):
    """It takes the place of the arguments."""

    engine: str
    loan: int
    data: bytes | None  # None in the message that follows
    has_caller: bool = True
    is_rref: bool = False


class Lending:
    """Checks all that can be checked. Then send `order` to the actors, and call `begin`."""

    def __init__(
        self, what: str, actors: Members, args: Any, kwargs: Any, propagate: Propagate = None
    ) -> None:
        fetch.require_answerable(f"{what}, an actor's call with distributed tensors,")
        self._what, self._parcel = what, Parcel((args, kwargs))
        procs = ProcMesh(actors.procs(actors.restartable))
        if self._parcel.parts:
            home, self._stream = place_of(what, self._parcel.uses())
            is_there = home._engine.procs._members.mesh == actors.mesh
            if not (is_there and home._ranks >= {*actors.view.ranks()}):
                raise ValueError(f"{what} is not on the proc mesh of its tensors, {home}")
            self._mesh = home._with_shape(actors.view)
        else:
            with DeviceMesh.of(procs).activate():
                self._mesh, self._stream = place_of(what, [])
        self._expected = propagated(propagate, self._parcel) if callable(propagate) else NOTHING
        self._uses = self._parcel.uses(self._expected.written)
        if self._uses:
            place_of(what, self._uses)
        with turns.shared():
            self._mesh._engine.lane(self._stream).admit(self._mesh)
        self.order = Order(self._mesh._engine.id, next(numbers), self._parcel.data)

    @turns.sharing
    def begin(self, actors: Members, method: str, is_rref: bool = False) -> Any:
        engine, loan, outputs = self._mesh._engine, self.order.loan, self._expected.outputs
        task = _lend, self._what, loan, outputs, is_rref
        refs = add_task(task, self._mesh, self._stream, self._uses, outputs)
        _note_changes(self._parcel, self._expected)
        desks = engine.desks._with_shape(actors.view)

        def check(future: Future[None]) -> None:
            if future.exception():
                for rank in range(len(desks)):
                    desks.slice(**Point(rank, desks.extent)).abandon.call(loan)

        follower: Any = (self.order._replace(data=None),), {}
        ticket = context()._mailbox.call(Target(actors, WITH_TENSORS + method), follower, False)
        future_of(ticket, reads_as(None), self._what).add_done_callback(check)
        engine.lane(self._stream).flush()
        return self._expected.filled(self._what, refs, self._parcel)


def send(
    endpoint: Any, args: Any, kwargs: Any, choose: bool, wants_reply: bool, port: Any = None
) -> Ticket | None:
    actors, _, method, *_ = endpoint._arguments
    if choose:
        point = Point(random.SystemRandom().randrange(len(actors.view)), actors.view.extent)
        actors = actors.with_view(actors.view.index(**point))
    lending = Lending(endpoint._name, actors, args, kwargs)
    order = lending.order._replace(has_caller=wants_reply or port is not None)
    target, mailbox = Target(actors, WITH_TENSORS + method, port), context()._mailbox
    ticket = (mailbox.call if wants_reply else mailbox.post)(target, ((order,), {}), False)
    lending.begin(actors, method)
    return ticket


def rref(endpoint: Any, propagate: Propagate, args: Any, kwargs: Any) -> Any:
    actors, _, method, _, takes_port, *_ = endpoint._arguments
    if takes_port or not (callable(propagate) or propagate == "inspect"):
        raise NotImplementedError(
            f"rref needs {endpoint._name} to return its result, and to have a function or "
            '"inspect" as its propagate'
        )
    lending = Lending(endpoint._name, actors, args, kwargs, propagate)
    order = lending.order._replace(is_rref=True)
    context()._mailbox.call(Target(actors, WITH_TENSORS + method), ((order,), {}), False)
    return lending.begin(actors, method, is_rref=True)


# On the procs.


@always
def _lend(job: Job, what: str, key: int, outputs: list[Output], is_rref: bool) -> Any:
    """An actor can do anything with a value, so procs first say if it rests on a fault."""
    worker, cause = job.worker, job.cause
    loan = worker.share.loan(key) if job.is_own else None
    try:
        if job.inputs and len(worker.procs) > 1:
            cause = _first_fault(worker.group(tuple(range(len(worker.procs)))), cause)
        if worker.uses_gpu:
            torch.cuda.current_stream().synchronize()
    except BaseException as error:
        if loan and not loan.offered.done():
            loan.offered.set_exception(error)
        raise
    if loan is None:
        return cause
    with noting_changes(job.inputs):
        try:
            loan.offered.set_result((lent(job.inputs), cause))
            result, raised = loan.returned.result()
        finally:
            worker.share.leave_loan(key, abandons=False)
        if raised and not cause:
            raise raised
    if cause or not is_rref:
        return cause
    return conformed(what, result, job.inputs, outputs, may_be_kept=True)


def _first_fault(group: Any, own: Fault | None) -> Fault | None:
    count = torch.tensor([int(own is not None)])
    group.allreduce([count]).wait()
    return min(filter(None, gather(group, own))) if count.item() else None


async def await_offer(order: Order) -> None:
    """An earlier call may need the event loop before the stream can go on to this one."""
    if order.data is not None:
        loan = Share.of(order.engine).loan(order.loan)
        loan.is_claimed = True
        try:
            await asyncio.wait([asyncio.wrap_future(loan.offered)])
        except asyncio.CancelledError:
            loan.returned.set_result((None, RuntimeError("the call was cancelled")))
            raise


def serve(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls an endpoint or a constructor with an `Order`, which may follow a port."""
    *port, order = arguments
    share = Share.of(order.engine)
    if order.data is None:
        share.leave_loan(order.loan, abandons=True)
        return port[0].send(None) if port else None
    loan = share.loan(order.loan)
    loan.is_claimed = True

    def give_back(result: Any, error: BaseException | None) -> Any:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.current_stream().synchronize()
        if not loan.returned.done():
            loan.returned.set_result((result, error))
        if order.is_rref or error is None:
            return None if order.is_rref else result
        if not isinstance(error, RemoteException) or order.has_caller:
            return (
                port[0].exception(error)
                if port and isinstance(error, RemoteException)
                else _raise(error)
            )
        return say(f"a call was skipped, since {error}")

    async def finish(awaitable: Any) -> Any:
        try:
            result = await awaitable
        except BaseException as error:
            return give_back(None, error)
        return give_back(result, None)

    try:
        tensors, cause = loan.offered.result()
        if cause:
            raise RemoteException(cause)
        if on_gpu := [each for each in tensors if getattr(each, "is_cuda", False)]:
            torch.cuda.set_device(on_gpu[0].device)  # each thread begins on GPU 0
        args, kwargs = unpack(order.data, tensors)
        result = function(*port, *args, **kwargs)
    except BaseException as error:
        return give_back(None, error)
    return finish(result) if inspect.iscoroutine(result) else give_back(result, None)


def _raise(error: BaseException) -> None:
    raise error
