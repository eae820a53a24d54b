"""The program of a pod: a worker on MONARCH_PORT, for IPv4 and IPv6 clusters alike."""

import os
import socket
import sys

from monarch._runtime.network import key
from monarch.actor import _worker_loop

if __name__ == "__main__":
    # A port-forward arrives on loopback, so the pod's own address would not do.
    everywhere = "[::]" if socket.has_dualstack_ipv6() else "0.0.0.0"
    address = f"tcp://{everywhere}:{os.environ['MONARCH_PORT']}"
    try:
        _worker_loop.become_worker(address, key.load(None))
    except (OSError, ValueError) as error:
        sys.exit(f"monarch worker: {error}")
