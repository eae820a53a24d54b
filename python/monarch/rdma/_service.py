"""This module runs a process's end of all transfers, and keeps their memory alive."""

import functools
import itertools
import logging
import threading
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from monarch import _native
from monarch._runtime import process as _process
from monarch._runtime.network import links
from monarch._settings import store

_log = logging.getLogger("monarch.rdma")
_BULK_BYTES = 1 << 20


class RDMATransferError(Exception):
    """A transfer or a drop has failed or timed out."""


class RDMATcpFallbackWarning(Warning):
    """Transfers between hosts do not use an RDMA device."""


class RDMAReadTransferWarning(Warning):
    """This is never issued. It exists because programs written for Monarch may filter it."""


class RDMAWriteTransferWarning(Warning):
    """This is never issued. It exists because programs written for Monarch may filter it."""


@dataclass(frozen=True)
class RDMAStats:
    """These are one process's counts of buffers and of bytes moved."""

    registered_buffers: int
    registered_bytes: int
    bytes_by_route: dict[str, int]  # of the transfers that this process has started


# The objects that own memory in use, by the token that the native service releases. They outlast
# a service, since another process may still be copying that memory.
held: dict[int, object] = {}
tokens = itertools.count()


class Service:
    """The service wraps the native one, and has a thread that collects its completions."""

    def __init__(self, process: _process.Process) -> None:
        self.process = process
        self.native = _native.RdmaService(process.runtime, _settings(process))
        self.bytes_by_route: Counter[str] = Counter()
        self._paths_logged: set[tuple[str, str]] = set()
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="monarch-rdma", daemon=True)
        self._thread.start()
        process.before_closing.append(self.native.close)

    def _run(self) -> None:
        while self.native.await_completions():
            self.collect()

    def collect(self) -> None:
        """Lets go of the memory that is no longer in use, and reports what has been moved."""
        with self._lock:
            released, transfers, notices = self.native.take_completions()
            for token in released:
                del held[token]
            for transfer in transfers:
                self.bytes_by_route[transfer.route.name] += transfer.bytes
                path = transfer.route.name, transfer.path
                is_first_bulk = transfer.bytes >= _BULK_BYTES and path not in self._paths_logged
                if is_first_bulk:
                    self._paths_logged.add(path)
                _log.log(
                    logging.INFO if is_first_bulk else logging.DEBUG,
                    "%s %d bytes by %s%s at %.2f GB/s",
                    "wrote" if transfer.writes else "read",
                    transfer.bytes,
                    transfer.route.name,
                    f" ({transfer.path})" if transfer.path else "",
                    transfer.bytes / transfer.seconds / 1e9,
                )
            for notice in notices:
                _log.warning("%s", notice)


_current: Service | None = None
_lock = threading.Lock()


def current() -> Service:
    global _current
    process = _process.current()
    with _lock:
        if _current is None or _current.process is not process:
            _current = Service(process)
        return _current


def _settings(process: _process.Process) -> _native.RdmaSettings:
    values = store.effective()
    return _native.RdmaSettings(
        links.native_key(links.job_key(process)),
        values["data_address"],
        links.host_address(),
        values["liveness_timeout"],
        uses_device=_why_no_device() is None,
        forces_ucx=values["rdma_force_ucx"],
        allows_fallback=values["rdma_allow_tcp_fallback"],
    )


def _reconfigure() -> None:
    if _current is not None and _current.process is _process.own():
        _current.native.configure(_settings(_current.process))


store.subscribe(_reconfigure)


@functools.cache
def _device_error() -> str | None:
    try:
        _native.try_rdma_device()
    except RuntimeError as error:
        return f"its RDMA device cannot be used ({error})"
    return None


def _why_no_device() -> str | None:
    if store.get("rdma_disable_ibverbs"):
        return "rdma_disable_ibverbs is set"
    return _device_error() if is_ibverbs_available() else "it has no RDMA device"


def require_backend() -> str | None:
    """Returns why the fallback is in use, if it is. Raises RuntimeError if that is forbidden."""
    reason = _why_no_device()
    if reason and not store.get("rdma_allow_tcp_fallback"):
        raise RuntimeError(
            f"this host cannot do RDMA, because {reason}, and rdma_allow_tcp_fallback is off"
        )
    return reason


_has_warned = False


def warn_of_fallback(reason: str, stacklevel: int) -> None:
    global _has_warned
    if not _has_warned and not store.get("rdma_force_ucx"):
        _has_warned = True
        message = f"transfers between this host and others fall back to TLS over TCP: {reason}"
        warnings.warn(message, RDMATcpFallbackWarning, stacklevel=stacklevel + 1)


def get_rdma_backend() -> Literal["ibverbs", "tcp", "none"]:
    """Says what this host uses between hosts. It is "none" without a device or a fallback."""
    if _why_no_device() is None:
        return "ibverbs"
    return "tcp" if store.get("rdma_allow_tcp_fallback") else "none"


@functools.cache
def is_ibverbs_available() -> bool:
    """Says whether this host has an RDMA device. Buffers work without one."""
    return _native.has_rdma_device()


def is_rdma_available() -> bool:
    warnings.warn("use is_ibverbs_available instead", DeprecationWarning, stacklevel=2)
    return is_ibverbs_available()


def stats() -> RDMAStats:
    """Returns what this process has registered now, and has moved so far."""
    service = current()
    totals = service.native.totals()
    service.collect()
    return RDMAStats(*totals, dict(service.bytes_by_route))
