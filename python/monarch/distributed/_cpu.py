"""This module hands CPU tensors to the native group, and keeps them alive while it uses them."""

import threading
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import DistBackendError, ReduceOp
from torch.futures import Future

from monarch._native import DataType, Group, Operation, Reduction, Verb
from monarch._torch.storage import owner_of_memory
from monarch.distributed._rendezvous import Rendezvous
from monarch.distributed._tensors import (
    Copies,
    Spans,
    Tensors,
    copy_back,
    data_type,
    is_direct,
    share_memory,
    spans,
)

#: How to reduce the ranks' elements, and a factor for the result.
ReduceRule = tuple[Reduction, float]
#: Storages, each with the address that its memory had when an operation started.
StorageAddresses = list[tuple[Any, int]]
SUM: ReduceRule = Reduction.SUM, 1.0

_RULES = {getattr(ReduceOp, kind.name).value: (kind, 1.0) for kind in Reduction}
_NO_TIMEOUT = timedelta(0)
_MOVED = (
    "a tensor's storage was resized or moved while an operation was writing to it, so it lacks the "
    "result: wait for the operation first"
)
_POINT_TO_POINT = Verb.SEND, Verb.RECEIVE


def rule_of(options: Any) -> ReduceRule:
    op = options.reduceOp
    if op == ReduceOp.SUM:  # much cheaper than asking for its kind
        return SUM
    return _RULES.get(op.op.value) or (Reduction.SUM, float(op.__getstate__()[1]))  # PREMUL_SUM


class PendingOperation:
    """A `PendingOperation` is a native operation that was started, with the memory that it uses."""

    __slots__ = ("addresses", "copies", "has_moved", "held", "operation", "written")

    def __init__(
        self,
        operation: Operation,
        held: list[Any],
        copies: Copies,
        written: Tensors,
        addresses: StorageAddresses,
    ) -> None:
        self.operation = operation
        #: What must stay alive until it is done.
        self.held = held
        self.copies = copies
        #: The outputs of a collective. A send or a receive has none here.
        self.written = written
        self.addresses = addresses
        #: Whether an output's storage was moved before the result was in it.
        self.has_moved = False

    @property
    def error(self) -> str:
        return self.operation.error or (_MOVED if self.has_moved else "")


class CpuGroup:
    """A `CpuGroup` runs a process group's operations on CPU tensors. Any thread may use it.

    A group that forms again gets a new one.
    """

    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        self.native = Group(rank, size, timeout.total_seconds())
        self._rank = rank
        self._running: dict[int, PendingOperation] = {}
        #: Whether a caller may resize a storage that an operation is using. Guarding costs time.
        self.may_be_resized = True
        self._has_staging = False
        #: When more than so many operations are running, those that are done are retired.
        self._retire_threshold = 0
        self._futures: dict[int, list[Future[None]]] = {}
        self._lock = threading.Lock()
        self._future_thread: threading.Thread | None = None

    def form(self, rendezvous: Rendezvous) -> None:
        try:
            try:
                self.routes = rendezvous.join(self.native)
                self.unique_name = rendezvous.unique_name
                self.run(Verb.BARRIER, (), ())
            finally:
                rendezvous.erase()
            # No rank may form the next group, or end the store, before all have erased their keys.
            # A rank that is past this barrier may abort at once. The group has formed then, and its
            # first operation raises.
            with suppress(DistBackendError):
                self.run(Verb.BARRIER, (), ())
        except BaseException as error:
            vars(error)["lost_peer"] = self.native.lost_peer()  # the caller gets no group to ask
            self.native.abort("failed while the group formed")
            raise

    def run(
        self,
        verb: Verb,
        inputs: Tensors,
        outputs: Tensors,
        root: int = 0,
        rule: ReduceRule = SUM,
        timeout: timedelta = _NO_TIMEOUT,
    ) -> None:
        """Runs a collective to its end. A positive `timeout` replaces the group's."""
        held: list[object] = []
        copies: Copies = []
        memory = self._memory(verb, inputs, outputs, root, held, copies)
        error = self.native.run(verb, *memory, root, *rule, timeout.total_seconds())
        if self._running:
            self._retire_finished()
        if error:
            raise DistBackendError(error)
        if copies:
            copy_back(copies)

    def start(
        self,
        verb: Verb,
        inputs: Tensors,
        outputs: Tensors,
        root: int = 0,
        rule: ReduceRule = SUM,
        timeout: timedelta = _NO_TIMEOUT,
        tag: int = 0,
    ) -> PendingOperation:
        """Starts an operation. It blocks only in the case that `_follow_writers` describes."""
        if len(self._running) > self._retire_threshold:
            self._retire_finished()
        held: list[Any] = []
        copies: Copies = []
        memory = self._memory(verb, inputs, outputs, root, held, copies)
        addresses: StorageAddresses = []
        if self.may_be_resized:
            storages = *held[len(inputs) :], *(output.untyped_storage() for output, _ in copies)
            addresses = [(storage, storage.data_ptr()) for storage in storages]
            held += [*map(owner_of_memory, held)]
        written = () if verb in _POINT_TO_POINT else tuple(outputs)
        operation = self.native.start(verb, *memory, root, *rule, tag, timeout.total_seconds())
        self._has_staging = bool(copies or (self._has_staging and self._running))
        pending = self._running[operation.id] = PendingOperation(
            operation, held, copies, written, addresses
        )
        return pending

    def _memory(
        self,
        verb: Verb,
        inputs: Tensors,
        outputs: Tensors,
        root: int,
        held: list[object],
        copies: Copies,
    ) -> tuple[DataType, Spans, Spans]:
        if self._running and verb not in _POINT_TO_POINT:
            self._follow_writers([*inputs, *outputs])
        dtype = (outputs or inputs)[0].dtype if outputs or inputs else torch.uint8
        read = spans(inputs, dtype, held, None) if inputs else []
        is_only_read = root == self._rank and verb is Verb.BROADCAST
        return data_type(dtype), read, spans(outputs, dtype, held, None if is_only_read else copies)

    def _follow_writers(self, tensors: Tensors) -> None:
        """Waits for the collectives that write to these tensors, if a staging copy is involved.

        Collectives run in order, but a staging copy is filled at once and copied back late.
        """
        tensors = [tensor for tensor in tensors if tensor.layout is torch.strided]
        needs_staging = not all(map(is_direct, tensors))
        if not (needs_staging or self._has_staging):
            return
        for pending in list(self._running.values()):
            if (needs_staging or pending.copies) and share_memory(tensors, pending.written):
                self.native.wait(pending.operation, None)
                self.retire(pending)

    def wait(self, pending: PendingOperation, timeout_s: float | None = None) -> None:
        if not self.native.wait(pending.operation, timeout_s):
            raise DistBackendError(f"the operation did not end within {timeout_s} s, and goes on")
        self.retire(pending)
        if error := pending.error:
            raise DistBackendError(error)

    def retire(self, pending: PendingOperation) -> None:
        """Copies back the results of an operation that is done, and lets go of its memory."""
        addresses, pending.addresses = pending.addresses, []
        if any(storage.data_ptr() != address for storage, address in addresses):
            pending.has_moved = True
        if pending.copies and not pending.error:
            with self._lock:
                copy_back(pending.copies)
        pending.held.clear()
        pending.written = ()
        self._running.pop(pending.operation.id, None)

    def _retire_finished(self) -> None:
        for pending in list(self._running.values()):
            if pending.operation.done:
                self.retire(pending)
        self._retire_threshold = 2 * len(self._running)

    def future_of(self, pending: PendingOperation) -> Future[None]:
        """Returns a future that completes when the operation is done, even if that has failed."""
        future: Future[None] = Future()
        if threading.current_thread() is self._future_thread:
            # A callback may wait for the future, and so block the thread that completes it.
            self.native.wait(pending.operation, None)
        if pending.operation.done:
            future.set_result(None)
            return future
        with self._lock:
            self._futures.setdefault(pending.operation.id, []).append(future)
            if self._future_thread is None:
                thread = threading.Thread(
                    target=self._serve_futures, name="monarch-futures", daemon=True
                )
                thread.start()  # which may fail
                self._future_thread = thread
        self.native.announce_end(pending.operation)
        if pending.operation.done:  # perhaps because the group has closed, and its thread with it
            self._complete_futures(pending.operation.id)
        return future

    def _serve_futures(self) -> None:
        while (ended := self.native.next_ended()) is not None:
            self._complete_futures(ended)

    def _complete_futures(self, ended: int) -> None:
        with self._lock:
            futures = self._futures.pop(ended, [])
        for future in futures:
            future.set_result(None)

    def close(self) -> None:
        self.native.close()
        if self._future_thread and self._future_thread is not threading.current_thread():
            self._future_thread.join()
        self._retire_finished()
