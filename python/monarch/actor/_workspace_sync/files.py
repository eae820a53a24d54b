"""Lists a workspace's files, each with a signature that changes when it does."""

import contextlib
import fnmatch
import hashlib
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from monarch._runtime.code.workspace import RECORDS, Copy
from monarch._runtime.network import key as _key

#: A link's signature is this and its target. A file's is its mode, a space and its digest.
LINK = "-> "
CHUNK_BYTES = 4 << 20

_NEVER = (
    *(".git", ".hg", ".svn", ".ssh", ".monarch", ".monarch-*", "__pycache__", "*.pyc"),
    *(".mypy_cache", ".pytest_cache", ".ruff_cache", ".ipynb_checkpoints"),
)
# They mark a virtual environment, a conda environment and a host's own copy.
_MARKS = "pyvenv.cfg", "conda-meta", RECORDS
# A file that is younger may change again within one tick of its file system's clock.
_SETTLED_NS = 2 * 10**9
_KNOWN_MAX = 1 << 20  # past it, the cache starts again
_known: dict[tuple[int, ...], str] = {}
#: Set when the caller has given up, as after Ctrl-C, which a thread does not otherwise notice.
cancelled: ContextVar[threading.Event | None] = ContextVar("monarch_sync_cancelled", default=None)


def chunks(path: str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            if (event := cancelled.get()) and event.is_set():
                raise InterruptedError("the sync was cancelled")
            yield chunk


def stamp(status: os.stat_result) -> list[int]:
    """The same on all machines that share the file."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def signature(path: str) -> str | None:
    """None for anything but a file or a link."""
    status = os.lstat(path)
    if stat.S_ISLNK(status.st_mode):
        return LINK + os.readlink(path)
    if not stat.S_ISREG(status.st_mode):
        return None
    if known := _known.get(key := (status.st_dev, *stamp(status))):
        return known
    is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
    digest = hashlib.sha256()
    for chunk in chunks(path):
        digest.update(chunk)
    found = f"{status.st_mode & 0o777:o} {digest.hexdigest()}"
    if len(_known) >= _KNOWN_MAX:
        _known.clear()
    if is_settled:
        _known[key] = found
    return found


def listing(copy: Copy, local: str) -> dict[str, str]:
    """By path inside `local`."""
    patterns = [*_NEVER, *(pattern.rstrip("/") for pattern in copy.exclude)]
    key_file, found = os.path.realpath(_key.default_path()), {}
    for path in _walk(local, "", patterns):
        with contextlib.suppress(FileNotFoundError):  # as an editor's temporary file is
            if (file := os.path.join(local, path)) != key_file and (own := signature(file)):
                found[path] = LINK + _target(copy, local, path) if own.startswith(LINK) else own
    return found


def _walk(top: str, inside: str, patterns: list[str]) -> Iterator[str]:
    for entry in list(os.scandir(os.path.join(top, inside))):
        path = os.path.join(inside, entry.name)
        if any(fnmatch.fnmatchcase(each, p) for each in {entry.name, path} for p in patterns):
            continue
        if not entry.is_dir(follow_symlinks=False):
            yield path
        elif not any(os.path.lexists(os.path.join(entry.path, mark)) for mark in _MARKS):
            yield from _walk(top, path, patterns)


def place_of(path: str, dirs: dict[str, str]) -> str | None:
    """Where a real path of this machine goes under the root, if it is in one of `dirs`."""
    for local in sorted(dirs, key=len, reverse=True):
        if os.path.commonpath([local, path]) == local:
            return os.path.normpath(os.path.join(dirs[local], os.path.relpath(path, local)))
    return None


def _target(copy: Copy, local: str, link: str) -> str:
    """A link into the workspace leads to the copy. Any other leads where it does here."""
    target = os.path.realpath(os.path.join(local, link))
    if (place := place_of(target, copy.dirs)) is None:
        return target
    return os.path.relpath(f"/{place}", os.path.join("/", copy.dirs[local], os.path.dirname(link)))
