"""This module passes GPU tensors on to torch's NCCL or RCCL, which fails when the group does."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import Store

from monarch._native import Group
from monarch._runtime.telemetry import status
from monarch._torch import c10d

_WATCH_INTERVAL_S = 0.2
_CUDA = torch.device("cuda")
_ALL_RANKS = -1  # in the place of a peer

# NCCL's backend reads these when it is made. With them its watchdog only reports a failure, which
# we then answer with an abort. Otherwise it would kill the process a minute later, although the
# group may have formed again by then, and so would the monitor that dumps its flight recorder.
_WATCHDOG_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",  # which would turn the handling on again
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # it holds up the group for 4 times as long
}
_environment_lock = threading.Lock()


def is_available() -> bool:
    return dist.is_nccl_available() and torch.cuda.is_available()


def make_nccl_group(
    store: Store, rank: int, size: int, timeout: timedelta, options: Any
) -> dist.ProcessGroup:
    """Makes a group without waiting for other ranks, since NCCL connects in its first operation."""
    if not is_available():
        raise RuntimeError(
            'the backend "monarch" takes tensors that are not on the CPU only where torch has a '
            "GPU, and NCCL or RCCL"
        )
    options = options or dist.ProcessGroupNCCL.Options()
    c10d.set_options_timeout(options, timeout)
    with _in_environment(_WATCHDOG_SETTINGS):
        backend = dist.ProcessGroupNCCL(store, rank, size, options)
    group = dist.ProcessGroup(store, rank, size)
    c10d.set_only_backend(group, _CUDA, dist.ProcessGroup.BackendType.NCCL, backend)
    return group


@contextmanager
def _in_environment(variables: dict[str, str]) -> Iterator[None]:
    """Sets variables for a block only, so that the program's own NCCL groups keep its settings."""
    with _environment_lock:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)


class GpuGroup:
    """A `GpuGroup` runs a process group's operations on GPU tensors, through NCCL.

    It has no NCCL and no thread until it is used. A group that forms again gets a new one.
    """

    def __init__(
        self,
        native: Group,
        store: Store,
        rank: int,
        size: int,
        timeout: timedelta,
        options: Any,
        name: str,
    ) -> None:
        self._name = name
        self._native = native
        self._store = store
        self._rank = rank
        self._size = size
        self._timeout = timeout
        self._options = options
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._nccl: dist.ProcessGroup | None = None
        self._watcher: threading.Thread | None = None
        self._connections: dict[int, Future[None]] = {}  # by peer
        self._is_connected_eagerly: bool | None = None
        #: How many nested batches have begun. NCCL sees them as one.
        self._batches = 0
        #: Whether NCCL's own batch is open, which begins with the first operation.
        self._is_coalescing = False
        #: How many operations of an announced batch are still to come.
        self._announced = 0

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `function` with NCCL's group and the arguments, unless the group has ended."""
        self._raise_if_ended()
        try:
            return function(self._nccl or self._open(), *arguments)
        except RuntimeError:
            self._raise_if_ended()  # NCCL knows that it was aborted, but not why
            raise

    def begin_batch(self) -> None:
        """Begins a batch, without which sends and receives that cross would wait for each other."""
        self._batches += 1

    def end_batch(self) -> dist.Work | None:
        """Ends a batch. The outermost one gives a `Work` for all of its operations."""
        self._batches = max(self._batches - 1, 0)
        if self._batches or not self._is_coalescing:
            return None
        assert self._nccl is not None
        self._is_coalescing = False
        try:
            return c10d.end_coalescing(self._nccl, _CUDA)
        finally:
            self._raise_if_ended()

    def announce_batch(self, count: int) -> None:
        """Begins a batch that ends by itself after so many operations."""
        self.begin_batch()
        self._announced = count

    def forward(
        self, method: str, tensor: Tensor, arguments: tuple[Any, ...], peer: int = _ALL_RANKS
    ) -> dist.Work | None:
        """Gives NCCL an operation on `tensor` and perhaps others. In a batch, it has no `Work`."""
        try:
            self._await_connection(tensor, _ALL_RANKS if self._batches else peer)
            if self._batches and not self._is_coalescing:
                self.call(c10d.start_coalescing, _CUDA)
                self._is_coalescing = True
            work: dist.Work | None = self.call(methodcaller(method, *arguments))
        except BaseException:
            self._batches = self._announced = 0
            with suppress(RuntimeError):  # left open, it would hold back this thread's every call
                self.end_batch()
            raise
        if not self._announced:
            return None if self._batches else work
        self._announced -= 1
        return None if self._announced else self.end_batch()

    def _await_connection(self, tensor: Tensor, peer: int) -> None:
        """Waits until NCCL has connected to a peer, or to all ranks.

        NCCL connects in the first collective, and in the first lone send to each peer.
        No abort reaches it meanwhile, also in its non-blocking mode, where the wait holds the lock
        that an abort needs. So it connects on a thread that we can leave behind.
        """
        if self._is_connected_eagerly is None:  # as by the `device_id` of `init_process_group`
            self._is_connected_eagerly = c10d.is_connected(self.call(c10d.backend_of, _CUDA))
        if self._is_connected_eagerly or peer == self._rank:
            return
        with self._lock:
            connection = self._connections.get(peer)
            if connection is None:
                connection = self._connections[peer] = Future()
                threading.Thread(
                    target=self._connect,
                    args=[connection, tensor, peer],
                    name="monarch-gpu-connect",
                    daemon=True,
                ).start()
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not connection.done():
            self._raise_if_ended()
            if time.monotonic() > deadline:
                waited = f"waited {self._timeout.total_seconds():g} s for NCCL to connect"
                self._native.abort(waited)
            wait([connection], _WATCH_INTERVAL_S)

    def _connect(self, connection: Future[None], like: Tensor, peer: int) -> None:
        """Runs on that thread, with a new tensor, so that it touches no other if left behind."""
        nccl: Any = self._nccl
        try:
            own = [like.new_zeros(1, dtype=torch.uint8)]
            if peer == _ALL_RANKS:
                nccl.allreduce(own, dist.AllreduceOptions())
            elif peer > self._rank:
                nccl.send(own, peer, 0)
            else:
                nccl.recv(own, peer, 0)
            if self._native.failure():  # the watcher's abort may have missed this connection
                nccl.abort()
        except Exception as error:
            self._native.abort(f"could not connect NCCL: {error}")
        finally:
            connection.set_result(None)

    def synchronize(self) -> None:
        """Waits for the current stream, as programs expect of a barrier because NCCL's does."""
        if self._nccl and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.current_stream().synchronize()

    def set_timeout(self, timeout: timedelta) -> None:
        with self._lock:
            self._timeout = timeout
            if self._nccl:
                self._nccl.set_timeout(timeout)

    def close(self) -> None:
        """Aborts NCCL if the group has failed, and else lets it finish."""
        with self._lock:
            self._closed.set()
        if self._watcher:
            atexit.unregister(self._abort_after_a_crash)
            if self._watcher is not threading.current_thread():
                self._watcher.join()

    def _raise_if_ended(self) -> None:
        failure = self._native.failure()
        if failure or self._closed.is_set():
            raise dist.DistBackendError(failure or "the group was destroyed")

    def _open(self) -> dist.ProcessGroup:
        with self._lock:
            self._raise_if_ended()
            if self._nccl is None:
                self._nccl = make_nccl_group(
                    self._store, self._rank, self._size, self._timeout, self._options
                )
                status.other_groups[self._name] = self._nccl
                self._watcher = threading.Thread(
                    target=self._watch, args=[self._nccl], name="monarch-gpu-watch", daemon=True
                )
                self._watcher.start()
                atexit.register(self._abort_after_a_crash)
            return self._nccl

    def _watch(self, nccl: dist.ProcessGroup) -> None:
        """Aborts NCCL when the group fails, and the group when NCCL fails.

        NCCL itself would wait for a dead rank until its time-out, and then for ever.
        """
        backend = c10d.backend_of(nccl, _CUDA)
        while not self._native.fail_if_any_died():
            error = backend.get_error()
            if error == c10d.ErrorType.TIMEOUT:
                waited = f"waited {self._timeout.total_seconds():g} s for an operation on its GPU"
                self._native.abort(waited)
            elif error != c10d.ErrorType.SUCCESS:
                self._native.abort(f"got the error {error.name} from NCCL")
            if self._native.failure() or self._closed.wait(_WATCH_INTERVAL_S):
                break
        status.other_groups.pop(self._name, None)
        if self._native.failure():
            nccl.abort()
        else:
            nccl.shutdown()

    def _abort_after_a_crash(self) -> None:
        """Fails the group if the process exits with an exception.

        If it left in good order, the others could not tell that it still owes NCCL operations.
        """
        if error := getattr(sys, "last_value", None):
            self._native.abort(f"ended with {type(error).__name__}")


def announce_batch(operations: list[dist.P2POp]) -> None:
    """Tells the `GpuGroup`, if the operations have one, of a batch of `batch_isend_irecv`."""
    gpu = getattr(operations[0].group, "_gpu", None)
    count = sum(not (each.tensor.is_cpu or each.tensor.is_meta) for each in operations)
    if count and isinstance(gpu, GpuGroup):
        gpu.announce_batch(count)
