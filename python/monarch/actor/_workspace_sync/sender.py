"""This module sends hosts the files of a workspace that they lack."""

import asyncio
import contextlib
import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator

from monarch._runtime import process
from monarch._runtime.channel import Port
from monarch._runtime.code.workspace import Synced, reload_workspace
from monarch._runtime.context import context
from monarch._runtime.errors import ActorError, SupervisionError
from monarch._runtime.proc_setup import WorkspaceSync
from monarch._runtime.root_calls import call_root
from monarch.actor._proc_mesh import ProcMesh, future_of_all
from monarch.actor._workspace_sync import files
from monarch.actor._workspace_sync.receiver import FolderReceiver, Piece
from monarch.tools.config import Workspace

_PIECES_MAX = 1024  # in one message
_sending = threading.RLock()


#: It spawns one proc on each host that is to get the files.
SpawnProcs = Callable[[], ProcMesh]


async def sync(spawn: SpawnProcs, synced: Synced, workspace: Workspace, auto_reload: bool) -> None:
    """Does the work of `HostMesh.sync_workspace`, on another thread."""
    if not isinstance(workspace, Workspace):
        raise TypeError(f"expected a monarch.tools.config.Workspace, not {workspace!r}")
    is_cancelled = threading.Event()
    files.cancelled.set(is_cancelled)
    try:
        await asyncio.to_thread(_sync, spawn, synced, workspace, auto_reload)
    finally:
        is_cancelled.set()
        files.cancelled.set(None)


def _sync(spawn: SpawnProcs, synced: Synced, workspace: Workspace, auto_reload: bool) -> None:
    with _sending:
        latest = _describe(workspace, synced.syncs[0].project if synced.syncs else None)
        changed = _send(spawn, latest, synced.signatures)
        synced.syncs = [latest, *(old for old in synced.syncs if old.identity != latest.identity)]
        running = list(synced.procs.values())
        for _, pending in running:
            pending |= changed
    if not auto_reload:
        return
    for procs, pending in running:
        with contextlib.suppress(SupervisionError):  # their owner hears of that
            mailbox = context()._mailbox
            ticket = call_root(mailbox, procs, reload_workspace, synced.variables(), pending)
            future_of_all(ticket).get()
        pending.clear()


def resend(port: Port[list[str]], spawn: SpawnProcs, sync: WorkspaceSync) -> None:
    """Repeats a sync, and answers with every path, since a proc may have preloaded old files."""
    port.return_undeliverable = False
    try:
        with _sending:
            _send(spawn, sync, {})
        paths = [
            os.path.join(destination, path)
            for local, destination in sync.dirs.items()
            for path in files.list_signatures(sync, local)
        ]
        port.send(paths)
    except Exception as error:
        port.exception(error)


def _describe(workspace: Workspace, project: str | None) -> WorkspaceSync:
    dirs = {os.path.realpath(local): destination for local, destination in workspace.dirs.items()}
    import_path = [
        files.destination_of(os.path.realpath(entry), dirs)
        for entry in sys.path
        if "-packages" not in str(entry)
    ]
    for local, destination in dirs.items():
        if not os.path.isdir(local):
            raise NotADirectoryError(f"the workspace names {local}, which is not a folder")
        is_package = os.path.exists(os.path.join(local, "__init__.py"))
        import_path.append(os.path.dirname(destination) if is_package else destination)
    import_path.append("")  # the root itself
    return WorkspaceSync(
        project=project or _digest(os.uname().nodename, os.getcwd()),
        identity=_digest(dirs),
        dirs=dirs,
        exclude=workspace.exclude,
        import_path=[
            os.path.normpath(entry)
            for entry in import_path
            if entry is not None and "\n" not in entry
        ],
        time_ns=time.time_ns(),
        sender=process.current().context._mailbox.address,
    )


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _send(spawn: SpawnProcs, sync: WorkspaceSync, signatures: dict[str, str]) -> set[str]:
    """Sends the files, and brings `signatures` up to date.

    Returns the paths under the root that any host lacked, or whose signatures have changed.
    """
    listings = {local: files.list_signatures(sync, local) for local in sync.dirs}
    procs = spawn()
    changed: set[str] = set()
    try:
        receivers = procs.spawn("receivers", FolderReceiver, sync, os.urandom(8).hex())
        receivers.claim.call().get()
        for local, destination in sync.dirs.items():
            sent = _send_folder(receivers, local, destination, listings[local])
            changed.update(os.path.join(destination, path) for path in sent)
        receivers.note_time.call().get()
        receivers.refresh_caches.call({os.path.dirname(path) for path in changed}).get()
    except ActorError as error:
        raise error.exception if isinstance(error.exception, OSError) else error from None
    finally:
        procs.stop().get()
    for local, destination in sync.dirs.items():
        for path, signature in listings[local].items():
            path_under_root = os.path.join(destination, path)
            if signatures.get(path_under_root, signature) != signature:
                changed.add(path_under_root)
            signatures[path_under_root] = signature
    return changed


def _send_folder(
    receivers: FolderReceiver, local: str, destination: str, listing: dict[str, str]
) -> list[str]:
    """Sends the files of one folder that any host lacks, and returns their paths inside it."""
    lacking = receivers.begin.call(destination, listing).get()
    wanted = {path: listing[path] for paths in lacking.values() for path in paths}
    hosts = [point for point, paths in lacking if paths]
    writers = receivers.slice(**hosts[0]) if len(hosts) == 1 else receivers
    for batch in _batches(_pieces(local, wanted)):
        writers.write.call(batch).get()
    receivers.end.call().get()
    return list(wanted)


def _pieces(local: str, wanted: dict[str, str]) -> Iterator[Piece]:
    for path, signature in wanted.items():
        with contextlib.suppress(FileNotFoundError):  # deleted since it was listed
            if not signature.startswith(files.LINK_PREFIX):
                for data in files.read_chunks(os.path.join(local, path)):
                    yield path, data, False
            yield path, b"", True


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[1])
        if size >= files.CHUNK_BYTES or len(batch) == _PIECES_MAX:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
