"""Streams are queues of work that run side by side. One can borrow a tensor from another."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

from monarch import _native
from monarch._native import TensorRef
from monarch.tensor_engine._controller.instruction_queue import new_id
from monarch.tensor_engine._controller.proxy import TensorProxy, wrap
from monarch.tensor_engine._controller.tasks import issue_for_tensor, issue_task, require_usable
from monarch.tensor_engine._errors import callers_line
from monarch.tensor_engine._worker.streams import await_signal, send_signal
from monarch.tensor_engine._worker.worker import MAIN_STREAM_ID, make_task

if TYPE_CHECKING:
    from monarch.tensor_engine._controller.tensor import Tensor

#: Each stream keeps threads and sockets on the procs, for as long as those have tensors.
STREAMS_MAX = 64


class Stream:
    """A stream is a thread on each proc, and on a GPU also a CUDA stream.

    Streams of the same name are the same object.
    """

    name: str
    _id: int

    def __new__(cls, name: str) -> "Stream":
        if name not in _streams:
            if len(_streams) >= STREAMS_MAX:
                raise RuntimeError(f"a script can have {STREAMS_MAX} streams: use a name again")
            stream = super().__new__(cls)
            stream.name = name
            stream._id = new_id() if _streams else MAIN_STREAM_ID
            _streams.setdefault(name, stream)
        return _streams[name]

    def activate(self) -> contextlib.AbstractContextManager["Stream"]:
        """Issues the operations of a `with` block on this stream."""
        return _activating(self)

    def borrow(self, tensor: "Tensor", mutable: bool = False) -> tuple["Tensor", "Borrow"]:
        """Returns an alias of the tensor on this stream, and the borrow that ends it.

        This stream first waits for the work that has been issued on the tensor's own.
        """
        if mutable and isinstance(tensor, TensorProxy):
            storage = tensor._ref.storage
            if storage.borrowers or storage.read_only:
                raise RuntimeError(
                    "this tensor is borrowed already, so it cannot be borrowed mutably"
                )
        require_usable("borrow", [("the tensor", tensor, mutable)])
        alias = alias_on_stream(tensor, self)
        alias.requires_grad_(tensor.requires_grad)
        return alias, Borrow(tensor, alias, mutable)

    def __repr__(self) -> str:
        return f"Stream({self.name!r})"


_streams: dict[str, Stream] = {}
_MAIN = Stream("main")
_active = ContextVar("monarch_stream", default=_MAIN)
_native.find_active_stream_in(_active)


def get_active_stream() -> Stream:
    return _active.get()


@contextlib.contextmanager
def _activating(stream: Stream) -> Iterator[Stream]:
    token = _active.set(stream)
    try:
        yield stream
    finally:
        _active.reset(token)


class Borrow:
    """A borrow lasts for as long as another stream may use its alias of a tensor.

    Meanwhile neither stream may write to it. If the borrow is mutable, only the alias may be used.
    """

    def __init__(self, tensor: TensorProxy, alias: TensorProxy, mutable: bool) -> None:
        self._refs: tuple[TensorRef, TensorRef] | None = tensor._ref, alias._ref
        self._mutable = mutable
        self._line = callers_line()
        tensor._ref.storage.borrowers += 1
        tensor._ref.storage.lent_mutably = mutable
        alias._ref.storage.read_only = not mutable

    def drop(self) -> None:
        """Drops the alias, and makes the tensor's own stream wait for the borrower."""
        if self._refs is None:
            return
        original, alias = self._refs
        if alias.storage.borrowers:
            raise RuntimeError("the alias has been borrowed in turn: drop that borrow first")
        mesh = original.mesh
        if not mesh._engine.failure:
            signal_id = new_id()
            operands = [] if alias.storage.dropped_at else [("", wrap(alias), False)]
            issue_task(make_task(send_signal, signal_id), mesh, alias.stream, operands)
            operands = [("", wrap(original), self._mutable)]
            issue_task(make_task(await_signal, signal_id), mesh, original.stream, operands)
        self._refs = None
        original.storage.borrowers -= 1
        original.storage.lent_mutably = False
        alias.drop(callers_line())

    def __enter__(self) -> "Borrow":
        return self

    def __exit__(self, *error: object) -> None:
        self.drop()

    def __del__(self) -> None:
        if self._refs:
            warnings.warn(f"the borrow from {self._line} was never dropped", stacklevel=2)
            self.drop()


def alias_on_stream(tensor: TensorProxy, stream: Stream) -> "Tensor":
    """Returns the same memory on another stream, which first waits for the tensor's own."""
    signal_id = new_id()
    mesh = tensor.mesh
    issue_task(make_task(send_signal, signal_id), mesh, tensor.stream, [("", tensor, False)])
    return issue_for_tensor(make_task(await_signal, signal_id), mesh, stream, tensor._ref.layout)
