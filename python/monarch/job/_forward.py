"""This module makes TCP tunnels between procs, over the links that carry messages."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable

from monarch._base.say import say
from monarch._runtime.network.addresses import to_dial
from monarch.actor import (
    Actor,
    ActorError,
    Point,
    ProcMesh,
    SupervisionError,
    ValueMesh,
    concurrent_endpoint,
    current_rank,
    endpoint,
)

_CHUNK_BYTES = 256 << 10  # each direction of a connection has one under way
_CONNECTIONS_MAX = 1024  # in one tunnel; further ones are closed
_DIAL_TIMEOUT_S = 10


class PortForwarder(Actor):
    """This actor makes tunnels, which close when it stops."""

    @endpoint
    async def forward(
        self,
        dst_proc_mesh: ProcMesh,
        dst_port: int | Callable[[Point], int],
        src_proc_mesh: ProcMesh,
        src_address: str | Callable[[Point], str],
    ) -> ValueMesh[int]:
        """Each proc of the first mesh listens at `dst_port` on loopback, and passes connections to
        `src_address`, as the same rank of the second mesh reaches it.

        Returns the ports, since 0 picks a free one.
        """
        extent = dst_proc_mesh.extent
        if extent.sizes != src_proc_mesh.extent.sizes:
            raise ValueError(f"the meshes differ in shape: {extent} and {src_proc_mesh.extent}")
        ports = []
        addresses = []
        for rank in range(extent.nelements):
            port = dst_port(Point(rank, extent)) if callable(dst_port) else dst_port
            if type(port) is not int or not 0 <= port < 2**16:
                raise ValueError(f"dst_port must be from 0 to 65535, not {port!r}")
            ports.append(port)
            point = Point(rank, src_proc_mesh.extent)
            addresses.append(_parsed(src_address(point) if callable(src_address) else src_address))
        dialers = src_proc_mesh.spawn("tunnel_exits", _Dialer, addresses)
        listeners = dst_proc_mesh.spawn("tunnel_entrances", _Listener, dialers)
        try:
            return await listeners.listen.call(ports)
        except ActorError as error:
            await listeners.stop()
            await dialers.stop()
            raise error.exception from None


def _parsed(address: str) -> tuple[str, int]:
    scheme, _, rest = to_dial(address).partition("://")
    if scheme != "tcp":
        raise ValueError(f"src_address must be host:port, not {address!r}")
    host, _, port = rest.rpartition(":")
    return host.strip("[]"), int(port)


async def _write(writer: asyncio.StreamWriter, data: bytes) -> None:
    """Writes `data`, or ends this direction if that is empty."""
    if data:
        writer.write(data)
    else:
        writer.write_eof()
    await writer.drain()


class _Dialer(Actor):
    """This actor is the far end of a tunnel. It connects to the forwarded address."""

    def __init__(self, addresses: list[tuple[str, int]]) -> None:
        self._address = addresses[current_rank().rank]
        self._open: dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}

    @concurrent_endpoint
    async def dial(self, connection: int) -> None:
        dialling = asyncio.open_connection(*self._address, limit=_CHUNK_BYTES)
        self._open[connection] = await asyncio.wait_for(dialling, _DIAL_TIMEOUT_S)

    @concurrent_endpoint
    async def read(self, connection: int) -> bytes:
        return await self._open[connection][0].read(_CHUNK_BYTES)

    @concurrent_endpoint
    async def write(self, connection: int, data: bytes) -> None:
        await _write(self._open[connection][1], data)

    @concurrent_endpoint
    async def close(self, connection: int) -> None:
        self._open.pop(connection)[1].close()

    async def __cleanup__(self, error: Exception | None) -> None:
        for _, writer in self._open.values():
            writer.transport.abort()


class _Listener(Actor):
    """This actor is the near end of a tunnel. It accepts connections on loopback."""

    def __init__(self, dialers: _Dialer) -> None:
        self._rank = current_rank().rank
        self._dialer = dialers.slice(**Point(self._rank, dialers.extent))
        self._server: asyncio.Server | None = None
        self._connection_ids = itertools.count()
        self._open: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}

    @endpoint
    async def listen(self, ports: list[int]) -> int:
        port = ports[self._rank]
        self._server = await asyncio.start_server(
            self._accept, "127.0.0.1", port, limit=_CHUNK_BYTES
        )
        return int(self._server.sockets[0].getsockname()[1])

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= _CONNECTIONS_MAX:
            writer.close()
            return
        self._open[writer] = asyncio.create_task(self._serve(reader, writer))
        self._open[writer].add_done_callback(lambda _: self._open.pop(writer))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = next(self._connection_ids)

        async def outwards() -> None:
            while data := await reader.read(_CHUNK_BYTES):
                await self._dialer.write.call_one(connection, data)
            await self._dialer.write.call_one(connection, b"")

        async def inwards() -> None:
            while data := await self._dialer.read.call_one(connection):
                await _write(writer, data)
            await _write(writer, b"")

        with contextlib.closing(writer), contextlib.suppress(ActorError, SupervisionError, OSError):
            try:
                await self._dialer.dial.call_one(connection)
            except ActorError as error:
                say(f"a tunnel leads nowhere: {error.exception!r}")
                return
            try:
                await asyncio.gather(outwards(), inwards())
            finally:
                self._dialer.close.call_one(connection)

    async def __cleanup__(self, error: Exception | None) -> None:
        if self._server:
            self._server.close()
        for writer in self._open:
            writer.transport.abort()
