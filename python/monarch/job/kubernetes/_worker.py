"""A pod runs this program, which becomes a worker on MONARCH_PORT, for IPv4 and IPv6 alike."""

import os
import sys

from monarch._base import sockets
from monarch._runtime import worker_process
from monarch._runtime.network import key

if __name__ == "__main__":
    # A port-forward arrives on loopback, so the pod's own address would not do.
    address = f"tcp://{sockets.wildcard_host()}:{os.environ['MONARCH_PORT']}"
    try:
        worker_process.become_worker(address, key.load(None))
    except (OSError, ValueError) as error:
        sys.exit(f"monarch worker: {error}")
