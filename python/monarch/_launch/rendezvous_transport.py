"""This module connects a node to the rendezvous coordinator.

Node 0 is the `RendezvousServer`, and runs the coordinator. Every other node is a
`RendezvousClient`, and reaches it over TLS with the key of MONARCH_KEY_FILE.
"""

import asyncio
import contextlib
import errno
import importlib.util
import os
import socket
from collections.abc import Callable

from monarch._base import sockets
from monarch._launch import rendezvous_messages as messages
from monarch._launch.console import say
from monarch._launch.rendezvous import OWN_NODE, RendezvousCoordinator, StoreAddress, Timer
from monarch._launch.rendezvous_messages import Exit, JoinRequest, Leaving, NodeCommand, Report
from monarch._native import ControlChannel, ControlEvent
from monarch._settings import store
from monarch._torchrun.errors import LaunchError
from monarch._torchrun.loopback import LOOPBACK
from monarch._torchrun.options import LaunchOptions, RendezvousOptions

_DIAL_TIMEOUT_S = 10
_REDIAL_S_MIN, _REDIAL_S_MAX = 0.02, 1.0
_QUIET_WAIT_S = 5  # before a node says what it is waiting for
_CLOSE_TIMEOUT_S = 2  # for the other nodes to read their `Exit` and disconnect
_KEY_ADVICE = "Copy one key file to every node, or set MONARCH_KEY_FILE"

OnCommand = Callable[[NodeCommand], None]


class _PortTaken(LaunchError):
    """Another socket listens on the port, which may be that of another node on this machine."""


def connect(
    options: LaunchOptions, on_command: OnCommand, stop_store: Callable[[], None]
) -> "RendezvousServer | RendezvousClient":
    """Decides whether this node is node 0. `stop_store` must end the last round's store at once."""
    rendezvous = options.rendezvous
    if rendezvous.node_rank is not None:
        is_server = rendezvous.node_rank == 0
    else:
        is_server = rendezvous.nodes_max == 1 or bool(rendezvous.is_host)
    if is_server:
        return RendezvousServer(options, on_command, stop_store)
    is_open_choice = rendezvous.node_rank is None and rendezvous.is_host is None
    if is_open_choice and _is_this_machine(rendezvous.host):
        with contextlib.suppress(_PortTaken):
            return RendezvousServer(options, on_command, stop_store)
    return RendezvousClient(rendezvous, on_command)


def listen(host: str, port: int) -> socket.socket:
    """Listens on loopback if `host` names that, and otherwise on every interface.

    The other nodes may resolve a host name to other addresses than this one does.
    """
    if host == "localhost":
        host = LOOPBACK
    is_loopback = host == "::1" or (host.startswith("127.") and host.replace(".", "").isdecimal())
    try:
        return sockets.listen(host if is_loopback else "", port)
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


def _open_channel(on_event: Callable[[ControlEvent, int, str], None]) -> tuple[ControlChannel, str]:
    """Returns a control channel that reports on the running loop, and a description of its key."""
    from monarch._runtime.network import key, links

    try:
        own_key = key.load(None)
    except (OSError, ValueError) as error:
        raise LaunchError(getattr(error, "strerror", None) or str(error)) from None
    channel = ControlChannel(links.native_key(own_key), store.effective()["liveness_timeout"])

    def read() -> None:
        for event in channel.take_events():
            on_event(*event)

    asyncio.get_running_loop().add_reader(channel.fileno(), read)
    return channel, f"{own_key.fingerprint} from {own_key.origin}"


class RendezvousServer:
    """The rendezvous server runs the coordinator on node 0, and is its `Transport`."""

    def __init__(
        self, options: LaunchOptions, on_command: OnCommand, stop_store: Callable[[], None]
    ) -> None:
        rendezvous = options.rendezvous
        self._rendezvous = rendezvous
        self._on_command = on_command
        self._stop_store = stop_store
        self._loop = asyncio.get_running_loop()
        self._coordinator = RendezvousCoordinator(options, self)
        self._is_static = rendezvous.node_rank is not None
        #: The socket of the endpoint. With the static backend, the store takes turns with us on it.
        self._listener: socket.socket | None = None
        if rendezvous.listener is not None:
            self._listener = socket.socket(fileno=rendezvous.listener)
        self._store_listener: socket.socket | None = None
        self._connections: set[int] = set()
        self._all_disconnected = asyncio.Event()
        self._is_accepting = False
        self._channel: ControlChannel | None = None
        if rendezvous.nodes_max > 1:
            self._bound_listener()
            self._channel, _ = _open_channel(self._on_event)

    def report(self, report: Report) -> None:
        self._loop.call_soon(self._coordinator.handle, OWN_NODE, report)

    def take_store_listener(self) -> socket.socket | None:
        """Hands over the socket on which this node is to serve the round's store, if it is to."""
        listener, self._store_listener = self._store_listener, None
        return listener

    async def close(self) -> None:
        """Waits a little for the other nodes to disconnect, so that they get their last message."""
        if self._connections:
            self._all_disconnected.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._all_disconnected.wait(), _CLOSE_TIMEOUT_S)

    def send(self, node: int, command: NodeCommand) -> None:
        if node == OWN_NODE:
            self._loop.call_soon(self._on_command, command)
        elif self._channel:
            self._channel.send(node, messages.encode(command))

    def call_later(self, delay_s: float, action: Callable[[], None]) -> Timer:
        return self._loop.call_later(delay_s, action)

    def accept_nodes(self) -> None:
        if self._channel and not self._is_accepting:
            self._stop_store()  # it may be listening on this socket
            self._channel.listen(self._bound_listener().fileno())
            self._is_accepting = True

    def reserve_store(self) -> StoreAddress:
        """Keeps the port bound from here on, so that nobody else can take it."""
        rendezvous = self._rendezvous
        self._stop_store()
        if self._is_static:
            if self._channel:
                self._channel.stop_listening()
            self._is_accepting = False
            host = rendezvous.host
            listener = self._bound_listener().dup()
        else:
            host = rendezvous.local_address or (rendezvous.host if self._channel else LOOPBACK)
            listener = listen(host, 0)
        port = listener.getsockname()[1]
        if importlib.util.find_spec("torch"):
            self._store_listener = listener
            return StoreAddress(host, port, is_served_by_launcher=True)
        # The ranks may have a torch of their own, and then rank 0 binds the port.
        listener.close()
        if self._is_static:
            self._bound_listener().close()
            self._listener = None
        return StoreAddress(host, port, is_served_by_launcher=False)

    def _bound_listener(self) -> socket.socket:
        if self._listener is None:
            self._listener = listen(self._rendezvous.host, self._rendezvous.port)
        return self._listener

    def _on_event(self, kind: ControlEvent, connection: int, text: str) -> None:
        if kind == ControlEvent.PEER_HAS_WRONG_KEY:
            say(f"{text}. {_KEY_ADVICE}")
        elif kind == ControlEvent.COMPLAINT:
            say(text)
        elif kind == ControlEvent.OPENED:
            self._connections.add(connection)
        elif kind == ControlEvent.MESSAGE:
            self._coordinator.handle(connection, messages.decode_report(text))
        else:
            self._connections.discard(connection)
            self._coordinator.handle_disconnect(connection, text)
            if not self._connections:
                self._all_disconnected.set()


class RendezvousClient:
    """The rendezvous client connects to node 0. Every other node has one."""

    def __init__(self, rendezvous: RendezvousOptions, on_command: OnCommand) -> None:
        self._rendezvous = rendezvous
        self._on_command = on_command
        self._loop = asyncio.get_running_loop()
        self._channel, self._key_description = _open_channel(self._on_event)
        self._began = self._loop.time()
        self._redial_s = _REDIAL_S_MIN
        self._shown_reason = ""
        self._join_request: JoinRequest | None = None
        self._connection: int | None = None

    def report(self, report: Report) -> None:
        """Sends a report. The first must be the `JoinRequest`, which starts the dialling."""
        if isinstance(report, JoinRequest):
            self._join_request = report
            self._dial()
        elif self._connection is not None:
            self._channel.send(self._connection, messages.encode(report))
        elif isinstance(report, Leaving):
            self._give_up(report.why)

    def take_store_listener(self) -> None:
        """Returns None, because only node 0 serves the store."""

    async def close(self) -> None:
        """Returns at once, because node 0 needs nothing more from a node that exits."""

    def _dial(self) -> None:
        self._channel.dial(f"tcp://{self._rendezvous.endpoint}", _DIAL_TIMEOUT_S)

    def _give_up(self, why: str) -> None:
        self._on_command(Exit(1, why))

    def _on_event(self, kind: ControlEvent, connection: int, text: str) -> None:
        server = f"node 0 at {self._rendezvous.endpoint}"
        waited_s = self._loop.time() - self._began
        if kind == ControlEvent.OPENED:
            assert self._join_request
            self._connection = connection
            self._channel.send(connection, messages.encode(self._join_request))
        elif kind == ControlEvent.MESSAGE:
            self._on_command(messages.decode_command(text))
        elif kind == ControlEvent.WRONG_KEY:
            ours = self._key_description
            self._give_up(f"{server} has another key than ours, {ours}. {_KEY_ADVICE}")
        elif self._connection is not None:
            self._give_up(f"lost {server}: {text}")
        elif waited_s > self._rendezvous.timeout_s:
            limit = f"{self._rendezvous.timeout_s:g} s (see --rdzv-conf join_timeout)"
            self._give_up(f"could not reach {server} within {limit}: {text}")
        else:
            if waited_s > _QUIET_WAIT_S and text != self._shown_reason:
                say(f"waiting for {server}: {text}")
                self._shown_reason = text
            self._loop.call_later(self._redial_s, self._dial)
            self._redial_s = min(1.3 * self._redial_s, _REDIAL_S_MAX)
