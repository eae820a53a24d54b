"""This module writes a workspace's files on one host."""

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from monarch._runtime.code.workspace import RECORDS_FOLDER, ROOT_VARIABLE, root_of, time_file
from monarch._runtime.proc_setup import WorkspaceSync
from monarch.actor._definition import Actor, endpoint
from monarch.actor._workspace_sync.files import LINK_PREFIX, signature, stamp

#: A piece is a file's path, some of its bytes, and whether they are the last.
Piece = tuple[str, bytes, bool]

_LOCK_WAIT_S = 300
_LOCK_POLL_S = 0.02


class FolderReceiver(Actor):
    """This actor receives one folder at a time: `begin`, any number of `write`, and `end`."""

    def __init__(self, sync: WorkspaceSync, token: str) -> None:
        """`token` is the same for all receivers of one sync, and differs between syncs."""
        self._sync = sync
        self._token = token
        self._root = root_of(sync.project)
        # The receiver that has made this folder writes for all that share its file system.
        self._claim: str | None = None
        # A file is written under this path, and renamed when it is whole.
        self._draft: str | None = None
        self._wanted: dict[str, str] = {}
        # Syncs have put these files in the folder. Each has a signature, and later a stamp.
        self._synced_files: dict[str, tuple[str | None, list[int]]] = {}

    @endpoint
    def claim(self) -> bool:
        """Returns True on one of the hosts that share a file system, which writes for them all."""
        claim = os.path.join(self._root, RECORDS_FOLDER, self._token)
        try:
            for folder in os.path.dirname(self._root), self._root, os.path.dirname(claim), claim:
                os.makedirs(folder, mode=0o700, exist_ok=folder != claim)
        except OSError as error:
            if os.path.isdir(claim):
                return False
            cause = f"{os.uname().nodename} cannot write to {self._root} ({error.strerror})"
            raise OSError(error.errno, f"{cause}: set {ROOT_VARIABLE} for its worker") from None
        self._claim = claim
        self._await_other_syncs()
        return True

    def _await_other_syncs(self) -> None:
        """Takes the root's lock, which is then held until this proc ends."""
        lock = os.open(
            os.path.join(self._root, RECORDS_FOLDER, "lock"), os.O_RDWR | os.O_CREAT, 0o600
        )
        deadline = time.monotonic() + _LOCK_WAIT_S
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(_LOCK_POLL_S)
            except OSError:  # the file system has no locks
                return None
        raise TimeoutError(
            f"another sync has been writing to {self._root} for {_LOCK_WAIT_S} s: "
            f"wait for it, or give this job its own {ROOT_VARIABLE}"
        )

    @endpoint
    def begin(self, destination: str, listing: dict[str, str]) -> list[str]:
        """Removes what has been deleted, and returns the paths that differ."""
        if not self._claim:
            return []
        self._folder = os.path.realpath(os.path.join(self._root, destination))
        name = hashlib.sha256(os.fsencode(destination)).hexdigest()[:16]
        self._record = Path(self._root, RECORDS_FOLDER, f"{name}.json")
        self._synced_files = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._synced_files = json.loads(self._record.read_bytes())
        for path in self._synced_files.keys() - listing.keys():
            present = self._signature_here(path)
            synced, _ = self._synced_files.pop(path)
            if present == synced:  # otherwise somebody has edited it on this host
                self._remove(path)
        self._wanted = {
            path: new for path, new in listing.items() if new != self._signature_here(path)
        }
        # They are recorded first, so that a later sync can remove what an interrupted one wrote.
        self._synced_files = {
            path: (new, []) for path, new in self._wanted.items()
        } | self._synced_files
        self._save(self._record, json.dumps(self._synced_files))
        return list(self._wanted)

    @endpoint
    def write(self, pieces: list[Piece]) -> None:
        for path, data, is_last in pieces:
            if not (wanted := self._wanted.get(path)):
                continue
            file = os.path.join(self._folder, path)
            self._draft = self._draft or self._start_draft(file, wanted)
            if data:
                with open(self._draft, "ab") as draft:
                    draft.write(data)
            if is_last:
                if not wanted.startswith(LINK_PREFIX):
                    mode, _, _ = wanted.partition(" ")
                    os.chmod(self._draft, int(mode, 8))
                _invalidate_bytecode(file, self._draft)
                written = signature(self._draft)  # the original may have changed meanwhile
                os.replace(self._draft, file)
                self._synced_files[path] = written, stamp(os.lstat(file))
                self._draft = None

    @endpoint
    def end(self) -> None:
        if self._claim:
            self._save(self._record, json.dumps(self._synced_files))

    @endpoint
    def note_time(self) -> None:
        if self._claim:
            self._save(Path(time_file(self._sync)), str(self._sync.time_ns))

    @endpoint
    def refresh_caches(self, folders: Iterable[str]) -> None:
        """Opens the folders that another host has written, so that NFS forgets its cache."""
        if self._claim:
            return
        for folder in RECORDS_FOLDER, *folders:
            with contextlib.suppress(OSError):
                os.listdir(os.path.join(self._root, folder))

    def __cleanup__(self, error: Exception | None) -> None:
        if self._draft:
            Path(self._draft).unlink(missing_ok=True)
        if self._claim:
            os.rmdir(self._claim)

    def _signature_here(self, path: str) -> str | None:
        """Returns the signature of what this host has at `path`, if anything."""
        file = os.path.join(self._folder, path)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not _is_behind_link(file):
                known, known_stamp = self._synced_files.get(path, (None, []))
                return known if known_stamp == stamp(os.lstat(file)) else signature(file)
        return None

    def _start_draft(self, file: str, wanted: str) -> str:
        if _is_behind_link(file) or (os.path.isdir(file) and not os.path.islink(file)):
            raise FileExistsError(
                f"{file} on {os.uname().nodename} is a folder with other files in it, or lies "
                "behind a link that was not synced: remove that, or exclude it"
            )
        folder = os.path.dirname(file)
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".monarch-{self._token}")
        if wanted.startswith(LINK_PREFIX):
            os.symlink(wanted.removeprefix(LINK_PREFIX), draft)
        else:
            Path(draft).touch(0o600, exist_ok=False)
        return draft

    def _remove(self, path: str) -> None:
        """Removes a file and the folders that this empties, which could still be imported."""
        file = os.path.join(self._folder, path)
        _invalidate_bytecode(file)
        os.unlink(file)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.join(os.path.dirname(file), "__pycache__"))
        with contextlib.suppress(OSError):
            while path := os.path.dirname(path):
                os.rmdir(os.path.join(self._folder, path))

    def _save(self, file: Path, text: str) -> None:
        draft = file.with_name(f"{self._token}.draft")
        draft.write_text(text)
        draft.replace(file)


def _is_behind_link(file: str) -> bool:
    return os.path.realpath(os.path.dirname(file)) != os.path.dirname(file)


def _invalidate_bytecode(file: str, successor: str | None = None) -> None:
    """Keeps Python from running the cached bytecode of a file that is replaced or removed.

    It would, if the successor had the same size and the same second as its time.
    """
    if not file.endswith(".py"):
        return
    for cached in Path(file).parent.glob(f"__pycache__/{glob.escape(Path(file).stem)}.*.pyc"):
        cached.unlink(missing_ok=True)
    if successor is None:
        return
    with contextlib.suppress(FileNotFoundError):  # with PYTHONPYCACHEPREFIX, the cache is elsewhere
        later = os.lstat(file).st_mtime + 1
        if os.lstat(successor).st_mtime < later:
            os.utime(successor, (later, later), follow_symlinks=False)
