"""This module starts workers on this machine, and injects faults into them."""

import contextlib
import itertools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import resources
from checks import expect, until
from workers import exists

from monarch.actor import Actor, endpoint

SIZE = 12  # more than 8, so that some hosts can be relays
LONG_LIVED = 2  # these are never killed

_numbers = itertools.count()


def start_python(*arguments, **options):
    """It dies with this process, even if it is frozen."""
    command = ["setpriv", "--pdeathsig", "KILL", sys.executable, *arguments]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)


async def wait_for_family(pids, what):
    """Until these processes are gone. Those whose parents died first are ours to reap."""

    def are_gone():
        for pid in pids:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return not any(map(exists, pids))

    await until(are_gone, f"{what} to end: {pids}")


class Worker:
    def __init__(self, folder, is_tcp):
        self.is_tcp = is_tcp
        command = "-m", "monarch", "worker", "--address"
        if is_tcp:
            with socket.create_server(("127.0.0.1", 0)) as listener:
                self.address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
                fd = listener.fileno()
                self.process = start_python(*command, f"tcp://127.0.0.1:fd{fd}", pass_fds=[fd])
        else:
            self.address = f"ipc://{folder}/worker{next(_numbers)}"
            self.process = start_python(*command, self.address)
        self.pid = self.process.pid

    def is_ready(self):
        expect(self.process.poll() is None, f"the worker at {self.address} has exited")
        return resources.status(self.pid)["Name"] == "monarch-host"

    def family(self):
        return list(resources.descendants(self.pid))

    def is_idle(self):
        return not resources.read(self.pid, f"task/{self.pid}/children")


class Fleet:
    """The workers of one episode at a time. Every other one has a TCP port, and the rest a file."""

    def __init__(self, folder):
        self.folder = folder
        self.workers = [Worker(folder, place % 2 == 0) for place in range(SIZE)]
        self.long_lived = self.workers[:LONG_LIVED]

    async def rest(self):
        """Replaces the workers that were ended on purpose, and waits until all are idle."""
        for place, worker in enumerate(self.workers):
            if worker.process.returncode is not None:
                self.workers[place] = Worker(self.folder, worker.is_tcp)
        await until(lambda: all(w.is_ready() for w in self.workers), "the workers to start")
        await until(lambda: all(w.is_idle() for w in self.workers), "the workers to drop the job")

    async def close(self):
        for worker in self.workers:
            worker.process.terminate()
        await until(lambda: None not in self.statuses(), "the workers to exit")
        statuses = set(self.statuses())
        expect(statuses == {-signal.SIGTERM}, f"the workers exited with {statuses}")

    def statuses(self):
        return [worker.process.poll() for worker in self.workers]


class Relays(Actor):
    """In a proc of its own, so that its threads and sockets do not count as the controller's."""

    def __init__(self):
        sys.path.append(str(Path(__file__).resolve().parents[1] / "python/support"))
        self.relays = {}

    @endpoint
    def open(self, target):
        from hosts import Relay

        self.relays[target] = Relay(target)
        return self.relays[target].address

    @endpoint
    def reset(self, targets):
        for target in targets:
            self.relays[target].reset()

    @endpoint
    def close(self, targets):
        for target in targets:
            self.relays.pop(target).close()


class Visitor:
    """Another controller, which has a proc on each of these workers."""

    SCRIPT = """if True:
        import sys, time
        from monarch.actor import attach_to_workers
        from monarch.config import configure

        configure(liveness_timeout=sys.argv[1])
        procs = attach_to_workers(workers=sys.argv[2:]).spawn_procs()
        procs.initialized.get()
        print("ready", flush=True)
        time.sleep(3600)
    """

    def __init__(self, workers, liveness_timeout):
        addresses = [worker.address for worker in workers]
        self.process = start_python(
            "-c", self.SCRIPT, liveness_timeout, *addresses, stdout=subprocess.PIPE
        )

    async def arrive(self):
        with self.process.stdout as output:
            os.set_blocking(output.fileno(), False)
            await until(lambda: output.peek() or self.process.poll(), "another controller's procs")
        expect(self.process.poll() is None, "another controller could not use the workers")
