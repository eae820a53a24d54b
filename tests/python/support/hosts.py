"""Tests of several hosts use these workers, and this unreliable network on loopback."""

import contextlib
import ipaddress
import os
import re
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

from monarch.actor import Actor, attach_to_workers, endpoint
from monarch.config import configured

#: For PYTHONPATH, so that other processes can unpickle what the tests and their helpers define.
TESTS_PATH = ":".join(
    sorted({str(each.parent) for each in Path(__file__).parents[1].glob("*/*.py")})
)
PATIENCE_S = 60  # Only a broken test waits this long.
SLACK_S = 2  # added to each promised time, for a busy machine
ANY_PORT = "tcp://127.0.0.1:0"
CHUNK_BYTES = 64 << 10
POLL_INTERVAL_S = 0.02  # how soon a relay's threads notice `reset` and `heal`

# The start of a script, indented as the text of one is in a test.
PREAMBLE = """
        import os, sys
        from monarch.actor import *

        class Probe(Actor):
            @endpoint
            def run(self, function, *args):
                return function(*args)
"""


class Probe(Actor):
    """This actor runs any function. Here, its procs need not import pytest."""

    def __init__(self):
        self.seen = []

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def note(self, number, payload=b""):
        self.seen.append(number)

    @endpoint
    def numbers(self):
        return self.seen


def run_on(probes, function, *args):
    """Returns the function's result on each member."""
    return probes.run.call(function, *args).get(timeout=PATIENCE_S).values()


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.005)


class Worker:
    """`monarch worker`, or else the Python `source`, which must announce an address likewise."""

    def __init__(self, folder, address=ANY_PORT, *args, source=None, env=None, **options):
        self.folder = folder
        command = ["-c", source] if source else ["-m", "monarch", "worker", "--address", address]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *command, *args],
                env=os.environ | (env or {}),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        self.pid = self.process.pid

    log = property(lambda self: (self.folder / "log").read_text())
    port = property(lambda self: port_of(self.address))

    @property
    def address(self):
        """Waits until it listens."""
        deadline = time.monotonic() + PATIENCE_S
        while not (found := re.search(r"listening on (\S+) with", self.log)):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(0.005)
        return found[1]

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.wait()

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def close(self):
        self.resume()
        self.process.terminate()
        try:
            self.process.wait(15)
        finally:
            self.kill()


class Cluster:
    """Makes workers, relays and host meshes. `close` ends them, the meshes first."""

    def __init__(self, folder):
        self._folder = folder
        self._workers, self._relays, self._meshes = [], [], []

    def worker(self, *args, **options):
        folder = self._folder / f"worker{len(self._workers)}"
        folder.mkdir()
        self._workers.append(Worker(folder, *args, **options))
        return self._workers[-1]

    def workers(self, count, *args, **options):
        return [self.worker(*args, **options) for _ in range(count)]

    def relay(self, target, **options):
        self._relays.append(Relay(getattr(target, "address", target), **options))
        return self._relays[-1]

    def attach(self, workers, spares=(), liveness_s=10, **options):
        """Takes workers, relays and addresses."""
        workers, spares = ([getattr(e, "address", e) for e in each] for each in (workers, spares))
        with configured(liveness_timeout=f"{liveness_s}s"):
            self._meshes.append(attach_to_workers(workers=workers, spares=spares, **options))
        return self._meshes[-1]

    def probes(self, workers, per_host=None, restart=None, **options):
        """Spawns a `Probe` in each proc of a new mesh, and waits until all of them answer."""
        hosts = self.attach(workers, **options)
        hosts.initialized.get(timeout=PATIENCE_S)
        probes = hosts.spawn_procs(per_host, name="pool", restart=restart).spawn("probes", Probe)
        probes.numbers.call().get(timeout=PATIENCE_S)
        return probes

    def close(self):
        with contextlib.ExitStack() as stack:
            for each in self._workers + self._relays:
                stack.callback(each.close)
            for worker in self._workers:
                worker.resume()
            for relay in self._relays:
                relay.heal()
                relay.bytes_per_s = None
            for mesh in self._meshes:
                stack.callback(_stop, mesh)


def _stop(hosts):
    try:
        stopping = hosts.stop()
    except RuntimeError:  # the test has ended it
        return
    stopping.exception(timeout=30)


def port_of(address):
    return int(address.rpartition(":")[2])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def status(pid, field):
    """Returns a field of /proc/PID/status, or None if the process has gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return re.search(rf"^{field}:\s*(\S+)", Path(f"/proc/{pid}/status").read_text(), re.M)[1]


def is_alive(pid):
    return status(pid, "State") not in (None, "Z", "X")


def ancestors(pid):
    parent = int(status(pid, "PPid") or 0)
    return [parent, *ancestors(parent)] if parent else []


def descendants(pid):
    everyone = map(int, filter(str.isdecimal, os.listdir("/proc")))
    return [other for other in everyone if pid in ancestors(other) and is_alive(other)]


def homes(probes, workers):
    """Returns for each member the index of the worker that its proc descends from, or None."""
    lines = [ancestors(pid) for pid in run_on(probes, os.getpid)]
    return [next((i for i, w in enumerate(workers) if w.pid in line), None) for line in lines]


def listeners(*pids):
    """Returns the (host, port) of each TCP socket at which these processes listen."""
    return [near for state, near, _ in _tcp_sockets(pids) if state == "0A"]


def peers(*pids):
    """Returns the (host, port) at the far end of each TCP connection of these processes."""
    return [far for state, _, far in _tcp_sockets(pids) if state == "01"]


def _tcp_sockets(pids):
    held = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    held.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    tables = [table.read_text().splitlines()[1:] for table in Path("/proc/net").glob("tcp*")]
    rows = {f"socket:[{line.split()[9]}]": line.split() for table in tables for line in table}
    return [(r[3], _socket_end(r[1]), _socket_end(r[2])) for k, r in rows.items() if k in held]


def _socket_end(text):
    host, port = text.split(":")
    words = (int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", host))
    return str(ipaddress.ip_address(b"".join(words))), int(port, 16)


class Relay:
    """Forwards connections from `address` to `target`, both "tcp://host:port". Any thread.

    `bytes_per_s` limits each direction of each connection, and may be changed at any time.
    `bytes_forwarded` counts both directions, and `connections` all that have reached the target.
    While the target does not listen, connections are accepted and then reset.
    `new_connections` can be set to "refused", which does the same, or to "ignored".
    """

    def __init__(self, target, bytes_per_s=None, port=0):
        self.redirect(target)
        self._listener = socket.create_server(("127.0.0.1", port), backlog=1024)
        self._lock = threading.Lock()
        self._links = []  # of (its thread, the event that resets it)
        self._is_whole = threading.Event()
        self._is_whole.set()
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_per_s = bytes_per_s
        self.bytes_forwarded = 0
        self.connections = 0
        self.new_connections = "forwarded"
        self._acceptor = _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        if self._listener.fileno() == -1:
            return
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.reset()

    def redirect(self, target):
        """Changes where new connections go."""
        host, _, port = target.removeprefix("tcp://").rpartition(":")
        self._target = (host.strip("[]"), int(port))

    def reset(self, keep=0):
        """Sends RST to both ends of all but the `keep` oldest. Bytes on their way are lost."""
        with self._lock:
            links, self._links = self._links[keep:], self._links[:keep]
        for _, ended in links:
            ended.set()
        for thread, _ in links:
            thread.join()

    def cut(self):
        """Lets no byte, close or new connection through until `heal`, and tells neither end."""
        self._is_whole.clear()

    def heal(self):
        """What was held back arrives, as it would once TCP had sent it again."""
        self._is_whole.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, ended = self._listener.accept()[0], threading.Event()
                with self._lock:
                    self._links.append((_start(self._serve, near, ended), ended))

    def _serve(self, near, ended):
        with near, contextlib.suppress(OSError):
            _close_with_reset(near, True)
            self._wait_until_whole(ended)
            if self.new_connections == "ignored":
                ended.wait()
            if self.new_connections != "forwarded":
                return
            with socket.create_connection(self._target) as far:
                _close_with_reset(far, True)
                with self._lock:
                    self.connections += 1
                for end in (near, far):
                    end.setblocking(False)
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                backward = _start(self._pump, far, near, ended)
                self._pump(near, far, ended)
                backward.join()
                for end in (near, far):
                    _close_with_reset(end, ended.is_set())

    def _pump(self, source, sink, ended):
        due = time.monotonic()
        try:
            while True:
                self._wait_for(source, select.POLLIN, ended)
                chunk = source.recv(CHUNK_BYTES)
                if not chunk:
                    return sink.shutdown(socket.SHUT_WR)
                if rate := self.bytes_per_s:
                    # The slack makes up for oversleeping.
                    due = max(due, time.monotonic() - POLL_INTERVAL_S) + len(chunk) / rate
                    ended.wait(due - time.monotonic())
                with self._lock:
                    self.bytes_forwarded += len(chunk)
                while chunk:
                    self._wait_for(sink, select.POLLOUT, ended)
                    chunk = chunk[sink.send(chunk) :]
        except OSError:
            ended.set()

    def _wait_for(self, end, event, ended):
        poller = select.poll()
        poller.register(end, event)
        while not ended.is_set() and not poller.poll(POLL_INTERVAL_S * 1000):
            pass
        self._wait_until_whole(ended)

    def _wait_until_whole(self, ended):
        while not ended.is_set():
            if self._is_whole.wait(POLL_INTERVAL_S):
                return
        raise ConnectionResetError


def _start(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


def _close_with_reset(end, is_reset):
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
