"""Starts workers, which are native processes."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from monarch._native import memory_file
from monarch._runtime import command as _command
from monarch._runtime.preemption import SIGNALS
from monarch.actor._host_mesh import HostMesh
from monarch.actor._workers import PrivateKey, attach_with_key, check_ca

if TYPE_CHECKING:
    from subprocess import Popen

    from monarch._runtime.network.key import Key


def run_worker_loop_forever(
    *, private_key: PrivateKey = None, ca: object = None, address: str
) -> NoReturn:
    """Makes this machine a host for every controller that has the key.

    It raises SystemExit when one of them calls `HostMesh.shutdown()`.
    """
    from monarch._runtime.network import key as _key

    check_ca(ca)
    worker, _ = start(address, _key.load(private_key), announce=True)
    sys.exit(wait_for(worker)[0])


def wait_for(worker: "Popen[bytes]") -> tuple[int, bool]:
    """Passes a scheduler's signals on to it. Gives its status, and whether there was a signal."""
    heard: list[int] = []

    def pass_on(number: int, frame: object) -> None:
        heard.append(number)
        worker.send_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    free = [n for n in SIGNALS if is_main and signal.getsignal(n) == signal.SIG_DFL]
    try:
        for number in free:
            signal.signal(number, pass_on)
        worker.wait()
    finally:
        worker.send_signal(signal.SIGTERM)
        status = worker.wait()
        for number in free:
            signal.signal(number, signal.SIG_DFL)
    return status if status >= 0 else 128 - status, bool(heard)


def become_worker(address: str, key: "Key") -> NoReturn:
    """The same in place of this process, which leaves no interpreter running."""
    with launch(address, key, announce=True) as (command, descriptors, _):
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        os.execv(command[0], command)


def hosts_from_config(name: str) -> HostMesh:
    """Two workers on this machine, which end with the controller. `name` makes no difference."""
    from monarch._runtime.network import key as _key

    key = _key.load(os.urandom(32).hex().encode())
    started = [start(f"ipc://@monarch-worker-{os.urandom(8).hex()}", key) for _ in range(2)]
    for worker, _ in started:
        threading.Thread(target=worker.wait, name="monarch-worker", daemon=True).start()
    return attach_with_key([address for _, address in started], [], key)


def start(address: str, key: "Key", announce: bool = False) -> "tuple[Popen[bytes], str]":
    import subprocess

    with launch(address, key, announce) as (command, descriptors, advertised):
        command.append(str(os.getpid()))
        worker = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
        )
    return worker, advertised


@contextmanager
def launch(
    address: str, key: "Key", announce: bool = False, variables: Mapping[str, str] | None = None
) -> Iterator[tuple[list[str], list[int], str]]:
    """The command, the descriptors that it needs, and the address at which to dial it."""
    from monarch._runtime.network.addresses import listen

    setup = _command.gateway_setup(key, variables).encode()
    listener, advertised = listen(address)
    with listener, open(memory_file(), "wb") as setup_file:
        setup_file.write(setup)
        setup_file.flush()
        if announce:
            line = f"listening on {advertised} with the key {key.fingerprint} ({key.origin})"
            print(f"monarch worker: {line}", file=sys.stderr, flush=True)
        descriptors = [listener.fileno(), setup_file.fileno()]
        yield [_command.HOST_PROGRAM, "worker", *map(str, descriptors)], descriptors, advertised
