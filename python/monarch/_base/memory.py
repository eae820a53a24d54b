"""This module has memory that the procs of one host share, and tells how much memory is free."""

import contextlib
import mmap
import os
from pathlib import Path
from typing import NamedTuple

from monarch._native import memory_file


class MemoryAddress(NamedTuple):
    """This names a `SharedMemory` for the other processes of its host."""

    path: str
    inode: int  # tells it from a later file that has the same descriptor number
    size: int

    def mapped(self, extra_flags: int = 0) -> mmap.mmap:
        with contextlib.suppress(FileNotFoundError), open(self.path, "r+b") as file:
            if os.fstat(file.fileno()).st_ino == self.inode:
                return mmap.mmap(file.fileno(), self.size, mmap.MAP_SHARED | extra_flags)
        raise RuntimeError("the store's proc on this host has ended")


class SharedMemory:
    """This is a memfd, which one proc owns and the others of its host may map."""

    def __init__(self, size: int) -> None:
        self._fd = memory_file()
        os.ftruncate(self._fd, size)
        path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self.address = MemoryAddress(path, os.fstat(self._fd).st_ino, size)
        self.view = memoryview(mmap.mmap(self._fd, size))

    def allocate_pages(self) -> None:
        os.posix_fallocate(self._fd, 0, self.address.size)

    def free(self) -> None:
        """Frees the pages, although idle procs may still map them."""
        os.ftruncate(self._fd, 0)
        os.close(self._fd)


def free_memory() -> int:
    """Returns the bytes that are available on this machine, within the limits of the cgroups."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) * 1024
    own = Path("/proc/self/cgroup").read_text().splitlines()[-1].split(":", 2)[2]
    group = Path("/sys/fs/cgroup" + own)
    for folder in (group, *group.parents):
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            limit = int((folder / "memory.max").read_text())
            free = min(free, limit - int(used["anon"]) - int(used["shmem"]))
    return max(free, 1)
