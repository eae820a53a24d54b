"""This module hands a stream's real tensors to an actor's call on the same proc.

The stream runs `hand_off`, and the actor runs `HandoffMessage.apply`. They meet in a `Handoff`.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import torch

from monarch._base.say import say
from monarch._groups.groups import any_rank, gather
from monarch.tensor_engine._arguments import unpack
from monarch.tensor_engine._errors import RemoteException, WorkerFault
from monarch.tensor_engine._layout import Output
from monarch.tensor_engine._worker.shared_state import Handoff, SharedState
from monarch.tensor_engine._worker.user_code import (
    aliases_of,
    conformed_outputs,
    tainting_changed_inputs,
)
from monarch.tensor_engine._worker.worker import TaskContext, TaskResult, unconditional


class HandoffMessage(NamedTuple):
    """An actor gets this message in the place of arguments that have distributed tensors.

    It implements `hooks.WrappedArguments`.
    """

    engine_id: str
    handoff_id: int
    packed_arguments: bytes | None  # None in the release message, which follows the call
    has_caller: bool = True  # somebody waits for the result
    is_rref: bool = False  # the result goes to the stream, and not to the caller

    async def wait_until_ready(self) -> None:
        """Waits for the stream without blocking an async actor's event loop, as `apply` would.

        An earlier call may need the loop before the stream can go on to this one.
        """
        if self.packed_arguments is None:
            return
        handoff = self._claim()
        try:
            await asyncio.wait([asyncio.wrap_future(handoff.offered)])
        except asyncio.CancelledError:
            handoff.returned.set_result((None, RuntimeError("the call was cancelled")))
            raise

    def apply(self, function: Callable[..., Any], *port: Any) -> Any:
        """Calls an endpoint or a constructor with the real tensors, and reports to the stream."""
        if self.packed_arguments is None:
            shared = SharedState.of(self.engine_id)
            shared.release_handoff(self.handoff_id, cancels_if_unclaimed=True)
            return port[0].send(None) if port else None
        handoff = self._claim()

        def finish(result: Any, error: BaseException | None) -> Any:
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.current_stream().synchronize()
            if not handoff.returned.done():
                handoff.returned.set_result((result, error))
            if self.is_rref:
                return None
            if error is None:
                return result
            is_skipped = isinstance(error, RemoteException)  # its arguments were tainted
            if is_skipped and not self.has_caller:
                return say(f"a call was skipped, since {error}")
            if is_skipped and port:
                return port[0].exception(error)
            raise error

        async def finish_async(coroutine: Awaitable[Any]) -> Any:
            try:
                result = await coroutine
            except BaseException as error:
                return finish(None, error)
            return finish(result, None)

        try:
            tensors, fault = handoff.offered.result()
            if fault:
                raise RemoteException(fault)
            if on_gpu := [each for each in tensors if getattr(each, "is_cuda", False)]:
                torch.cuda.set_device(on_gpu[0].device)  # each thread begins on GPU 0
            args, kwargs = unpack(self.packed_arguments, tensors)
            result = function(*port, *args, **kwargs)
        except BaseException as error:
            return finish(None, error)
        return finish_async(result) if inspect.iscoroutine(result) else finish(result, None)

    def _claim(self) -> Handoff:
        handoff = SharedState.of(self.engine_id).handoff(self.handoff_id)
        handoff.is_claimed = True
        return handoff


@unconditional
def hand_off(
    context: TaskContext, what: str, handoff_id: int, outputs: list[Output], is_rref: bool
) -> TaskResult:
    """Offers the inputs to the actor, and waits until its call has returned."""
    worker, fault = context.worker, context.fault
    handoff = worker.shared.handoff(handoff_id) if context.is_member else None
    try:
        # An actor can do anything with a value, so the procs first agree on whether it is tainted.
        if context.inputs and len(worker.procs) > 1:
            fault = _first_fault(worker.group(tuple(range(len(worker.procs)))), fault)
        if worker.uses_gpu:
            torch.cuda.current_stream().synchronize()
    except BaseException as error:
        if handoff and not handoff.offered.done():
            handoff.offered.set_exception(error)
        raise
    if handoff is None:
        return fault
    with tainting_changed_inputs(context.inputs):
        try:
            handoff.offered.set_result((aliases_of(context.inputs), fault))
            result, raised = handoff.returned.result()
        finally:
            worker.shared.release_handoff(handoff_id, cancels_if_unclaimed=False)
        if raised and not fault:
            raise raised
    if fault or not is_rref:
        return fault
    return conformed_outputs(what, result, context.inputs, outputs, may_be_kept=True)


def _first_fault(group: Any, own: WorkerFault | None) -> WorkerFault | None:
    if not any_rank(group, own is not None):
        return None
    faults: list[WorkerFault] = [fault for fault in gather(group, own) if fault]
    return min(faults)
