"""This module lets distributed tensors be the arguments and results of actors' endpoints.

Their stream hands the real tensors to the actor, and stops until the endpoint has returned, so that
the call has its place among the operations. A release message follows each call, to free the stream
if the call never ran.
"""

import random
from collections.abc import Callable
from typing import Any

from monarch._native import Members, PortAddress, Target, Ticket
from monarch._runtime import hooks
from monarch._runtime.future import future_of, reads_as
from monarch.actor import Future, Point, ProcMesh, context
from monarch.tensor_engine._arguments import PackedValue
from monarch.tensor_engine._controller.engine import issue_lock
from monarch.tensor_engine._controller.fetch import require_can_fetch
from monarch.tensor_engine._controller.instruction_queue import new_id
from monarch.tensor_engine._controller.mesh import DeviceMesh
from monarch.tensor_engine._controller.placement import placement_of
from monarch.tensor_engine._controller.remote import (
    Propagate,
    build_result,
    note_changes,
    propagated_spec,
)
from monarch.tensor_engine._controller.tasks import issue_task
from monarch.tensor_engine._results import NO_RESULT
from monarch.tensor_engine._worker.endpoint_calls import HandoffMessage, hand_off
from monarch.tensor_engine._worker.worker import make_task


class _CallWithTensors:
    """This is one call of an endpoint or a constructor, on its way to the actors.

    Creating it checks all that can be checked. Then send them `message`, and call `issue`.
    """

    def __init__(self, call: hooks.Call, propagate: Propagate = None) -> None:
        name, members = call.name, call.members
        require_can_fetch(f"{name}, an actor's call with distributed tensors,")
        self._call = call
        self._arguments = arguments = PackedValue((call.args, call.kwargs))
        if arguments.handles:
            home, self._stream = placement_of(name, arguments.operands())
            if not (home._engine.is_on(members) and home._ranks.issuperset(members.view.ranks())):
                raise ValueError(f"{name} is not on the proc mesh of its tensors, {home}")
            self._mesh = home._with_shape(members.view)
        else:
            with DeviceMesh.of(ProcMesh(members.procs(members.restartable))).activate():
                self._mesh, self._stream = placement_of(name, [])
        self._spec = propagated_spec(propagate, arguments) if callable(propagate) else NO_RESULT
        self._operands = arguments.operands(self._spec.written)
        if self._operands:
            placement_of(name, self._operands)
        with issue_lock.shared():
            self._mesh._engine.queue(self._stream).prepare(self._mesh)
        self.message = HandoffMessage(self._mesh._engine.id, new_id(), arguments.data)

    @issue_lock.sharing
    def issue(self, actors: Members, is_rref: bool = False) -> Any:
        """Issues the stream's side of the call. Returns the result, if it is an `rref`."""
        name, spec, engine = self._call.name, self._spec, self._mesh._engine
        handoff_id = self.message.handoff_id
        task = make_task(hand_off, name, handoff_id, spec.outputs, is_rref)
        refs = issue_task(task, self._mesh, self._stream, self._operands, spec.outputs)
        note_changes(self._arguments, spec)
        controls = engine.controls._with_shape(actors.view)

        def cancel_if_undelivered(released: Future[None]) -> None:
            if released.exception():
                for rank in range(len(controls)):
                    controls.slice(**Point(rank, controls.extent)).cancel_handoff.call(handoff_id)

        release = hooks.message_of(self.message._replace(packed_arguments=None))
        ticket = context()._mailbox.call(Target(actors, self._call.method), release, False)
        future_of(ticket, reads_as(None), name).add_done_callback(cancel_if_undelivered)
        engine.queue(self._stream).flush()
        return build_result(name, spec, refs, self._arguments)


class TensorCallInterceptor:
    """The actor layer leaves the calls that have distributed tensors to this interceptor."""

    def call(self, call: hooks.Call, choose: bool) -> Ticket:
        if choose:
            call = _to_one_actor(call)
        pending = _CallWithTensors(call)
        message = hooks.message_of(pending.message)
        ticket = context()._mailbox.call(Target(call.members, call.method), message, False)
        pending.issue(call.members)
        return ticket

    def post(self, call: hooks.Call, choose: bool, port: PortAddress | None) -> None:
        if choose:
            call = _to_one_actor(call)
        pending = _CallWithTensors(call)
        message = hooks.message_of(pending.message._replace(has_caller=port is not None))
        context()._mailbox.post(Target(call.members, call.method, port), message, False)
        pending.issue(call.members)

    def spawn(
        self, call: hooks.Call, spawn: Callable[[hooks.WrappedArguments], Members]
    ) -> Members:
        pending = _CallWithTensors(call)
        actors = spawn(pending.message)
        pending.issue(actors)
        return actors


def _to_one_actor(call: hooks.Call) -> hooks.Call:
    """Chooses at random, since the stream must know beforehand which actor is called."""
    view = call.members.view
    point = Point(random.SystemRandom().randrange(len(view)), view.extent)
    return call._replace(members=call.members.with_view(view.index(**point)))


def rref(call: hooks.Call, propagate: Propagate) -> Any:
    """Implements `Endpoint.rref`."""
    if call.takes_port or not (callable(propagate) or propagate == "inspect"):
        raise NotImplementedError(
            f"rref needs {call.name} to return its result, and to have a function or "
            '"inspect" as its propagate'
        )
    pending = _CallWithTensors(call, propagate)
    message = hooks.message_of(pending.message._replace(is_rref=True))
    context()._mailbox.call(Target(call.members, call.method), message, False)
    return pending.issue(call.members, is_rref=True)
