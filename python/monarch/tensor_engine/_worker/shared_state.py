"""This module holds what the threads of one proc share for one tensor engine."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from monarch._groups.groups import Groups
from monarch._native import Shape
from monarch.tensor_engine._errors import WorkerFault
from monarch.tensor_engine._worker.environment import set_rank_variables

_lock = threading.RLock()
_by_engine: dict[str, "SharedState"] = {}


class StreamSignal(NamedTuple):
    """A signal tells one stream that another has reached a point, and may pass it tensors."""

    tensors: list[torch.Tensor | None]
    fault: WorkerFault | None  # that taints them
    event: torch.cuda.Event | None  # marks the same point on the GPU


@dataclass
class Handoff:
    """A handoff passes tensors from a stream to one call of an actor, and the result back.

    The stream waits until the call has returned.
    """

    #: The stream sets this to the real inputs, and the fault that taints them, if any.
    offered: Future[tuple[list[Any], WorkerFault | None]] = field(default_factory=Future)
    #: The actor sets this to the call's result, or what it raised.
    returned: Future[tuple[Any, BaseException | None]] = field(default_factory=Future)
    is_claimed: bool = False  # the actor has begun the call
    holders: int = 2  # the stream, and the release message that follows the call


class SharedState:
    """Through this object, a proc's streams, its control actor and users' actors meet.

    Any thread may call its methods.
    """

    def __init__(self) -> None:
        self.groups: dict[int, Groups] = {}  # by the stream's id
        self.default_group: dist.ProcessGroup | None = None  # if this engine made torch's
        self._has_variables = False
        self._signals: dict[int, Future[StreamSignal]] = {}
        self._handoffs: dict[int, Handoff] = {}
        self._failure: RuntimeError | None = None

    @staticmethod
    def of(engine_id: str) -> "SharedState":
        with _lock:
            return _by_engine.setdefault(engine_id, SharedState())

    @staticmethod
    def forget(engine_id: str) -> None:
        del _by_engine[engine_id]

    def set_rank_variables_once(self, procs: Shape, rank: int, procs_per_host: int) -> None:
        with _lock:
            if not self._has_variables:
                set_rank_variables(procs, rank, procs_per_host)
            self._has_variables = True

    def send_signal(self, signal_id: int, signal: StreamSignal) -> None:
        """Each id is used once."""
        with _lock:
            if not self._failure:
                self._signals.setdefault(signal_id, Future()).set_result(signal)

    def await_signal(self, signal_id: int) -> StreamSignal:
        with _lock:
            future = self._signals.setdefault(signal_id, Future())
            self._fail_if_aborted(future)
        signal = future.result()
        del self._signals[signal_id]
        return signal

    def handoff(self, handoff_id: int) -> Handoff:
        """Returns the handoff with this id. Whichever side comes first creates it."""
        with _lock:
            handoff = self._handoffs.setdefault(handoff_id, Handoff())
            self._fail_if_aborted(handoff.offered)
            self._fail_if_aborted(handoff.returned)
            return handoff

    def release_handoff(self, handoff_id: int, cancels_if_unclaimed: bool) -> None:
        """Each of the two holders calls this once. Cancelling ends the stream's wait."""
        with _lock:
            handoff = self.handoff(handoff_id)
            if cancels_if_unclaimed and not handoff.is_claimed and not handoff.returned.done():
                handoff.returned.set_exception(
                    RuntimeError("the call was cancelled, or its actor has ended")
                )
            handoff.holders -= 1
            if not handoff.holders:
                del self._handoffs[handoff_id]

    def abort(self, cause: str) -> None:
        """Makes every wait raise: for a signal, for a handoff, and in a collective."""
        with _lock:
            self._failure = self._failure or RuntimeError(cause)
            for handoff in self._handoffs.values():
                self._fail_if_aborted(handoff.offered)
                self._fail_if_aborted(handoff.returned)
            for future in self._signals.values():
                self._fail_if_aborted(future)
        for groups in list(self.groups.values()):
            groups.abort()

    def _fail_if_aborted(self, future: Future[Any]) -> None:
        if self._failure and not future.done():
            future.set_exception(self._failure)
