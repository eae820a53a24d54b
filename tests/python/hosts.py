"""A bad network on loopback, for tests of several hosts."""

import contextlib
import select
import socket
import struct
import threading
import time

CHUNK_BYTES = 64 << 10
POLL_INTERVAL_S = 0.02  # how soon a relay's threads notice `reset` and `heal`


class Relay:
    """Forwards connections from `address` to `target`, both "tcp://host:port". Any thread.

    `bytes_per_s` limits each direction of each connection, and may be changed at any time.
    `bytes_forwarded` counts both directions, and `connections` all that have reached the target.
    While the target does not listen, connections are accepted and then reset.
    """

    def __init__(self, target, bytes_per_s=None):
        host, _, port = target.removeprefix("tcp://").rpartition(":")
        self._target = (host.strip("[]"), int(port))
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._lock = threading.Lock()
        self._links = []  # of (its thread, the event that resets it)
        self._is_whole = threading.Event()
        self._is_whole.set()
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.bytes_per_s = bytes_per_s
        self.bytes_forwarded = 0
        self.connections = 0
        self._acceptor = _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.reset()

    def reset(self):
        """Sends RST to both ends of every connection. Bytes on their way are lost."""
        with self._lock:
            links, self._links = self._links, []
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
