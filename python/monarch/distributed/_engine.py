"""Hands CPU tensors to the native group, and keeps them alive while it uses them."""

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

#: What to do with the ranks' elements, and a factor for the result.
Rule = tuple[Reduction, float]
#: Storages, each with the address of its memory.
Places = list[tuple[Any, int]]
SUM: Rule = Reduction.SUM, 1.0

_RULES = {getattr(ReduceOp, kind.name).value: (kind, 1.0) for kind in Reduction}
_NO_TIMEOUT = timedelta(0)
_MOVED = (
    "a tensor's storage was resized or moved while an operation was writing to it, so it lacks the "
    "result: wait for the operation first"
)
_LETTERS = Verb.SEND, Verb.RECEIVE


def rule_of(options: Any) -> Rule:
    op = options.reduceOp
    if op == ReduceOp.SUM:  # much cheaper than asking for its kind
        return SUM
    return _RULES.get(op.op.value) or (Reduction.SUM, float(op.__getstate__()[1]))  # PREMUL_SUM


class Task:
    """An operation that was started, and the memory that it uses."""

    __slots__ = ("copies", "has_moved", "held", "operation", "places", "written")

    def __init__(
        self,
        operation: Operation,
        held: list[Any],
        copies: Copies,
        written: Tensors,
        places: Places,
    ) -> None:
        self.operation, self.held, self.copies = operation, held, copies
        self.written = written  # by a collective
        self.places = places
        self.has_moved = False  # an output's storage, before the result was in it

    @property
    def error(self) -> str:
        return self.operation.error or (_MOVED if self.has_moved else "")


class Engine:
    """One forming of a group. Any thread."""

    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        self.native = Group(rank, size, timeout.total_seconds())
        self._rank = rank
        self._running: dict[int, Task] = {}
        #: Whether a caller may resize a storage that an operation is using. Guarding costs time.
        self.may_be_resized = True
        self._has_stand_ins = False
        self._crowd = 0  # when more are running, they are looked over
        self._promises: dict[int, list[Future[None]]] = {}
        self._lock = threading.Lock()
        self._keeper: threading.Thread | None = None

    def form(self, rendezvous: Rendezvous) -> None:
        try:
            try:
                self.routes = rendezvous.join(self.native)
                self.forming = rendezvous.forming
                self.run(Verb.BARRIER, (), ())
            finally:
                rendezvous.erase()
            # So that none forms the next group, or ends the store, before that. A rank that is
            # through may abort at once. The group has formed then, and its first operation raises.
            with suppress(DistBackendError):
                self.run(Verb.BARRIER, (), ())
        except BaseException:
            self.native.abort("failed while the group formed")
            raise

    def run(
        self,
        verb: Verb,
        inputs: Tensors,
        outputs: Tensors,
        root: int = 0,
        rule: Rule = SUM,
        timeout: timedelta = _NO_TIMEOUT,
    ) -> None:
        """Runs a collective to its end. A positive `timeout` replaces the group's."""
        held: list[object] = []
        copies: Copies = []
        memory = self._memory(verb, inputs, outputs, root, held, copies)
        error = self.native.run(verb, *memory, root, *rule, timeout.total_seconds())
        if self._running:
            self._retire_the_unawaited()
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
        rule: Rule = SUM,
        timeout: timedelta = _NO_TIMEOUT,
        tag: int = 0,
    ) -> Task:
        """Blocks only as `_follow_writers` says."""
        if len(self._running) > self._crowd:
            self._retire_the_unawaited()
        held: list[Any] = []
        copies: Copies = []
        memory = self._memory(verb, inputs, outputs, root, held, copies)
        places: Places = []
        if self.may_be_resized:
            storages = *held[len(inputs) :], *(output.untyped_storage() for output, _ in copies)
            places = [(storage, storage.data_ptr()) for storage in storages]
            held += [*map(owner_of_memory, held)]
        written = () if verb in _LETTERS else tuple(outputs)
        operation = self.native.start(verb, *memory, root, *rule, tag, timeout.total_seconds())
        self._has_stand_ins = bool(copies or (self._has_stand_ins and self._running))
        task = self._running[operation.id] = Task(operation, held, copies, written, places)
        return task

    def _memory(
        self,
        verb: Verb,
        inputs: Tensors,
        outputs: Tensors,
        root: int,
        held: list[object],
        copies: Copies,
    ) -> tuple[DataType, Spans, Spans]:
        if self._running and verb not in _LETTERS:
            self._follow_writers([*inputs, *outputs])
        dtype = (outputs or inputs)[0].dtype if outputs or inputs else torch.uint8
        read = spans(inputs, dtype, held, None) if inputs else []
        only_read = root == self._rank and verb is Verb.BROADCAST
        return data_type(dtype), read, spans(outputs, dtype, held, None if only_read else copies)

    def _follow_writers(self, tensors: Tensors) -> None:
        """Collectives run in order, but a stand-in is filled at once and copied back late. So where
        there is one, the collectives that write to the same storage must end first."""
        tensors = [tensor for tensor in tensors if tensor.layout is torch.strided]
        needs_stand_in = not all(map(is_direct, tensors))
        for task in list(self._running.values()) if needs_stand_in or self._has_stand_ins else ():
            if (needs_stand_in or task.copies) and share_memory(tensors, task.written):
                self.native.wait(task.operation, None)
                self.retire(task)

    def wait(self, task: Task, timeout_s: float | None = None) -> None:
        if not self.native.wait(task.operation, timeout_s):
            raise DistBackendError(f"the operation did not end within {timeout_s} s, and goes on")
        self.retire(task)
        if error := task.error:
            raise DistBackendError(error)

    def retire(self, task: Task) -> None:
        """For one that is done."""
        places, task.places = task.places, []
        if any(storage.data_ptr() != address for storage, address in places):
            task.has_moved = True
        if task.copies and not task.error:
            with self._lock:
                copy_back(task.copies)
        task.held.clear()
        task.written = ()
        self._running.pop(task.operation.id, None)

    def _retire_the_unawaited(self) -> None:
        for task in list(self._running.values()):
            if task.operation.done:
                self.retire(task)
        self._crowd = 2 * len(self._running)

    def promise(self, task: Task) -> Future[None]:
        """Completes, without an error, when the task is done."""
        promise: Future[None] = Future()
        if threading.current_thread() is self._keeper:
            # A callback may wait for the promise, and so block the thread that would keep it.
            self.native.wait(task.operation, None)
        if task.operation.done:
            promise.set_result(None)
            return promise
        with self._lock:
            self._promises.setdefault(task.operation.id, []).append(promise)
            if self._keeper is None:
                keeper = threading.Thread(
                    target=self._keep_promises, name="monarch-futures", daemon=True
                )
                keeper.start()  # which may fail
                self._keeper = keeper
        self.native.announce_end(task.operation)
        if task.operation.done:  # perhaps because the group has closed, and its thread with it
            self._keep(task.operation.id)
        return promise

    def _keep_promises(self) -> None:
        while (ended := self.native.next_ended()) is not None:
            self._keep(ended)

    def _keep(self, ended: int) -> None:
        with self._lock:
            promises = self._promises.pop(ended, [])
        for promise in promises:
            promise.set_result(None)

    def close(self) -> None:
        self.native.close()
        if self._keeper and self._keeper is not threading.current_thread():
            self._keeper.join()
        self._retire_the_unawaited()
