"""This module has the checks that `monarch doctor` runs on each host."""

import enum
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
from typing import NamedTuple

from monarch import _native
from monarch.actor import Actor, endpoint

_TORCH_MIN = 2, 11
_FILES_MIN = 4096
_THREADS_MIN = 4096
_SHARED_BYTES_MIN = 1 << 30
_LOCKED_BYTES_MIN = 1 << 30
TOOL_TIMEOUT_S = 60
#: This stands for the version of a package that is not installed.
ABSENT = "absent"
_RAISE_LIMIT = "raise it in /etc/security/limits.conf, or in the unit or container of the worker"


class Topic(enum.Enum):
    """These are the subjects of the checks, in the order of the report."""

    NETWORK = "network"
    VERSIONS = "versions"
    LIMITS = "limits"
    GPUS = "GPUs"
    RDMA = "RDMA"


class Level(enum.Enum):
    """A level says how bad a finding is. Only a fault makes `monarch doctor` fail."""

    OK = "ok"
    WARNING = "warning"
    FAULT = "FAULT"


class Finding(NamedTuple):
    """A finding is the result of one check on one host, with advice if something is wrong."""

    topic: Topic
    level: Level
    text: str
    fix: str = ""


class HostChecks(Actor):
    """This actor checks the host that it runs on."""

    @endpoint
    def run(self) -> tuple[dict[str, str], list[Finding]]:
        return versions(), [
            *_check_torch(),
            *_check_name(),
            *_check_limits(),
            *_check_gpus(),
            *_check_rdma(),
        ]

    @endpoint
    def dial(self, address: str, timeout_s: float) -> str | None:
        """Returns the reason why `address` cannot be reached from here, or None if it can."""
        host, _, port = address.removeprefix("tcp://").rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout_s).close()
        except OSError as error:
            return error.strerror or str(error)
        return None


def versions() -> dict[str, str]:
    return {
        "Python": platform.python_version(),
        "monarch-cpp": _version("monarch-cpp"),
        "torch": _version("torch"),
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ABSENT


def _check_torch() -> Iterator[Finding]:
    version = _version("torch")
    numbers = tuple(map(int, re.findall(r"\d+", version)))
    if numbers and numbers < _TORCH_MIN:
        yield Finding(
            Topic.VERSIONS, Level.FAULT, f"torch {version} is too old", "pip install 'torch>=2.11'"
        )


def _check_name() -> Iterator[Finding]:
    try:
        socket.getaddrinfo(socket.gethostname(), None)
    except OSError:
        fix = "add it to DNS or /etc/hosts, since torch's store and Gloo use it"
        yield Finding(Topic.NETWORK, Level.WARNING, "its own name does not resolve", fix)


def _limit(kind: int, hard: bool = False) -> float:
    soft_limit, hard_limit = resource.getrlimit(kind)
    value = hard_limit if hard else soft_limit
    return float("inf") if value == resource.RLIM_INFINITY else value


def _check_limits() -> Iterator[Finding]:
    found = []
    if (files := _limit(resource.RLIMIT_NOFILE, hard=True)) < _FILES_MIN:
        text = f"at most {files} open files (ulimit -Hn), and {_FILES_MIN} are needed"
        found.append(Finding(Topic.LIMITS, Level.FAULT, text, _RAISE_LIMIT))
    if (threads := _limit(resource.RLIMIT_NPROC)) < _THREADS_MIN:
        found.append(
            Finding(
                Topic.LIMITS, Level.WARNING, f"at most {threads} threads (ulimit -u)", _RAISE_LIMIT
            )
        )
    shared = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    if shared < _SHARED_BYTES_MIN:
        text = f"/dev/shm has {shared >> 20} MiB, too little for NCCL and a DataLoader's workers"
        fix = "give Docker --shm-size=8g, or mount an emptyDir with medium: Memory there"
        found.append(Finding(Topic.LIMITS, Level.WARNING, text, fix))
    yield from found or [
        Finding(Topic.LIMITS, Level.OK, "enough open files, threads and shared memory")
    ]


def _output(*command: str) -> list[str]:
    """Returns the lines that a command prints. Raises `RuntimeError` with the cause if it fails."""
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


def _check_gpus() -> Iterator[Finding]:
    if shutil.which("nvidia-smi"):
        try:
            lines = _output(
                "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
            )
        except RuntimeError as error:
            fix = "reload or reinstall the driver; in a container, ask for the GPUs"
            yield Finding(Topic.GPUS, Level.FAULT, f"nvidia-smi fails: {error}", fix)
            return
        kinds = Counter(line.replace(", ", " with driver ") for line in lines)
        text = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    else:
        devices = {"/dev/nvidiactl": "NVIDIA's", "/dev/kfd": "AMD's"}
        text = ", ".join(f"{who} driver" for path, who in devices.items() if os.path.exists(path))
    if not text or _version("torch") == ABSENT:
        yield Finding(Topic.GPUS, Level.OK, text or "none")
    elif os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        fix = "unset it for the worker, or ask the scheduler for GPUs"
        yield Finding(
            Topic.GPUS, Level.WARNING, f"{text}, hidden by an empty CUDA_VISIBLE_DEVICES", fix
        )
    else:
        try:  # in a child, so that a driver that hangs holds up nothing else
            _output(sys.executable, "-c", "import torch; torch.cuda.init()")
            yield Finding(Topic.GPUS, Level.OK, text)
        except RuntimeError as error:
            fix = "install the build of torch that fits this driver"
            yield Finding(Topic.GPUS, Level.FAULT, f"{text}, which torch cannot use: {error}", fix)


def _check_rdma() -> Iterator[Finding]:
    if not _native.has_rdma_device():
        yield Finding(Topic.RDMA, Level.OK, "no device, so tensors between hosts go over TLS")
    elif (locked := _limit(resource.RLIMIT_MEMLOCK)) < _LOCKED_BYTES_MIN:
        text = f"only {int(locked) >> 10} KiB of memory can be locked (ulimit -l)"
        yield Finding(Topic.RDMA, Level.FAULT, text, f"{_RAISE_LIMIT}, to unlimited")
    else:
        try:
            _native.try_rdma_device()
            yield Finding(Topic.RDMA, Level.OK, "UCX can use the device")
        except RuntimeError as error:
            fix = "install rdma-core and UCX 1.13 or later, and see that `ibv_devinfo` shows a port"
            yield Finding(Topic.RDMA, Level.FAULT, f"the device cannot be used: {error}", fix)
