"""This module starts workers: the native processes that make a machine a host for controllers."""

import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from monarch import _native
from monarch._base import cpu_threads
from monarch._base.proc_variables import WORKER_VARIABLE
from monarch._base.say import say
from monarch._runtime import command, preemption

if TYPE_CHECKING:
    from subprocess import Popen

    from monarch._runtime.network.key import Key


def start(address: str, key: "Key", announce: bool = False) -> "tuple[Popen[bytes], str]":
    """Starts a worker that ends with this process. Returns it and the address to dial it at."""
    import subprocess

    with launch(address, key, announce) as (arguments, descriptors, advertised):
        arguments.append(str(os.getpid()))
        worker = subprocess.Popen(
            arguments, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
        )
    return worker, advertised


def wait_for(worker: "Popen[bytes]") -> tuple[int, bool]:
    """Waits for a worker, and passes a scheduler's signals on to it.

    Returns its exit status, and whether there was such a signal.
    """
    was_signalled = False

    def pass_on(number: int, frame: object) -> None:
        nonlocal was_signalled
        was_signalled = True
        worker.send_signal(number)

    caught = []
    if threading.current_thread() is threading.main_thread():
        caught = [each for each in preemption.SIGNALS if signal.getsignal(each) == signal.SIG_DFL]
    try:
        for number in caught:
            signal.signal(number, pass_on)
        worker.wait()
    finally:
        worker.send_signal(signal.SIGTERM)
        status = worker.wait()
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
    if status < 0:
        status = 128 - status
    return status, was_signalled


def become_worker(address: str, key: "Key") -> NoReturn:
    """Replaces this process with a worker, which leaves no interpreter running."""
    with launch(address, key, announce=True) as (arguments, descriptors, _):
        for descriptor in descriptors:
            os.set_inheritable(descriptor, True)
        os.execv(arguments[0], arguments)


@contextmanager
def launch(
    address: str, key: "Key", announce: bool = False, variables: Mapping[str, str] | None = None
) -> Iterator[tuple[list[str], list[int], str]]:
    """Yields a worker's command, the descriptors that it must inherit, and its address to dial."""
    from monarch._runtime.network.addresses import listen

    setup = gateway_setup(key, variables).encode()
    listener, advertised = listen(address)
    with listener, open(_native.memory_file(), "wb") as setup_file:
        setup_file.write(setup)
        setup_file.flush()
        if announce:
            line = f"listening on {advertised} with the key {key.fingerprint} ({key.origin})"
            say(line, prefix="monarch worker")
        descriptors = [listener.fileno(), setup_file.fileno()]
        yield [command.HOST_PROGRAM, "worker", *map(str, descriptors)], descriptors, advertised


def gateway_setup(
    worker_key: "Key | None", variables: Mapping[str, str] | None = None
) -> _native.GatewaySetup:
    """Says how this machine starts a proc for another. The controller's gateway has no key."""
    from monarch._runtime.network.key import native_key

    directory = command.working_directory()
    environment = {**cpu_threads.users_environment(), **(variables or {})}
    if worker_key:
        environment[WORKER_VARIABLE] = os.fsdecode(directory)
    return _native.GatewaySetup(
        f"Python {sys.version_info.major}.{sys.version_info.minor}",
        command.to_native(command.default_bootstrap_cmd(), environment, directory, {}, False),
        native_key(worker_key) if worker_key else None,
    )
