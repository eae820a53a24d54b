"""This module provides the shared memory for a shard, which a host cache owns and procs map."""

import mmap
import os
from typing import NamedTuple

from monarch._native import memory_file
from monarch.rdma._buffer import RDMABuffer


class MemoryAddress(NamedTuple):
    """This names a `ShardMemory` for the other processes of its host."""

    path: str
    inode: int  # tells it from a later file that has the same descriptor number
    size: int

    def mapped(self) -> mmap.mmap:
        try:
            with open(self.path, "r+b") as file:
                if os.fstat(file.fileno()).st_ino == self.inode:
                    return mmap.mmap(file.fileno(), self.size)
        except FileNotFoundError:
            pass
        raise RuntimeError("the store's proc on this host has ended")


class ShardMemory:
    """This is a memfd that holds one shard of one version."""

    def __init__(self, size: int) -> None:
        self._fd = memory_file()
        os.ftruncate(self._fd, size)
        path = f"/proc/{os.getpid()}/fd/{self._fd}"
        self.address = MemoryAddress(path, os.fstat(self._fd).st_ino, size)
        self.view = memoryview(mmap.mmap(self._fd, size))
        self._buffer: RDMABuffer | None = None

    def exposed(self) -> RDMABuffer:
        """Returns a buffer from which other hosts can read it."""
        if self._buffer is None:
            self._buffer = RDMABuffer(self.view.toreadonly())
        return self._buffer

    async def destroy(self) -> None:
        """Frees the pages, although idle procs may still map them."""
        if self._buffer:
            await self._buffer.drop()
        os.ftruncate(self._fd, 0)
        os.close(self._fd)
