"""TCP tunnels between procs, over the links that carry messages."""

import asyncio
import contextlib
import itertools
import sys
from collections.abc import Callable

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
    """Its tunnels close when it stops."""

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
        ports, addresses = [], []
        for rank in range(extent.nelements):
            port = dst_port(Point(rank, extent)) if callable(dst_port) else dst_port
            if type(port) is not int or not 0 <= port < 2**16:
                raise ValueError(f"dst_port must be from 0 to 65535, not {port!r}")
            ports.append(port)
            point = Point(rank, src_proc_mesh.extent)
            addresses.append(_parsed(src_address(point) if callable(src_address) else src_address))
        exits = src_proc_mesh.spawn("tunnel_exits", _Exit, addresses)
        entrances = dst_proc_mesh.spawn("tunnel_entrances", _Entrance, exits)
        try:
            return await entrances.listen.call(ports)
        except ActorError as error:
            await entrances.stop()
            await exits.stop()
            raise error.exception from None


def _parsed(address: str) -> tuple[str, int]:
    scheme, _, rest = to_dial(address).partition("://")
    if scheme != "tcp":
        raise ValueError(f"src_address must be host:port, not {address!r}")
    host, _, port = rest.rpartition(":")
    return host.strip("[]"), int(port)


async def _deliver(writer: asyncio.StreamWriter, data: bytes) -> None:
    """Empty `data` ends this direction."""
    writer.write(data) if data else writer.write_eof()
    await writer.drain()


class _Exit(Actor):
    def __init__(self, addresses: list[tuple[str, int]]) -> None:
        self._address = addresses[current_rank().rank]
        self._open: dict[int, tuple[asyncio.StreamReader, asyncio.StreamWriter]] = {}

    @concurrent_endpoint
    async def dial(self, number: int) -> None:
        dialling = asyncio.open_connection(*self._address, limit=_CHUNK_BYTES)
        self._open[number] = await asyncio.wait_for(dialling, _DIAL_TIMEOUT_S)

    @concurrent_endpoint
    async def read(self, number: int) -> bytes:
        return await self._open[number][0].read(_CHUNK_BYTES)

    @concurrent_endpoint
    async def write(self, number: int, data: bytes) -> None:
        await _deliver(self._open[number][1], data)

    @concurrent_endpoint
    async def hang_up(self, number: int) -> None:
        self._open.pop(number)[1].close()

    async def __cleanup__(self, error: Exception | None) -> None:
        for _, writer in self._open.values():
            writer.transport.abort()


class _Entrance(Actor):
    def __init__(self, exits: _Exit) -> None:
        self._rank = current_rank().rank
        self._exit = exits.slice(**Point(self._rank, exits.extent))
        self._server: asyncio.Server | None = None
        self._numbers = itertools.count()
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
            return writer.close()
        self._open[writer] = asyncio.create_task(self._serve(reader, writer))
        self._open[writer].add_done_callback(lambda _: self._open.pop(writer))
        return None

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        number = next(self._numbers)

        async def outwards() -> None:
            while data := await reader.read(_CHUNK_BYTES):
                await self._exit.write.call_one(number, data)
            await self._exit.write.call_one(number, b"")

        async def inwards() -> None:
            while data := await self._exit.read.call_one(number):
                await _deliver(writer, data)
            await _deliver(writer, b"")

        with contextlib.closing(writer), contextlib.suppress(ActorError, SupervisionError, OSError):
            try:
                await self._exit.dial.call_one(number)
            except ActorError as error:
                print(f"monarch: a tunnel leads nowhere: {error.exception!r}", file=sys.stderr)
                return
            try:
                await asyncio.gather(outwards(), inwards())
            finally:
                self._exit.hang_up.call_one(number)

    async def __cleanup__(self, error: Exception | None) -> None:
        if self._server:
            self._server.close()
        for writer in self._open:
            writer.transport.abort()
