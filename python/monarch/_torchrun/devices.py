"""This module turns the value of `--nproc-per-node` into a number of ranks for this machine."""

import os
import subprocess
import sys

from monarch._torchrun.errors import LaunchError

_COUNT_TIMEOUT_S = 300
#: For each kind of device, the submodule of torch that counts it.
_TORCH_MODULES = {"gpu": "cuda", "xpu": "xpu", "auto": "accelerator"}


def count_ranks(nproc_per_node: str) -> int:
    if nproc_per_node.isdecimal():
        return int(nproc_per_node)
    if nproc_per_node in _TORCH_MODULES and (count := _count_devices(nproc_per_node)):
        return count
    if nproc_per_node in ("cpu", "auto"):
        return len(os.sched_getaffinity(0))
    host = os.uname().nodename
    raise LaunchError(f"--nproc-per-node={nproc_per_node}: torch finds none on {host}")


def _count_devices(kind: str) -> int:
    """Counts in a child process, so that this one neither imports torch nor starts a driver."""
    source = (
        f"from torch import {_TORCH_MODULES[kind]} as d\n"
        "print(d.device_count() if d.is_available() else 0)"
    )
    try:
        output = subprocess.check_output(
            [sys.executable, "-c", source], stdin=subprocess.DEVNULL, timeout=_COUNT_TIMEOUT_S
        )
    except subprocess.SubprocessError:
        raise LaunchError(f"--nproc-per-node={kind}: torch could not count them") from None
    return int(output.split()[-1])
