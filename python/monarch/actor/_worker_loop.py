"""These public functions run workers, the native processes that make a machine a host."""

import os
import sys
import threading
from typing import NoReturn

from monarch._runtime import worker_process
from monarch.actor._host_mesh import HostMesh
from monarch.actor._workers import Address, PrivateKey, attach_with_key, check_ca


def run_worker_loop_forever(
    *, private_key: PrivateKey = None, ca: object = None, address: str
) -> NoReturn:
    """Makes this machine a host for every controller that has the key.

    It raises SystemExit when one of them calls `HostMesh.shutdown()`.
    """
    from monarch._runtime.network import key

    check_ca(ca)
    worker, _ = worker_process.start(address, key.load(private_key), announce=True)
    status, _ = worker_process.wait_for(worker)
    sys.exit(status)


def hosts_from_config(name: str) -> HostMesh:
    """Starts two workers on this machine, which end with the controller. `name` is ignored."""
    from monarch._runtime.network import key

    secret = key.load(os.urandom(32).hex().encode())
    addresses: list[Address] = []
    for _ in range(2):
        socket_address = f"ipc://@monarch-worker-{os.urandom(8).hex()}"
        worker, address = worker_process.start(socket_address, secret)
        threading.Thread(target=worker.wait, name="monarch-worker", daemon=True).start()
        addresses.append(address)
    return attach_with_key(addresses, [], secret)
