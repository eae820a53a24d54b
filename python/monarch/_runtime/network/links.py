"""This module has what a process needs to open links of its own to other hosts."""

import os
import ssl  # noqa: F401 - the runtime then shares Python's OpenSSL, and loads no older one first

from monarch._native import HOST_ADDRESS_VARIABLE
from monarch._runtime.network import key
from monarch._runtime.network.key import native_key
from monarch._runtime.process import Process

__all__ = ["host_address", "job_key", "native_key"]


def job_key(process: Process) -> key.Key:
    """Returns the key for links between the job's own procs.

    The controller makes it, and it reaches procs only over links that the workers' key secures.
    """
    return key.derive(process.setup.secret, "this job")


def host_address() -> str:
    """Returns the address at which the job reached this host, or "" on the controller's host."""
    return os.environ.get(HOST_ADDRESS_VARIABLE, "")
