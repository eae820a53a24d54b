"""The soak's faults happen to these actors."""

import asyncio
import os
import zlib

import journal

from monarch.actor import Actor, concurrent_endpoint, context, endpoint, this_host

PRELOAD = ["driver"]


def take_note(path, sender, number, payload, checksum):
    me = context().actor_instance
    journal.record(path, me.name, me.rank.rank, sender, number)
    return me.rank.rank, number, zlib.crc32(payload) == checksum, payload


def abort():
    context().actor_instance.abort("on purpose")


class SyncWorker(Actor):
    @endpoint
    def note(self, *args):
        return take_note(*args)

    @endpoint
    def run(self, function, *args):
        return function(*args)


class AsyncWorker(Actor):
    @endpoint
    async def note(self, *args):
        reply = take_note(*args)
        await asyncio.sleep(0)
        return reply

    @endpoint
    async def run(self, function, *args):
        return function(*args)


class ConcurrentWorker(AsyncWorker):
    @concurrent_endpoint
    async def note(self, *args):
        reply = take_note(*args)
        await asyncio.sleep(0.002)
        return reply


WORKERS = SyncWorker, AsyncWorker, ConcurrentWorker


def spawn_procs(name, size, restart=None):
    return this_host().spawn_procs({"gpus": size}, name=name, preload=PRELOAD, restart=restart)


def spawn_owned(name, size, Worker):
    """For `run`: the actor that runs it owns the new meshes, and handles no failure of theirs."""
    return spawn_procs(name, size).spawn(name, Worker)


def exists(pid):
    return os.path.exists(f"/proc/{pid}")
