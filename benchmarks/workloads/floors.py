"""The same work with no runtime at all: sockets, memcpy and bare interpreters."""

import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import processes
import sampling
import tasks
from sampling import Samples, check, time_calls

MESSAGE_BYTES_MAX = 4096
FRESH_STARTS = 2


@dataclass
class Record:
    step: int
    name: str = "loss"
    value: float = 0.25


def fork_echo() -> socket.socket:
    """Messages are small and go one at a time, so each `recv` returns one without framing."""
    near, far = socket.socketpair()
    if os.fork() == 0:
        near.close()
        while message := far.recv(MESSAGE_BYTES_MAX):
            far.send(pickle.dumps(pickle.loads(message)))
        os._exit(0)
    far.close()
    return near


def echo(peer: socket.socket, value: Any) -> Any:
    peer.send(pickle.dumps(value))
    return pickle.loads(peer.recv(MESSAGE_BYTES_MAX))


@contextmanager
def idle_interpreter() -> Iterator[int]:
    code = "import asyncio; loop = asyncio.new_event_loop(); print(flush=True); loop.run_forever()"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout is not None
            check(child.stdout.readline(), b"\n")
            yield child.pid
        finally:
            child.kill()


def small(**conditions: Any) -> Samples:
    peer = fork_echo()
    return time_calls(lambda i: echo(peer, i), **conditions)


def busy() -> Samples:
    return small(load=processes.busy_cores)


def spaced() -> Samples:
    return small(gap_s=tasks.GAP_S)


def record() -> Samples:
    peer = fork_echo()
    return time_calls(lambda i: echo(peer, Record(i)), Record)


def fan_out() -> Samples:
    peers = [fork_echo() for _ in range(tasks.PROCS)]

    def call(i: int) -> list[int]:
        message = pickle.dumps(i)
        for peer in peers:
            peer.send(message)
        return [pickle.loads(peer.recv(MESSAGE_BYTES_MAX)) for peer in peers]

    return time_calls(call, lambda i: [i] * tasks.PROCS)


def tensor() -> Samples:
    source, target = (memoryview(bytearray(b"x") * tasks.TENSOR_BYTES) for _ in range(2))

    def copy(i: int) -> int:
        source[-1] = i % 256
        target[:] = source
        return target[-1]

    return time_calls(copy, lambda i: i % 256)


def launch() -> Samples:
    return sampling.time_launches("-c", "import asyncio, time; print(time.monotonic())")


def start_together(count: int, code: str) -> float:
    """Seconds until `count` new interpreters have all run `code`. Their exit is not counted."""
    command = [sys.executable, "-uc", f"{code}; print(time.monotonic())"]
    start = time.monotonic()
    children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    outputs = [child.communicate()[0] for child in children]
    check([child.returncode for child in children], [0] * count)
    return max(map(float, outputs)) - start


def first_spawn(count: int) -> Samples:
    return sampling.repeat(lambda: start_together(count, "import time"))


later_spawn = first_spawn


def first_step() -> Samples:
    code = "import tasks, time; assert tasks.first_optimizer_step()"
    start_together(1, code)  # fills the page cache
    return [start_together(tasks.PROCS, code) for _ in range(FRESH_STARTS)]


def idle_cpu() -> Samples:
    with idle_interpreter() as pid:
        return processes.cpu_share(pid)


def idle_memory() -> Samples:
    with idle_interpreter() as pid:
        return processes.resident_bytes(pid)


if __name__ == "__main__":
    sampling.main(globals())
