"""The files of a run's checkpoints. A checkpoint has its name only while it is whole."""

import contextlib
import json
import os
import re
import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any

from monarch.ft._options import Refusal

FORMAT = 1
MANIFEST = "monarch.json"
_CHUNK_BYTES = 1 << 22


class Damage(Exception):
    pass


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute form of a path that the user has given. A URL is refused."""
    text = os.fsdecode(path)
    # A `Path` has made one slash out of a URL's two.
    if "://" in text or re.match(r"[A-Za-z][A-Za-z0-9+.:-]*:/", text):
        raise Refusal(
            f"{text} is a URL, but checkpoints need a folder of the file system. Mount that "
            "storage on every host, or use a shared folder and copy from there"
        )
    return Path(os.path.abspath(os.path.expanduser(text)))


class Folder:
    def __init__(self, path: str | os.PathLike[str], run_id: str) -> None:
        self.path = Path(path)
        self._marker = self.path / f".run-{run_id}"

    def claim(self) -> None:
        """Clears away what earlier runs, and dead replicas, left half done."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for marker in self.path.glob(".run-*"):
                if marker != self._marker:
                    marker.unlink()
            for partial in self.path.glob(".partial-*"):
                shutil.rmtree(partial, ignore_errors=True)
            self._marker.touch()
        except OSError as error:
            raise Refusal(f"cannot write to the checkpoint_dir: {error}") from None

    def is_claimed(self) -> bool:
        return self._marker.exists()

    def newest_first(self) -> list[Path]:
        found = [each for each in self.path.iterdir() if re.fullmatch(r"step-[0-9]+", each.name)]
        return sorted(found, key=lambda each: -int(each.name.removeprefix("step-")))

    def new_partial(self) -> Path:
        return self.path / f".partial-{uuid.uuid4().hex}"

    def complete(self, partial: Path, manifest: dict[str, Any], keep: int) -> None:
        if not self.is_claimed() and any(self.path.glob(".run-*")):
            raise OSError(f"another run has taken over {self.path}")
        self._marker.touch()  # the folder may have been emptied
        write(partial / MANIFEST, json.dumps({"format": FORMAT} | manifest, indent=2).encode())
        sync(partial)
        target = self.path / f"step-{manifest['step']:08}"
        if target.exists():  # its writer died before it could say so
            shutil.rmtree(partial)
        else:
            partial.rename(target)
        sync(self.path)
        for old in self.newest_first()[keep:]:
            with contextlib.suppress(OSError):
                shutil.rmtree(old.rename(self.new_partial()))

    def set_aside(self, checkpoint: Path) -> None:
        checkpoint.rename(self.path / f"damaged-{checkpoint.name}-{uuid.uuid4().hex[:8]}")


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((checkpoint / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise Refusal(
                f"{checkpoint} has the format {manifest['format']!r}, and this release of "
                f"monarch-cpp reads only {FORMAT}"
            )
        manifest["files"].items(), manifest["sampling"].items(), int(manifest["step"])
    except Refusal:
        raise
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damage(f"{MANIFEST} cannot be read: {error!r}") from None
    return manifest


def checksum(file: Path) -> int:
    value = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return value


def write(file: Path, data: bytes) -> None:
    file.write_bytes(data)
    sync(file)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
