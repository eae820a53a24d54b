"""Hands CPU tensors to the native group, and keeps them alive while it uses them."""

import functools
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DistBackendError, ReduceOp, Store
from torch.distributed import Work as TorchWork
from torch.futures import Future

from monarch._native import DataType, Group, Operation, Reduction, Verb
from monarch.distributed._rendezvous import Rendezvous

#: What to do with the ranks' elements, and a factor for the result.
Rule = tuple[Reduction, float]
NO_RULE: Rule = Reduction.SUM, 1.0

_RULES = {int(getattr(ReduceOp, kind.name)): (kind, 1.0) for kind in Reduction}
_PLAIN = Tensor, torch.nn.Parameter


def rule_of(op: Any) -> Rule:
    return _RULES.get(int(op.op)) or (Reduction.SUM, float(op.__getstate__()[1]))  # PREMUL_SUM


@functools.cache
def _data_type(dtype: torch.dtype) -> DataType:
    return DataType(str(dtype).removeprefix("torch."), dtype.itemsize)


class Task:
    """One operation, and the tensors that it uses."""

    __slots__ = ("copies", "held", "operation")

    operation: Operation

    def __init__(self) -> None:
        self.held: list[object] = []
        self.copies: list[tuple[Tensor, Tensor]] = []  # outputs, and their contiguous stand-ins

    def spans(
        self, tensors: Sequence[Tensor], dtype: torch.dtype, written: bool
    ) -> list[tuple[int, int]]:
        spans = []
        for tensor in tensors:
            if type(tensor) not in _PLAIN and hasattr(tensor, "trigger_wait"):
                tensor = tensor.trigger_wait()  # the result of a functional collective
            if tensor.dtype is not dtype or not tensor.is_cpu or tensor.layout is not torch.strided:
                raise ValueError(
                    f"expected dense {dtype} tensors on the CPU, like the first, but one is "
                    f"{tensor.layout} {tensor.dtype} on {tensor.device}"
                )
            storage, size = tensor.untyped_storage(), tensor.nbytes
            if size and not (storage.nbytes() and tensor.data_ptr()):
                raise ValueError(
                    "a tensor has no memory of its own: its storage was freed, or it wraps another "
                    "(for a DTensor, use to_local())"
                )
            if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
                original = tensor.detach()
                tensor = original.clone(memory_format=torch.contiguous_format)
                storage = tensor.untyped_storage()
                if written:
                    self.copies.append((original, tensor))
            self.held.append(storage)
            spans.append((tensor.data_ptr(), size))
        return spans


class Engine:
    """One forming of a group. Any thread."""

    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        self.native = Group(rank, size, timeout.total_seconds())
        self._running: dict[int, Task] = {}
        self._crowd = 0  # when more are running, they are looked over
        self._promises: dict[int, list[Future[None]]] = {}
        self._lock = threading.Lock()
        self._keeper: threading.Thread | None = None
        rendezvous = Rendezvous(store, rank, size, timeout)
        try:
            try:
                self.routes = rendezvous.join(self.native)
                self.forming = rendezvous.forming
                self._barrier()
            finally:
                rendezvous.erase()
            self._barrier()  # so that none forms the next group, or ends the store, before that
        except BaseException:
            self.native.abort("failed while the group formed")
            raise

    def _barrier(self) -> None:
        self.wait(self.start(Verb.BARRIER, (), (), awaited=True))

    def start(
        self,
        verb: Verb,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        root: int = 0,
        rule: Rule = NO_RULE,
        tag: int = 0,
        awaited: bool = False,
    ) -> Task:
        dtype = (outputs or inputs)[0].dtype if outputs or inputs else torch.uint8
        task = Task()
        read, written = task.spans(inputs, dtype, False), task.spans(outputs, dtype, True)
        if len(self._running) > self._crowd:
            self._retire_the_unawaited()
        task.operation = self.native.start(
            verb, _data_type(dtype), read, written, root, *rule, tag, awaited
        )
        self._running[task.operation.id] = task
        return task

    def wait(self, task: Task, timeout_s: float | None = None) -> None:
        if not self.native.wait(task.operation, timeout_s):
            raise DistBackendError(f"the operation did not end within {timeout_s} s, and goes on")
        self.retire(task)
        if error := task.operation.error:
            raise DistBackendError(error)

    def retire(self, task: Task) -> None:
        """For one that is done."""
        if task.copies:
            with self._lock, torch.inference_mode():
                while task.copies and not task.operation.error:
                    task.copies[-1][0].copy_(task.copies[-1][1])
                    task.copies.pop()
        task.held.clear()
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
            self.native.wait(
                task.operation, None
            )  # the caller may wait for it, and block this thread
        if task.operation.done:
            promise.set_result(None)
            return promise
        with self._lock:
            self._promises.setdefault(task.operation.id, []).append(promise)
            if self._keeper is None:
                self._keeper = threading.Thread(
                    target=self._keep_promises, name="monarch-futures", daemon=True
                )
                self._keeper.start()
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


class Work(TorchWork):
    """Operations that end in order."""

    def __init__(self, engine: Engine, tasks: list[Task], outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._engine, self._tasks, self.outputs = engine, tasks, list(outputs)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        for task in self._tasks:
            self._engine.wait(task, timeout.total_seconds() or None)
        return True

    def is_completed(self) -> bool:
        if not all(task.operation.done for task in self._tasks):
            return False
        for task in self._tasks:
            self._engine.retire(task)
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        errors = (task.operation.error for task in self._tasks)
        return next((DistBackendError(error) for error in errors if error), None)

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> Future[list[Tensor]]:
        # A future's exception has to come from a callback: DDP takes any other for its tensors.
        promise = (
            self._engine.promise(self._tasks[-1]) if self._tasks else torch.futures.collect_all([])
        )
        return promise.then(lambda _: self.result())

    def source_rank(self) -> int:
        return self._tasks[0].operation.peer

    _source_rank = source_rank
