"""Replaces a checkpoint's files so that a kill at any moment leaves the old or the new one whole.

A save writes into a hidden folder of its own, whose lock it holds. If the checkpoint's folder is
new, that one is renamed. Otherwise it lies inside, since a folder may be a mount point and hold the
user's files: then one rename makes the manifest name it, and its files move out one by one.
"""

import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from monarch._base.errors import UsageError
from monarch._training.checkpoint import directory as files

MANIFEST, CATALOG = "trainer.json", "objects.pickle"
_LOCK = "trainer.lock"
_PARTIAL = re.compile(r"\.partial-[0-9a-f]{32}")
_OUR_FILE = re.compile(
    r"trainer\.json(\.tmp)?|objects\.pickle|\.metadata(\.tmp)?|__\d+_\d+\.distcp"
)


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((path / MANIFEST).read_bytes())
        manifest["format"], manifest.setdefault("files", {}).items()
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a checkpoint from save(): {error}") from None
    return manifest


def locate(path: Path, manifest: dict[str, Any], name: str) -> Path:
    """Where one of a checkpoint's files is, also if its save was killed while they moved."""
    waiting = path / manifest.get("waiting_in", "") / name
    return waiting if waiting.exists() else path / name


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A new folder for the files of the checkpoint at `path`. Killed saves' folders go first."""
    if path.exists() and not _may_be_replaced(path):
        raise UsageError(f"{path} exists and is no checkpoint, so it is left as it is")
    home = path if path.exists() else path.parent
    home.mkdir(parents=True, exist_ok=True)
    for folder in {home, path.parent}:
        with contextlib.suppress(OSError):
            _tidy(folder)
    partial = home / f".partial-{uuid.uuid4().hex}"
    try:
        with contextlib.ExitStack() as stack:
            with _alone_in(home):
                partial.mkdir()
                lock = stack.enter_context((partial / _LOCK).open("wb"))
                with contextlib.suppress(OSError):  # with no locks, nobody can take it either
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield partial
    finally:
        if _manifest_in(path).get("waiting_in") != partial.name:
            _remove(partial)


def commit(partial: Path, path: Path, manifest: dict[str, Any]) -> None:
    if not path.exists():
        _write_manifest(manifest, partial, partial)
        partial.rename(path)
        (path / _LOCK).unlink()
        files.sync(path.parent)
        return
    if partial.parent != path:  # another save has made the folder meanwhile
        partial = partial.rename(path / partial.name)
    files.sync(partial)
    with _alone_in(path):
        _finish(path)
        (path / _LOCK).unlink(missing_ok=True)  # the first save's, if that was killed at its end
        obsolete = sorted(_manifest_in(path).get("files", {}).keys() - manifest["files"].keys())
        _write_manifest(
            manifest | {"waiting_in": partial.name, "obsolete": obsolete}, partial, path
        )
        _finish(path)


def _may_be_replaced(path: Path) -> bool:
    if not path.is_dir():
        return False
    names = {each.name for each in path.iterdir() if not _PARTIAL.fullmatch(each.name)}
    is_torn = {MANIFEST, CATALOG, ".metadata"} <= names
    return is_torn or "steps" in _manifest_in(path) or names <= {"lost+found"}


def _manifest_in(folder: Path) -> dict[str, Any]:
    with contextlib.suppress(UsageError):
        return read_manifest(folder)
    return {}


def _write_manifest(manifest: dict[str, Any], partial: Path, folder: Path) -> None:
    files.write(draft := partial / f"{MANIFEST}.tmp", json.dumps(manifest, indent=2).encode())
    draft.replace(folder / MANIFEST)
    files.sync(folder)


def _finish(path: Path) -> None:
    """Moves the files of the last save out of its folder, if they are still there."""
    manifest = _manifest_in(path)
    if not _PARTIAL.fullmatch(name := str(manifest.pop("waiting_in", ""))):
        return
    (partial := path / name).mkdir(exist_ok=True)  # a copy of the checkpoint may lack it
    for file in filter(_OUR_FILE.fullmatch, manifest["files"]):
        with contextlib.suppress(FileNotFoundError):
            (partial / file).replace(path / file)
    for file in filter(_OUR_FILE.fullmatch, manifest.pop("obsolete", ())):
        (path / file).unlink(missing_ok=True)
    files.sync(path)
    _write_manifest(manifest, partial, path)
    _remove(partial)


def _tidy(folder: Path) -> None:
    """Removes what saves have left whose lock nobody holds."""
    with _alone_in(folder):
        _finish(folder)
        for partial in folder.glob(".partial-*"):
            if _PARTIAL.fullmatch(partial.name) and not partial.is_symlink():
                with contextlib.suppress(OSError):
                    if not (partial / _LOCK).exists() and (folder / MANIFEST).exists():
                        partial.rmdir()  # only if it is empty
                    with (partial / _LOCK).open("r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(partial)


def _remove(partial: Path) -> None:
    with contextlib.suppress(OSError):
        for file in [*partial.iterdir()]:
            if _OUR_FILE.fullmatch(file.name):
                file.unlink()
        (partial / _LOCK).unlink(missing_ok=True)
        partial.rmdir()


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system locks folders
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
