"""This module reads from /proc what processes hold, to find leaks."""

import contextlib
import ctypes
import gc
import os
import sys

from monarch._inspection.client.job_client import JobClient
from monarch._native import CONTROLLER_MESH, Inspect, Topic
from monarch._runtime import process

PR_SET_CHILD_SUBREAPER = 36
M_TRIM_THRESHOLD = -1
SEGMENT = "memfd:monarch-segment"

#: What may be added after the warm-up. `heap` (KiB) and `objects` are what is in use. `resident`
#: (KiB) is coarser: it includes what malloc keeps of freed payloads, which swings by a few MiB.
SLACK = {
    "resident": 8192,
    "heap": 256,
    "objects": 2000,
    "threads": 0,
    "descriptors": 0,
    "mappings": 16,
    "segments": 0,
}
#: The runtime remembers why the latest procs and actors ended, in tables of this size.
TOMBSTONES_MAX = 4096
TOMBSTONES_KIB_PER_RANK = 1
#: An agent keeps the last events and output of this many procs that have ended.
RECORDS_MAX = 256


class Mallinfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


libc = ctypes.CDLL(None)
libc.mallinfo2.restype = Mallinfo
# By default this rises with the payloads, and then `malloc_trim` leaves them in threads' arenas.
libc.mallopt(M_TRIM_THRESHOLD, 128 << 10)


def adopt_orphans():
    """From now on no descendant can hide from `descendants` by losing its parent."""
    if libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) != 0:
        raise OSError("cannot become a subreaper")


def read(pid, name):
    with open(f"/proc/{pid}/{name}") as file:  # pathlib would intern each pid, and grow the heap
        return file.read()


def status(pid):
    lines = read(pid, "status").splitlines()
    return {key: text.strip() for key, _, text in (line.partition(":") for line in lines)}


def parent(pid):
    return int(status(pid)["PPid"])


def descendants(root=None):
    """Their names by pid, parents first. The root is this process by default."""
    everyone = {}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            everyone[int(pid)] = status(pid)
    family = [root or os.getpid()]
    for parent in family:
        family += [pid for pid, fields in everyone.items() if int(fields["PPid"]) == parent]
    return {pid: everyone[pid]["Name"] for pid in family[1:]}


def is_gateway(pid):
    with contextlib.suppress(OSError):
        return read(pid, "cmdline").endswith("monarch-host\0gateway\0")


def usage(pid):
    """Pooled segments come and go with the traffic, so they are counted apart."""
    fields, files = status(pid), []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            files.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    mappings = read(pid, "maps").splitlines()
    resident = int(fields["RssAnon"].split()[0])
    return {
        "resident": resident,
        "heap": 0,  # it cannot be seen from outside
        "objects": 0,
        "threads": int(fields["Threads"]),
        "descriptors": sum(SEGMENT not in file for file in files),
        "mappings": sum(SEGMENT not in mapping for mapping in mappings),
        "segments": sum(SEGMENT in each for each in files + mappings),
    }


def agent_usage(pid):
    """The agent of this controller tells how much of its heap is in use."""
    job = JobClient.own(process.current().runtime)
    survey = job.survey(Inspect(Topic.HOST, CONTROLLER_MESH), only_host=0)
    heap_bytes = survey.hosts[0].agent_answer["heap_bytes"]
    assert heap_bytes, "the agent was built with a glibc that does not tell"
    return usage(pid) | {"heap": heap_bytes >> 10}


def own_usage():
    sys._clear_type_cache()  # it keeps up to 4,096 names alive
    gc.collect()
    libc.malloc_trim(0)
    heap = libc.mallinfo2()
    in_use = {"heap": (heap.uordblks + heap.hblkhd) >> 10, "objects": sys.getallocatedblocks()}
    return usage(os.getpid()) | in_use


def growth(before, after, ranks_before, ranks_after):
    """What has grown by more than it may, given how many ranks had ended at each moment."""
    tombstones = min(ranks_after, TOMBSTONES_MAX) - min(ranks_before, TOMBSTONES_MAX)
    added_kib = tombstones * TOMBSTONES_KIB_PER_RANK
    slack = SLACK | {kind: SLACK[kind] + added_kib for kind in ("resident", "heap")}
    return [
        f"{name}: {kind} from {before[name][kind]} to {amount}"
        for name, amounts in after.items()
        for kind, amount in amounts.items()
        if amount > before[name][kind] + slack[kind]
    ]
