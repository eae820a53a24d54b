"""Staging commits a checkpoint so that a kill at any moment leaves the old or the new one whole.

A save writes into a hidden *partial* folder of its own. If the checkpoint's path is free, that
folder is renamed to it. Otherwise the partial folder lies inside the checkpoint, which may be a
mount point and may hold the user's files. One rename then makes the manifest point to it, and its
files move out one by one.
"""

import contextlib
import dataclasses
import fcntl
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from monarch._base.errors import UsageError
from monarch._training.checkpoint.format1 import TRAINER_MANIFEST
from monarch._training.checkpoint.manifest import (
    CHECKPOINT_FILE,
    DCP_METADATA,
    MANIFEST,
    SKELETON,
    DamagedCheckpointError,
    Manifest,
    Writer,
)
from monarch._training.checkpoint.paths import Location, naming_file

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{32}")
#: A live save holds the lock on this file in its partial folder.
_LOCK = "monarch.lock"


class Destination(Protocol):
    """A `Destination` decides where a checkpoint goes. Only rank 0 calls it."""

    def stage(self, step: int) -> contextlib.AbstractContextManager[Location]:
        """Makes an empty partial folder, and removes it at the end unless it was committed."""

    def commit(self, partial: Location, manifest: Manifest) -> None:
        """Makes a checkpoint of the files in `partial`, in one atomic step."""


class CheckpointPath:
    """A `CheckpointPath` is a destination that the user has named, whose checkpoint is replaced.

    Other saves may be at work in the same place, so a partial folder is removed only if nobody
    holds its lock.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def stage(self, step: int) -> Iterator[Path]:
        path = self._path
        if path.exists():
            _require_replaceable(path)
        home = path if path.exists() else path.parent
        home.mkdir(parents=True, exist_ok=True)
        for folder in {home, path.parent}:
            with contextlib.suppress(OSError):
                _remove_abandoned(folder)
        partial = new_partial(home)
        try:
            with contextlib.ExitStack() as stack:
                with _locked(home):
                    partial.mkdir()
                    lock = stack.enter_context((partial / _LOCK).open("wb"))
                    # Where the file system has no locks, no other save can take this one either.
                    with contextlib.suppress(OSError):
                        fcntl.flock(lock, fcntl.LOCK_EX)
                yield partial
        finally:
            with contextlib.suppress(OSError):
                manifest = _manifest_if_any(path)
                if manifest is None or manifest.staged_in != partial.name:
                    remove_partial(partial)

    def commit(self, partial: Location, manifest: Manifest) -> None:
        assert isinstance(partial, Path)
        path = self._path
        if not path.exists():
            publish(partial, path, manifest)
            (path / _LOCK).unlink(missing_ok=True)
            return
        if partial.parent != path:  # another save has made the folder meanwhile
            partial = partial.rename(path / partial.name)
        _sync(partial)
        with _locked(path):
            _finish_replacing(path)
            # The first save leaves its lock here if it is killed just after its rename.
            (path / _LOCK).unlink(missing_ok=True)
            obsolete = tuple(sorted(_files_of(path) - manifest.files.keys()))
            staged = dataclasses.replace(manifest, staged_in=partial.name, obsolete=obsolete)
            _write_manifest(staged, partial, path)
            _finish_replacing(path)


def new_partial(parent: Path) -> Path:
    """Returns a new name for a partial folder."""
    return parent / f".partial-{uuid.uuid4().hex}"


def partials_in(folder: Path) -> list[Path]:
    named = (each for each in folder.glob(".partial-*") if _PARTIAL.fullmatch(each.name))
    return [each for each in named if not each.is_symlink()]


def remove_partial(partial: Path) -> None:
    """Removes what a save has written there, and the folder unless it holds other files."""
    with contextlib.suppress(OSError):
        for file in checkpoint_files_in(partial):
            file.unlink()
        (partial / _LOCK).unlink(missing_ok=True)
        partial.rmdir()


def publish(partial: Path, path: Path, manifest: Manifest) -> None:
    """Turns a partial folder into the checkpoint at `path`, which must not exist."""
    _write_manifest(manifest, partial, partial)
    partial.rename(path)
    _sync(path.parent)


def checkpoint_files_in(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if CHECKPOINT_FILE.fullmatch(each.name)]


def write_durably(file: Location, data: bytes) -> None:
    with naming_file(file):
        file.write_bytes(data)
        if isinstance(file, Path):
            _sync(file)


def _require_replaceable(path: Path) -> None:
    if path.is_dir():
        names = {each.name for each in path.iterdir() if not _PARTIAL.fullmatch(each.name)}
        manifest = _manifest_if_any(path)
        if manifest and (manifest.writer is Writer.FT or "folder" in manifest.details):
            raise UsageError(
                f"{path} is a checkpoint that a run of {manifest.writer.value} may need, so it is "
                "left as it is"
            )
        is_torn = {SKELETON, DCP_METADATA} <= names and {MANIFEST, TRAINER_MANIFEST} & names
        if manifest or is_torn or names <= {"lost+found"}:
            return
    raise UsageError(f"{path} exists and is no checkpoint, so it is left as it is")


def _manifest_if_any(folder: Path) -> Manifest | None:
    """An I/O error is raised, since the manifest may name a partial folder that must stay."""
    with contextlib.suppress(DamagedCheckpointError, UsageError):
        return Manifest.read(folder)
    return None


def _files_of(folder: Path) -> set[str]:
    """Lists the files of the checkpoint that is there, apart from `monarch.json`."""
    manifest = _manifest_if_any(folder)
    if manifest is None:
        return set()
    return {*manifest.files, TRAINER_MANIFEST} if manifest.format == 1 else {*manifest.files}


def _write_manifest(manifest: Manifest, partial: Path, folder: Path) -> None:
    draft = partial / f"{MANIFEST}.tmp"
    write_durably(draft, manifest.to_json())
    draft.replace(folder / MANIFEST)
    _sync(folder)


def _finish_replacing(path: Path) -> None:
    """Moves the files of the last save out of its partial folder, if they are still there."""
    manifest = _manifest_if_any(path)
    if manifest is None or not _PARTIAL.fullmatch(manifest.staged_in):
        return
    partial = path / manifest.staged_in
    partial.mkdir(exist_ok=True)  # a copy of the checkpoint may lack it
    for name in filter(CHECKPOINT_FILE.fullmatch, manifest.files):
        with contextlib.suppress(FileNotFoundError):
            (partial / name).replace(path / name)
    for name in manifest.obsolete:
        if CHECKPOINT_FILE.fullmatch(name) or name == TRAINER_MANIFEST:
            (path / name).unlink(missing_ok=True)
    _sync(path)
    _write_manifest(dataclasses.replace(manifest, staged_in="", obsolete=()), partial, path)
    remove_partial(partial)


def _remove_abandoned(folder: Path) -> None:
    """Removes the partial folders of killed saves, which are those whose lock nobody holds."""
    with _locked(folder):
        _finish_replacing(folder)
        for partial in partials_in(folder):
            with contextlib.suppress(OSError):
                if not (partial / _LOCK).exists() and (folder / MANIFEST).exists():
                    partial.rmdir()  # which fails unless it is empty
                with (partial / _LOCK).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_partial(partial)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system locks folders
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
