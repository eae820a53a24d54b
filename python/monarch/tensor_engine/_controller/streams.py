"""Queues of work that run side by side, and the borrowing of tensors between them."""

import contextlib
import warnings
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from monarch import _native
from monarch.tensor_engine._controller.engine import numbers
from monarch.tensor_engine._controller.tensor import Tensor, wrap
from monarch.tensor_engine._errors import users_line
from monarch.tensor_engine._worker.worker import Job, always

if TYPE_CHECKING:
    from monarch._native import TensorRef

#: Each keeps threads and sockets on the procs, for as long as those have tensors.
STREAMS_MAX = 64


class Stream:
    """On each proc it is a thread, and on a GPU also a CUDA stream. One name is one stream."""

    name: str
    _id: int

    def __new__(cls, name: str) -> "Stream":
        if name not in _streams:
            if len(_streams) >= STREAMS_MAX:
                raise RuntimeError(f"a script can have {STREAMS_MAX} streams: use a name again")
            made = super().__new__(cls)
            made.name, made._id = name, next(numbers) if _streams else 0
            _streams.setdefault(name, made)
        return _streams[name]

    def activate(self) -> contextlib.AbstractContextManager["Stream"]:
        return _activating(self)

    def borrow(self, tensor: Tensor, mutable: bool = False) -> tuple[Tensor, "Borrow"]:
        """The same memory for this stream, after the work that has been issued on its own."""
        from monarch.tensor_engine._controller.tasks import place_of

        if isinstance(tensor, Tensor):
            storage = tensor._ref.storage
            if mutable and (storage.borrowers or storage.read_only):
                raise RuntimeError(
                    "this tensor is borrowed already, so it cannot be borrowed mutably"
                )
        place_of("borrow", [("the tensor", tensor, mutable)], any_stream=True)
        alias = hand_over(tensor, self)
        return alias.requires_grad_(tensor.requires_grad), Borrow(tensor, alias, mutable)  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


_streams: dict[str, Stream] = {}
_MAIN = Stream("main")
_active = ContextVar("monarch_stream", default=_MAIN)
_native.find_active_stream_in(_active)


def get_active_stream() -> Stream:
    return _active.get()


@contextlib.contextmanager
def _activating(stream: Stream) -> Any:
    token = _active.set(stream)
    try:
        yield stream
    finally:
        _active.reset(token)


class Borrow:
    """Until it is dropped, no stream may write to the tensor, or only the borrower may use it."""

    def __init__(self, tensor: Tensor, alias: Tensor, mutable: bool) -> None:
        self._refs: tuple[TensorRef, TensorRef] | None = tensor._ref, alias._ref
        self._mutable, self._line = mutable, users_line()
        tensor._ref.storage.borrowers += 1
        tensor._ref.storage.lent_mutably = mutable
        alias._ref.storage.read_only = not mutable

    def drop(self) -> None:
        """The alias is gone, and the tensor's own stream waits for the borrower."""
        from monarch.tensor_engine._controller.tasks import add_task

        if self._refs is None:
            return
        own, alias = self._refs
        if alias.storage.borrowers:
            raise RuntimeError("the alias has been borrowed in turn: drop that borrow first")
        if not own.mesh._engine.failure:
            key = next(numbers)
            uses = [] if alias.storage.dropped_at else [("", wrap(alias), False)]
            add_task((_post, key), own.mesh, alias.stream, uses)
            add_task((_collect, key), own.mesh, own.stream, [("", wrap(own), self._mutable)])
        self._refs = None
        own.storage.borrowers -= 1
        own.storage.lent_mutably = False
        alias.drop(users_line())

    def __enter__(self) -> "Borrow":
        return self

    def __exit__(self, *error: object) -> None:
        self.drop()

    def __del__(self) -> None:
        if self._refs:
            warnings.warn(f"the borrow from {self._line} was never dropped", stacklevel=2)
            self.drop()


def hand_over(tensor: Tensor, stream: Stream) -> Tensor:
    from monarch.tensor_engine._controller.tasks import add_task

    key = next(numbers)
    add_task((_post, key), tensor.mesh, tensor.stream, [("", tensor, False)])
    return wrap(*add_task((_collect, key), tensor.mesh, stream, outputs=[(tensor._ref.layout, -1)]))


@always
def _post(job: Job, key: int) -> None:
    event = torch.cuda.current_stream().record_event() if job.worker.uses_gpu else None
    job.worker.share.post(key, (job.inputs, job.cause, event))


@always
def _collect(job: Job, key: int) -> Any:
    tensors, cause, event = job.worker.share.collect(key)
    if event:
        job.worker.use(torch.device("cuda"))
        event.wait()
    if cause or not job.is_own:
        return cause
    for tensor in tensors:
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream())
    return [tensor.detach() for tensor in tensors if tensor is not None]
