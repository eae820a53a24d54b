"""This module tells whether ranks share a loopback interface, so that they can meet on it."""

import os
import socket

LOOPBACK = "127.0.0.1"


def interface_id() -> str:
    """Returns a text that is equal in two processes if they have the same loopback interface."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot_id:
            return boot_id.read() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()
