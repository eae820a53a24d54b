"""How a node reaches the conductor: by running it, or over TLS with the key of MONARCH_KEY_FILE."""

import asyncio
import contextlib
import errno
import importlib.util
import json
import os
import socket
from collections.abc import Callable

from monarch._launch.console import say
from monarch._launch.rendezvous import HOST, Conductor, Message, Timer
from monarch._native import Intercom, News
from monarch._settings import store
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.loopback import LOOPBACK
from monarch._torchrun.options import Options, RendezvousOptions

_DIAL_TIMEOUT_S = 10
_REDIAL_S_MIN, _REDIAL_S_MAX = 0.02, 1.0
_PATIENCE_S = 5  # before a node says what it is waiting for
_PARTING_TIMEOUT_S = 2  # for the other nodes to read the last word and hang up
_KEY_ADVICE = "Copy one key file to every node, or set MONARCH_KEY_FILE"

Hear = Callable[[Message], None]


def meet(options: Options, hear: Hear) -> "Host | Guest":
    meeting = options.rendezvous
    if meeting.node_rank is not None:
        return Host(options, hear) if meeting.node_rank == 0 else Guest(meeting, hear)
    if meeting.nodes_max == 1:
        return Host(options, hear)
    if meeting.is_host or (meeting.is_host is None and _is_this_machine(meeting.host)):
        try:
            return Host(options, hear)
        except _PortTaken:  # by another node on this machine, unless dialling shows otherwise
            if meeting.is_host:
                raise
    return Guest(meeting, hear)


class _PortTaken(LaunchError):
    pass


def listen(host: str, port: int) -> socket.socket:
    """On loopback if `host` names that. A host name may have other addresses elsewhere."""
    host = LOOPBACK if host == "localhost" else host
    is_loopback = host == "::1" or (host.startswith("127.") and host.replace(".", "").isdecimal())
    both = not is_loopback and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (host if is_loopback else "", port),
            family=socket.AF_INET6 if both or host == "::1" else socket.AF_INET,
            backlog=65535,  # the kernel lowers it to net.core.somaxconn
            dualstack_ipv6=both,
        )
    except OSError as error:
        kind = _PortTaken if error.errno == errno.EADDRINUSE else LaunchError
        raise kind(
            f"cannot listen on port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another with --master-port or --rdzv-endpoint"
        ) from None


def _is_this_machine(host: str) -> bool:
    with contextlib.suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return True
    # In Kubernetes a pod's own full name resolves only some time after the pod has started.
    return host.partition(".")[0] == socket.gethostname().partition(".")[0]


def _open_intercom(on_news: Callable[[News, int, str], None]) -> tuple[Intercom, str]:
    """Also gives the key's description."""
    from monarch._runtime.network import key as _key
    from monarch._runtime.network import links

    try:
        key = _key.load(None)
    except (OSError, ValueError) as error:
        raise LaunchError(getattr(error, "strerror", None) or str(error)) from None
    intercom = Intercom(links.native_key(key), store.effective()["liveness_timeout"])

    def read() -> None:
        for news in intercom.take_news():
            on_news(*news)

    asyncio.get_running_loop().add_reader(intercom.fileno(), read)
    return intercom, f"{key.fingerprint} from {key.origin}"


class Host:
    """Node 0's way to its own conductor, and that conductor's `Venue`."""

    def __init__(self, options: Options, hear: Hear) -> None:
        meeting = self._meeting = options.rendezvous
        self._loop, self._hear = asyncio.get_running_loop(), hear
        self._conductor = Conductor(options, self)
        self._is_static = meeting.node_rank is not None
        self._door = None if meeting.listener is None else socket.socket(fileno=meeting.listener)
        self._store: socket.socket | None = None
        self._lines: set[int] = set()
        self._hung_up = asyncio.Event()
        self._intercom: Intercom | None = None
        self._is_open = False
        if meeting.nodes_max > 1:
            self._bound()
            self._intercom, _ = _open_intercom(self._on_news)

    def tell(self, message: Message) -> None:
        self._loop.call_soon(self._conductor.hear, HOST, message)

    def take_store_listener(self) -> socket.socket | None:
        listener, self._store = self._store, None
        return listener

    async def part(self) -> None:
        if self._lines:
            self._hung_up.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._hung_up.wait(), _PARTING_TIMEOUT_S)

    def send(self, node: int, message: Message) -> None:
        if node == HOST:
            self._loop.call_soon(self._hear, message)
        elif self._intercom:
            self._intercom.send(node, json.dumps(message))

    def call_later(self, delay_s: float, action: Callable[[], None]) -> Timer:
        return self._loop.call_later(delay_s, action)

    def open_door(self) -> None:
        if self._intercom and not self._is_open:
            self._hear({"kind": "end_store", "why": ""})  # it may be listening on this socket
            self._intercom.open_door(self._bound().fileno())
            self._is_open = True

    def reserve_store(self) -> tuple[str, int, bool]:
        """The port stays bound from here on, so nobody else can take it."""
        meeting = self._meeting
        self._hear({"kind": "end_store", "why": ""})
        if self._is_static:
            if self._intercom:
                self._intercom.close_door()
            address, self._store, self._is_open = meeting.host, self._bound().dup(), False
        else:
            address = meeting.local_address or (meeting.host if self._intercom else LOOPBACK)
            self._store = listen(address, 0)
        port = self._store.getsockname()[1]
        if importlib.util.find_spec("torch"):
            return address, port, True
        # The ranks may have a torch of their own, and then rank 0 binds the port.
        self._store.close()
        self._store = None
        if self._is_static:
            self._bound().close()
            self._door = None
        return address, port, False

    def _bound(self) -> socket.socket:
        self._door = self._door or listen(self._meeting.host, self._meeting.port)
        return self._door

    def _on_news(self, news: News, line: int, text: str) -> None:
        if news == News.COMPLAINT:
            cause, has_advice, _ = text.partition(": copy ")  # which is worded for workers
            say(f"{cause}. {_KEY_ADVICE}" if has_advice else text)
        elif news == News.OPENED:
            self._lines.add(line)
        elif news == News.MESSAGE:
            self._conductor.hear(line, json.loads(text))
        else:
            self._lines.discard(line)
            self._conductor.lose(line, text)
            if not self._lines:
                self._hung_up.set()


class Guest:
    """Any other node's."""

    def __init__(self, meeting: RendezvousOptions, hear: Hear) -> None:
        self._loop, self._meeting, self._hear = asyncio.get_running_loop(), meeting, hear
        self._intercom, self._key = _open_intercom(self._on_news)
        self._began, self._pause_s, self._shown = self._loop.time(), _REDIAL_S_MIN, ""
        self._card: Message = {}
        self._line: int | None = None

    def tell(self, message: Message) -> None:
        if message["kind"] == "join":
            self._card = message
            self._dial()
        elif self._line is not None:
            self._intercom.send(self._line, json.dumps(message))
        elif message["kind"] == "leaving":
            self._end(message["why"])

    def take_store_listener(self) -> None:
        return None

    async def part(self) -> None:
        pass

    def _dial(self) -> None:
        self._intercom.dial(f"tcp://{self._meeting.endpoint}", _DIAL_TIMEOUT_S)

    def _end(self, why: str) -> None:
        self._hear({"kind": "end", "status": 1, "why": why})

    def _on_news(self, news: News, line: int, text: str) -> None:
        where, waited_s = f"node 0 at {self._meeting.endpoint}", self._loop.time() - self._began
        if news == News.OPENED:
            self._line = line
            self._intercom.send(line, json.dumps(self._card))
        elif news == News.MESSAGE:
            self._hear(json.loads(text))
        elif news == News.WRONG_KEY:
            self._end(f"{where} has another key than ours, {self._key}. {_KEY_ADVICE}")
        elif self._line is not None:
            self._end(f"lost {where}: {text}")
        elif waited_s > self._meeting.timeout_s:
            limit = f"{self._meeting.timeout_s:g} s (see --rdzv-conf join_timeout)"
            self._end(f"could not reach {where} within {limit}: {text}")
        else:
            if waited_s > _PATIENCE_S and text != self._shown:
                say(f"waiting for {where}: {text}")
                self._shown = text
            self._loop.call_later(self._pause_s, self._dial)
            self._pause_s = min(1.3 * self._pause_s, _REDIAL_S_MAX)
