"""Sends hosts the files of a workspace that they lack."""

import asyncio
import contextlib
import hashlib
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator

from monarch._native import Point
from monarch._runtime import process
from monarch._runtime.channel import Port
from monarch._runtime.code.workspace import Copy
from monarch._runtime.errors import ActorError, SupervisionError
from monarch.actor._host_mesh import HostMesh
from monarch.actor._proc_mesh import ProcMesh
from monarch.actor._workspace_sync.files import (
    CHUNK_BYTES,
    LINK,
    cancelled,
    chunks,
    listing,
    place_of,
)
from monarch.actor._workspace_sync.receiver import Piece, Receiver
from monarch.tools.config import Workspace

_PIECES_MAX = 1024  # in one message
_sending = threading.RLock()


async def sync(hosts: HostMesh, workspace: Workspace, auto_reload: bool) -> None:
    if not isinstance(workspace, Workspace):
        raise TypeError(f"expected a monarch.tools.config.Workspace, not {workspace!r}")
    cancelled.set(event := threading.Event())
    try:
        await asyncio.to_thread(_sync, hosts, workspace, auto_reload)
    finally:
        event.set()
        cancelled.set(None)


def _sync(hosts: HostMesh, workspace: Workspace, auto_reload: bool) -> None:
    synced = hosts._synced
    with _sending:
        copy = _copy_of(workspace, synced.copies[0].project if synced.copies else None)
        changed = _send(hosts, copy, synced.signatures)
        synced.copies = [copy, *(old for old in synced.copies if old.identity != copy.identity)]
        for _, pending in (running := list(synced.procs.values())):
            pending |= changed
    for members, pending in running if auto_reload else ():
        with contextlib.suppress(SupervisionError):  # their owner hears of that
            ProcMesh(members)._ask_roots("reload_workspace", synced.variables(), pending).get()
        pending.clear()


def send_again(port: Port[list[str]], host: HostMesh, copy: Copy) -> None:
    """Answers with every path, for a proc that may have preloaded an older copy."""
    port.return_undeliverable = False
    try:
        with _sending:
            _send(host, copy, {})
        paths = (
            os.path.join(to, p) for local, to in copy.dirs.items() for p in listing(copy, local)
        )
        port.send(list(paths))
    except Exception as error:
        port.exception(error)


def _copy_of(workspace: Workspace, project: str | None) -> Copy:
    dirs = {os.path.realpath(local): place for local, place in workspace.dirs.items()}
    entries = [place_of(os.path.realpath(e), dirs) for e in sys.path if "-packages" not in str(e)]
    for local, place in dirs.items():
        if not os.path.isdir(local):
            raise NotADirectoryError(f"the workspace names {local}, which is not a folder")
        is_package = os.path.exists(os.path.join(local, "__init__.py"))
        entries.append(os.path.dirname(place) if is_package else place)
    return Copy(
        project or _digest(os.uname().nodename, os.getcwd()),
        _digest(dirs),
        dirs,
        workspace.exclude,
        [os.path.normpath(e) for e in [*entries, ""] if e is not None and "\n" not in e],
        time.time_ns(),
        process.current().context._mailbox.address,
    )


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _send(hosts: HostMesh, copy: Copy, signatures: dict[str, str]) -> set[str]:
    """Returns the paths under the root that any host lacked, or whose signatures it has changed."""
    listings = {local: listing(copy, local) for local in copy.dirs}
    # Through a mesh that has synced nothing, so that these procs do not ask for it themselves.
    procs = HostMesh(hosts._members, hosts._python, hosts._attachment).spawn_procs(name="sync")
    changed: set[str] = set()
    try:
        receivers = procs.spawn("receivers", Receiver, copy, os.urandom(8).hex())
        receivers.claim.call().get()
        for local, place in copy.dirs.items():
            wishes = receivers.begin.call(place, listings[local]).get()
            needy: list[Point] = [point for point, paths in wishes if paths]
            wanted = {path: listings[local][path] for paths in wishes.values() for path in paths}
            to = receivers.slice(**needy[0]) if len(needy) == 1 else receivers
            for batch in _batches(_pieces(local, wanted)):
                to.write.call(batch).get()
            receivers.end.call().get()
            changed.update(os.path.join(place, path) for path in wanted)
        receivers.note_time.call().get()
        receivers.look_again.call({os.path.dirname(path) for path in changed}).get()
    except ActorError as error:
        raise error.exception if isinstance(error.exception, OSError) else error from None
    finally:
        procs.stop().get()
    for local, place in copy.dirs.items():
        for path, signature in listings[local].items():
            if signatures.setdefault(whole := os.path.join(place, path), signature) != signature:
                signatures[whole] = signature
                changed.add(whole)
    return changed


def _pieces(local: str, wanted: dict[str, str]) -> Iterator[Piece]:
    for path, signature in wanted.items():
        with contextlib.suppress(FileNotFoundError):  # deleted since it was listed
            if not signature.startswith(LINK):
                yield from ((path, data, False) for data in chunks(os.path.join(local, path)))
            yield path, b"", True


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[1])
        if size >= CHUNK_BYTES or len(batch) == _PIECES_MAX:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
