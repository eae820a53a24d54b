"""This module lists a workspace's files, each with a signature that changes when it does."""

import contextlib
import fnmatch
import hashlib
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from monarch._runtime.code.workspace import RECORDS_FOLDER
from monarch._runtime.network import key
from monarch._runtime.proc_setup import WorkspaceSync

#: A link's signature is this and its target. A file's is its mode, a space and its digest.
LINK_PREFIX = "-> "
CHUNK_BYTES = 4 << 20

_ALWAYS_EXCLUDED = (
    *(".git", ".hg", ".svn", ".ssh", ".monarch", ".monarch-*", "__pycache__", "*.pyc"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".ipynb_checkpoints"),
)
# A folder with one of these is left out: it is a virtual or conda environment, or a host's root.
_FOREIGN_FOLDER_MARKS = "pyvenv.cfg", "conda-meta", RECORDS_FOLDER
# A file that is younger may change again within one tick of its file system's clock.
_SETTLED_NS = 2 * 10**9
_SIGNATURE_CACHE_MAX = 1 << 20  # past it, the cache starts again
_signature_cache: dict[tuple[int, ...], str] = {}
#: It is set when the caller has given up, as after Ctrl-C, which a thread would not notice.
cancelled: ContextVar[threading.Event | None] = ContextVar("monarch_sync_cancelled", default=None)


def read_chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            if (event := cancelled.get()) and event.is_set():
                raise InterruptedError("the sync was cancelled")
            yield chunk


def stamp(status: os.stat_result) -> list[int]:
    """Returns numbers that change with a file, and are the same on all machines that share it."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def signature(path: str) -> str | None:
    """Returns the signature of a file or a link, and None for anything else."""
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return LINK_PREFIX + os.readlink(path)
    if not stat.S_ISREG(status.st_mode):
        return None
    cache_key = status.st_dev, *stamp(status)
    if known := _signature_cache.get(cache_key):
        return known
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    digest = hashlib.sha256()
    for chunk in read_chunks(path):
        digest.update(chunk)
    found = f"{status.st_mode & 0o777:o} {digest.hexdigest()}"
    if len(_signature_cache) >= _SIGNATURE_CACHE_MAX:
        _signature_cache.clear()
    if is_settled:
        _signature_cache[cache_key] = found
    return found


def list_signatures(sync: WorkspaceSync, local: str) -> dict[str, str]:
    """Returns the signature of each file to sync in the folder `local`, by its path inside that."""
    patterns = [*_ALWAYS_EXCLUDED, *(pattern.rstrip("/") for pattern in sync.exclude)]
    key_file = os.path.realpath(key.default_path())
    signatures = {}
    for path in _walk(local, "", patterns):
        file = os.path.join(local, path)
        if file == key_file:
            continue
        with contextlib.suppress(FileNotFoundError):  # such as an editor's temporary file
            found = signature(file)
            if found and found.startswith(LINK_PREFIX):
                signatures[path] = LINK_PREFIX + _link_target(sync, local, path)
            elif found:
                signatures[path] = found
    return signatures


def _walk(top: str, inside: str, patterns: list[str]) -> Iterator[str]:
    for entry in list(os.scandir(os.path.join(top, inside))):
        path = os.path.join(inside, entry.name)
        if any(fnmatch.fnmatchcase(name, each) for name in {entry.name, path} for each in patterns):
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield path
        elif not any(
            os.path.lexists(os.path.join(entry.path, mark)) for mark in _FOREIGN_FOLDER_MARKS
        ):
            yield from _walk(top, path, patterns)


def destination_of(path: str, dirs: dict[str, str]) -> str | None:
    """Returns where a real path of this machine goes under the root, if it is in one of `dirs`."""
    for local in sorted(dirs, key=len, reverse=True):
        if os.path.commonpath([local, path]) == local:
            return os.path.normpath(os.path.join(dirs[local], os.path.relpath(path, local)))
    return None


def _link_target(sync: WorkspaceSync, local: str, link: str) -> str:
    """Makes a link into the workspace lead to the synced file. Any other keeps its target."""
    target = os.path.realpath(os.path.join(local, link))
    destination = destination_of(target, sync.dirs)
    if destination is None:
        return target
    links_folder = os.path.join("/", sync.dirs[local], os.path.dirname(link))
    return os.path.relpath(f"/{destination}", links_folder)
