"""One-sided reads on Monarch's API, and the bare system call between the same two buffers."""

import ctypes
import os
import time

import monarch.rdma
from monarch.actor import Actor, endpoint, this_host
from monarch.rdma import RDMABuffer

import sampling
import tasks
from sampling import Samples, check

PERIOD = 251  # a prime, so that a page or a chunk in the wrong place shows
STAMP_STRIDE = 4096


def pattern() -> bytearray:
    data = bytearray(range(PERIOD)) * (tasks.READ_BYTES // PERIOD + 1)
    del data[tasks.READ_BYTES :]
    return data


def address_of(data: bytearray) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(data))


def read_process(pid: int, address: int, target: bytearray) -> None:
    iovec = ctypes.c_size_t * 2
    local, remote = iovec(address_of(target), len(target)), iovec(address, len(target))
    one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.process_vm_readv(pid, local, one, remote, one, flags) != len(target):
        raise OSError(ctypes.get_errno(), "process_vm_readv failed")


class Owner(Actor):
    @endpoint
    def expose(self) -> tuple[RDMABuffer, int, int]:
        self.data = pattern()
        self.buffer = RDMABuffer(memoryview(self.data))
        return self.buffer, os.getpid(), address_of(self.data)


class Reader(Actor):
    @endpoint
    def measure(
        self, systems: list[str], buffer: RDMABuffer, pid: int, address: int
    ) -> dict[str, Samples]:
        if pid == os.getpid():
            raise AssertionError("the reader is the owner")
        expected, target = pattern(), bytearray(tasks.READ_BYTES)
        stamps = bytes([PERIOD]) * (tasks.READ_BYTES // STAMP_STRIDE)

        def once(system: str) -> Samples:
            target[::STAMP_STRIDE] = stamps  # so that a page that is not read again shows
            start = time.perf_counter()
            if system == "floor":
                read_process(pid, address, target)
            else:
                buffer.read_into(memoryview(target)).get()
            elapsed = time.perf_counter() - start
            check(target == expected, True)
            return [elapsed]

        samples = sampling.take_turns(systems, once)
        if "ours" in systems:
            check(list(monarch.rdma.stats().bytes_by_route), ["process_vm"])
        if "torchmonarch" in systems:
            check(monarch.rdma.get_rdma_backend(), "tcp")
        return samples


def read() -> dict[str, dict[str, Samples]]:
    owner = this_host().spawn_procs({"procs": 1}).spawn("owner", Owner)
    reader = this_host().spawn_procs({"procs": 1}).spawn("reader", Reader)
    systems = os.environ["BENCH_SYSTEM"].split("+")
    found = reader.measure.call_one(systems, *owner.expose.call_one().get()).get()
    return {system: {"read": samples} for system, samples in found.items()}


if __name__ == "__main__":
    sampling.main(globals())
