"""This module holds `RDMABuffer` and `RDMAAction`, the public API of one-sided transfers."""

import operator
from typing import Any, NoReturn

from monarch._native import RdmaHandle, Ticket, rdma_refusal
from monarch._runtime.future import Future, Outcome, future_of
from monarch.rdma import _memory, _service

_TIMEOUT_S_MAX = 2**64 - 1


class RDMABuffer:
    """A buffer exposes memory, without a copy, to whoever is sent this handle.

    The memory stays alive until `drop`, or until its proc ends. Sizes and offsets are in bytes.
    """

    def __init__(self, data: Any) -> None:
        memory = _memory.of(data, "an RDMABuffer's data")
        if memory.span.size == 0:
            raise ValueError("an RDMABuffer's data must not be empty")
        if reason := _service.require_backend():
            _service.warn_of_fallback(reason, stacklevel=2)
        service = _service.current()
        token = next(_service.tokens)
        _service.held[token] = memory
        try:
            self._handle = service.native.expose(
                memory.span, memory.writable, memory.guards(), token
            )
        except RuntimeError:
            del _service.held[token]
            raise

    def size(self) -> int:
        return self._handle.size

    @property
    def owner(self) -> str:
        """Names the proc that holds the memory. It is equal for the buffers of one proc."""
        proc = self._handle.owner
        return f"{proc.host:x}/{proc.mesh:x}[{proc.view.ndslice.offset}]"

    @property
    def backend(self) -> str:
        return _service.get_rdma_backend()

    def read_into(self, dst: Any, *, offset: int | None = None, timeout: int = 60) -> Future[None]:
        """Copies the whole buffer to the start of `dst`. With `offset`, fills `dst` from there."""
        return RDMAAction().read_remote(dst, self, offset=offset)._submit(timeout, "read_into")

    def write_from(self, src: Any, *, offset: int = 0, timeout: int = 60) -> Future[None]:
        """Copies all of `src` into the buffer."""
        return RDMAAction().write_remote(self, src, offset=offset)._submit(timeout, "write_from")

    def drop(self) -> Future[None]:
        """Releases the memory. Any holder may call it. Afterwards no transfer touches that."""
        service = _service.current()
        return _future(service, service.native.drop(self._handle), "RDMABuffer.drop")

    def __repr__(self) -> str:
        return f"<RDMABuffer of {self.size()} bytes in {self.owner}>"

    def __getstate__(self) -> bytes:
        return self._handle.encode()

    def __setstate__(self, state: bytes) -> None:
        self._handle = RdmaHandle(state)


class RDMAAction:
    """An action is a batch of transfers that run in any order. It can be submitted repeatedly."""

    def __init__(self) -> None:
        self._copies: list[tuple[RdmaHandle, int, Any, int, bool]] = []
        self._running: list[Future[None]] = []

    def read_remote(
        self, dst: Any, src_buffer: RDMABuffer, *, offset: int | None = None
    ) -> "RDMAAction":
        """Adds `src_buffer.read_into(dst, offset=offset)`."""
        handle = _handle_of(src_buffer)
        size = _memory.of(dst, "the destination", to_write=True).span.size
        if offset is None and size < handle.size:
            raise ValueError(
                f"the destination has {size} bytes, fewer than the buffer's {handle.size}: "
                "to read a part, give an offset"
            )
        return self._add(handle, offset or 0, dst, handle.size if offset is None else size, False)

    def write_remote(self, dst_buffer: RDMABuffer, src: Any, *, offset: int = 0) -> "RDMAAction":
        """Adds `dst_buffer.write_from(src, offset=offset)`."""
        handle = _handle_of(dst_buffer)
        if not handle.writable:
            raise ValueError("the buffer is read-only")
        return self._add(handle, offset, src, _memory.of(src, "the source").span.size, True)

    def fetch_add(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("atomic operations on remote memory are not supported")

    compare_and_swap = fetch_add

    def submit(self, *, timeout: int = 60) -> Future[None]:
        """Starts the transfers. The future ends when all have, and fails if any of them does."""
        future = self._submit(timeout, "RDMAAction.submit")
        self._running = [each for each in self._running if not each.done()] + [future]
        return future

    def _add(
        self, handle: RdmaHandle, offset: int, data: Any, size: int, writes: bool
    ) -> "RDMAAction":
        if not all(each.done() for each in self._running):
            raise RuntimeError("a transfer cannot be added while the action is running")
        offset = operator.index(offset)
        if not 0 <= offset <= handle.size - size:
            raise ValueError(
                f"{size} bytes at offset {offset} do not fit in the buffer's {handle.size}"
            )
        self._copies.append((handle, offset, data, size, writes))
        return self

    def _submit(self, timeout: int, what: str) -> Future[None]:
        if not hasattr(timeout, "__index__"):
            raise TypeError(f"timeout takes whole seconds, not {timeout!r}")
        if not 0 <= timeout <= _TIMEOUT_S_MAX:
            raise OverflowError(f"timeout takes seconds from 0 to 2**64 - 1, not {timeout}")
        _service.require_backend()
        # A tensor's memory and the current stream can change, so they are looked up each time.
        memories = []
        copies = []
        for handle, offset, data, size, writes in self._copies:
            memory = _memory.of(data, "the local memory", to_write=not writes)
            memories.append(memory)
            if memory.span.size < size:
                raise ValueError("the local memory has shrunk since it was added to the action")
            copies.append((handle, offset, memory.span.first(size), writes, memory.guards()))
        service = _service.current()
        token = next(_service.tokens)
        _service.held[token] = memories
        try:
            ticket = service.native.transfer(copies, float(timeout), token)
        except RuntimeError:
            del _service.held[token]
            raise
        return _future(service, ticket, what)


def _handle_of(buffer: RDMABuffer) -> RdmaHandle:
    if not isinstance(buffer, RDMABuffer):
        raise TypeError(f"expected an RDMABuffer, not {type(buffer).__name__}")
    return buffer._handle


def _future(service: _service.Service, ticket: Ticket, what: str) -> Future[None]:
    def read(ticket: Ticket) -> Outcome:
        service.collect()
        refusal = rdma_refusal(ticket)
        if refusal is None:
            return True, None
        return False, _service.RDMATransferError(f"{what} failed: {refusal}")

    return future_of(ticket, read, what)
