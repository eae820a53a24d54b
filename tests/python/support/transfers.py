"""An actor that owns and uses buffers, and pairs of them that are joined by each route."""

import ctypes
import ctypes.util
import errno
import os
import platform
import random
import struct

from fake_gpu import missing
from hosts import PATIENCE_S

from monarch import rdma
from monarch.actor import Actor, endpoint
from monarch.config import configure

UCX = {
    "ucx over tcp": {"UCX_TLS": "tcp"},
    "ucx over cma": {"UCX_TLS": "tcp,cma", "UCX_CMA_MEMORY_INVALIDATE": "y"},
}
SYSTEM_CALLS = {
    "x86_64": {"connect": 42, "process_vm_readv": 310, "process_vm_writev": 311, "seccomp": 317},
    "aarch64": {"connect": 203, "process_vm_readv": 270, "process_vm_writev": 271, "seccomp": 277},
}[platform.machine()]


def noise(size, seed=0):
    return bytearray(random.Random(seed).randbytes(size))


def forbid(*names):
    """In every thread of this process, as a container's seccomp profile does."""
    load, equals, give, refuse, allow = 0x20, 0x15, 0x06, 0x50000 | errno.EPERM, 0x7FFF0000
    steps = [(load, 0, 0, 0)]
    for name in names:
        steps += [(equals, 0, 1, SYSTEM_CALLS[name]), (give, 0, 0, refuse)]
    steps.append((give, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, no_new_privileges, filter_mode, all_threads = ctypes.CDLL(None), 38, 1, 1
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.syscall(SYSTEM_CALLS["seccomp"], filter_mode, all_threads, program) == 0


def force_ucx(route):
    os.environ.update(UCX[route], UCX_NET_DEVICES="lo")
    configure(rdma_force_ucx=True)


class Holder(Actor):
    @endpoint
    def run(self, function, *args):
        """The function gets this actor, to keep things in."""
        return function(self, *args)


class End:
    def __init__(self, holder):
        self._holder = holder
        self.pid = self(lambda _: os.getpid())

    def start(self, function, *args):
        return self._holder.run.call_one(function, *args)

    def __call__(self, function, *args):
        return self.start(function, *args).get(timeout=PATIENCE_S)

    def expose(self, size, seed=0):
        def expose(own):
            own.data = noise(size, seed)
            return rdma.RDMABuffer(own.data)

        return self(expose)

    def read(self, buffer, size=None, **options):
        def read(_):
            data = bytearray(buffer.size() if size is None else size)
            buffer.read_into(data, **options).get()
            return data

        return self(read)

    def write(self, buffer, data, **options):
        self(lambda _: buffer.write_from(data, **options).get())

    data = property(lambda self: self(lambda own: own.data))
    stats = property(lambda self: self(lambda _: rdma.stats()))


def spawn_end(hosts, host=0, **options):
    procs = hosts.slice(hosts=host).spawn_procs(**options)
    return End(procs.spawn("holder", Holder))


def spawn_pair(hosts, route):
    """The owner and the user, in new procs on a mesh of two hosts."""
    if route in UCX and not ctypes.util.find_library("ucp"):
        raise missing("no UCX: install libucx0")
    owner = spawn_end(hosts)
    if route == "copy":
        return owner, owner
    user = spawn_end(hosts, int(route in ("tls", "relay", "ucx over tcp")))
    if route == "shared_memory":
        user(lambda _: forbid("process_vm_readv", "process_vm_writev"))
    if route == "relay":
        user(lambda _: forbid("connect"))
    if route in UCX:
        for end in (owner, user):
            end(lambda _: force_ucx(route))
    return owner, user
