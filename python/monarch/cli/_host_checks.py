"""What `monarch doctor` finds out on each host."""

import importlib.metadata
import os
import platform
import re
import resource
import shutil
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from monarch import _native
from monarch.actor import Actor, endpoint

_TORCH_MIN = 2, 11
_FILES_MIN, _THREADS_MIN, _SHARED_BYTES_MIN, _LOCKED_BYTES_MIN = 4096, 4096, 1 << 30, 1 << 30
TOOL_TIMEOUT_S = 60
_LIMIT = "raise it in /etc/security/limits.conf, or in the unit or container of the worker"


class Finding(NamedTuple):
    topic: str
    level: Literal["ok", "warning", "FAULT"]
    text: str
    fix: str = ""


class HostChecks(Actor):
    @endpoint
    def examine(self) -> tuple[dict[str, str], list[Finding]]:
        return versions(), [*_torch(), *_name(), *_limits(), *_gpus(), *_rdma()]

    @endpoint
    def dial(self, address: str, timeout_s: float) -> str | None:
        """Why it cannot be reached from here, if so."""
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout_s).close()
        except OSError as error:
            return error.strerror or str(error)
        return None


def versions() -> dict[str, str]:
    return {
        "Python": platform.python_version(),
        **{n: _version(n) for n in ("monarch-cpp", "torch")},
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"


def _torch() -> Iterator[Finding]:
    numbers = tuple(map(int, re.findall(r"\d+", version := _version("torch"))))
    if numbers and numbers < _TORCH_MIN:
        yield Finding(
            "versions", "FAULT", f"torch {version} is too old", "pip install 'torch>=2.11'"
        )


def _name() -> Iterator[Finding]:
    try:
        socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        fix = "add it to DNS or /etc/hosts, since torch's store and Gloo use it"
        yield Finding("network", "warning", "its own name does not resolve", fix)


def _limit(kind: int, hard: bool = False) -> float:
    value = resource.getrlimit(kind)[hard]
    return float("inf") if value == resource.RLIM_INFINITY else value


def _limits() -> Iterator[Finding]:
    found = []
    if (files := _limit(resource.RLIMIT_NOFILE, hard=True)) < _FILES_MIN:
        text = f"at most {files} open files (ulimit -Hn), and {_FILES_MIN} are needed"
        found.append(Finding("limits", "FAULT", text, _LIMIT))
    if (threads := _limit(resource.RLIMIT_NPROC)) < _THREADS_MIN:
        found.append(Finding("limits", "warning", f"at most {threads} threads (ulimit -u)", _LIMIT))
    if (
        shared := shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    ) < _SHARED_BYTES_MIN:
        text = f"/dev/shm has {shared >> 20} MiB, too little for NCCL and a DataLoader's workers"
        fix = "give Docker --shm-size=8g, or mount an emptyDir with medium: Memory there"
        found.append(Finding("limits", "warning", text, fix))
    yield from found or [Finding("limits", "ok", "enough open files, threads and shared memory")]


def _output(*command: str) -> list[str]:
    """Raises `RuntimeError` with the cause."""
    try:
        ran = subprocess.run(
            command, capture_output=True, errors="replace", timeout=TOOL_TIMEOUT_S / 2
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RuntimeError(str(error)) from None
    if ran.returncode:
        lines = (ran.stderr.strip() or ran.stdout.strip()).splitlines()
        raise RuntimeError(lines[-1] if lines else f"exit status {ran.returncode}")
    return ran.stdout.splitlines()


def _gpus() -> Iterator[Finding]:
    if shutil.which("nvidia-smi"):
        try:
            lines = _output(
                "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
            )
        except RuntimeError as error:
            fix = "reload or reinstall the driver; in a container, ask for the GPUs"
            yield Finding("GPUs", "FAULT", f"nvidia-smi fails: {error}", fix)
            return
        kinds = Counter(line.replace(", ", " with driver ") for line in lines)
        text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    else:
        devices = {"/dev/nvidiactl": "NVIDIA's", "/dev/kfd": "AMD's"}
        text = ", ".join(f"{who} driver" for path, who in devices.items() if os.path.exists(path))
    if not text or _version("torch") == "absent":
        yield Finding("GPUs", "ok", text or "none")
    elif os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        fix = "unset it for the worker, or ask the scheduler for GPUs"
        yield Finding("GPUs", "warning", f"{text}, hidden by an empty CUDA_VISIBLE_DEVICES", fix)
    else:
        try:  # in a child, so that a driver that hangs holds up nothing else
            _output(sys.executable, "-c", "import torch; torch.cuda.init()")
            yield Finding("GPUs", "ok", text)
        except RuntimeError as error:
            fix = "install the build of torch that fits this driver"
            yield Finding("GPUs", "FAULT", f"{text}, which torch cannot use: {error}", fix)


def _rdma() -> Iterator[Finding]:
    if not _native.has_rdma_device():
        yield Finding("RDMA", "ok", "no device, so tensors between hosts go over TLS")
    elif (locked := _limit(resource.RLIMIT_MEMLOCK)) < _LOCKED_BYTES_MIN:
        text = f"only {int(locked) >> 10} KiB of memory can be locked (ulimit -l)"
        yield Finding("RDMA", "FAULT", text, f"{_LIMIT}, to unlimited")
    else:
        try:
            _native.try_rdma_device()
            yield Finding("RDMA", "ok", "UCX can use the device")
        except RuntimeError as error:
            fix = "install rdma-core and UCX 1.13 or later, and see that `ibv_devinfo` shows a port"
            yield Finding("RDMA", "FAULT", f"the device cannot be used: {error}", fix)
