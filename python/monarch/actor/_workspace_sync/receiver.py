"""Writes a workspace's files on one host."""

import contextlib
import fcntl
import glob
import hashlib
import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from monarch._runtime.code.workspace import RECORDS, ROOT_VARIABLE, Copy, root_of
from monarch.actor._definition import Actor, endpoint
from monarch.actor._workspace_sync.files import LINK, signature, stamp

#: A file's path, some of its bytes, and whether they are the last.
Piece = tuple[str, bytes, bool]

_LOCK_WAIT_S, _LOCK_POLL_S = 300, 0.02


class Receiver(Actor):
    """Takes one folder at a time: `begin`, any number of `write`, and `end`."""

    def __init__(self, copy: Copy, token: str) -> None:
        self._copy, self._token, self._root = copy, token, root_of(copy.project)
        self._claim: str | None = None
        self._draft: str | None = None
        self._wanted: dict[str, str] = {}
        #: What we have put in the folder: the signature of each, and its stamp if it is there yet.
        self._ours: dict[str, tuple[str | None, list[int]]] = {}

    @endpoint
    def claim(self) -> bool:
        """True on one of the hosts that share a file system, which writes for them all."""
        claim = os.path.join(self._root, RECORDS, self._token)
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
        """The lock is held until this proc ends."""
        lock = os.open(os.path.join(self._root, RECORDS, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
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
    def begin(self, place: str, listing: dict[str, str]) -> list[str]:
        """Removes what has been deleted, and returns the paths that differ."""
        if not self._claim:
            return []
        self._folder = os.path.realpath(os.path.join(self._root, place))
        name = hashlib.sha256(os.fsencode(place)).hexdigest()[:16]
        self._record = Path(self._root, RECORDS, f"{name}.json")
        self._ours = {}
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._ours = json.loads(self._record.read_bytes())
        for path in self._ours.keys() - listing.keys():
            if self._present(path) == self._ours.pop(path)[0]:
                self._remove(path)
        self._wanted = {path: own for path, own in listing.items() if own != self._present(path)}
        # Noted first, so that what an interrupted sync has written is still removed one day.
        self._ours = {path: (own, []) for path, own in self._wanted.items()} | self._ours
        self._save(self._record, json.dumps(self._ours))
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
                if not wanted.startswith(LINK):
                    os.chmod(self._draft, int(wanted.partition(" ")[0], 8))
                _outdate_bytecode(file, self._draft)
                written = signature(self._draft)  # the original may have changed meanwhile
                os.replace(self._draft, file)
                self._ours[path], self._draft = (written, stamp(os.lstat(file))), None

    @endpoint
    def end(self) -> None:
        if self._claim:
            self._save(self._record, json.dumps(self._ours))

    @endpoint
    def note_time(self) -> None:
        if self._claim:
            self._save(Path(self._copy.time_file()), str(self._copy.time_ns))

    @endpoint
    def look_again(self, folders: Iterable[str]) -> None:
        """Opening a folder makes NFS forget what it has cached of it."""
        for folder in () if self._claim else (RECORDS, *folders):
            with contextlib.suppress(OSError):
                os.listdir(os.path.join(self._root, folder))

    def __cleanup__(self, error: Exception | None) -> None:
        if self._draft:
            Path(self._draft).unlink(missing_ok=True)
        if self._claim:
            os.rmdir(self._claim)

    def _present(self, path: str) -> str | None:
        file = os.path.join(self._folder, path)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if not _is_behind_link(file):
                known, known_stamp = self._ours.get(path, (None, []))
                return known if known_stamp == stamp(os.lstat(file)) else signature(file)
        return None

    def _start_draft(self, file: str, wanted: str) -> str:
        if _is_behind_link(file) or (os.path.isdir(file) and not os.path.islink(file)):
            raise FileExistsError(
                f"{file} on {os.uname().nodename} is a folder with other files in it, or lies "
                "behind a link that was not synced: remove that, or exclude it"
            )
        os.makedirs(folder := os.path.dirname(file), exist_ok=True)
        draft = os.path.join(folder, f".monarch-{self._token}")
        if wanted.startswith(LINK):
            os.symlink(wanted.removeprefix(LINK), draft)
        else:
            Path(draft).touch(0o600, exist_ok=False)
        return draft

    def _remove(self, path: str) -> None:
        """With the folders that this empties, each of which could be imported."""
        _outdate_bytecode(file := os.path.join(self._folder, path))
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


def _outdate_bytecode(file: str, successor: str | None = None) -> None:
    """Python takes bytecode for current if the source has the same size and second."""
    if not file.endswith(".py"):
        return
    for cached in Path(file).parent.glob(f"__pycache__/{glob.escape(Path(file).stem)}.*.pyc"):
        cached.unlink(missing_ok=True)
    with contextlib.suppress(FileNotFoundError):  # for PYTHONPYCACHEPREFIX
        if successor and os.lstat(successor).st_mtime < (later := os.lstat(file).st_mtime + 1):
            os.utime(successor, (later, later), follow_symlinks=False)
