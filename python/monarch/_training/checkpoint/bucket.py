"""This module commits checkpoints at a URL, where nothing can be renamed or locked.

Each save writes its files in a subfolder with a new name. It then writes the manifest, which names
that subfolder. A bucket shows an object whole or not at all, so that one write is the commit.
"""

import contextlib
import dataclasses
import re
import uuid
from collections.abc import Collection, Iterator

from monarch._base.errors import UsageError
from monarch._training.checkpoint import frozen
from monarch._training.checkpoint.directory import (
    MARKER_NAME,
    DirectoryLock,
    start_seed_in,
    step_of,
    usual_name,
)
from monarch._training.checkpoint.manifest import (
    CHECKPOINT_FILE,
    MANIFEST,
    Manifest,
    readable_fields,
)
from monarch._training.checkpoint.paths import Location, UrlPath

_DATA_NAME = re.compile(r"data-[0-9a-f]{32}")


class BucketPath:
    """A `BucketPath` is a destination at a URL, whose checkpoint is replaced."""

    def __init__(self, path: UrlPath) -> None:
        self._path = path

    @contextlib.contextmanager
    def stage(self, step: int) -> Iterator[UrlPath]:
        fields = readable_fields(self._path)
        if "folder" in fields:
            raise UsageError(f"{self._path} is a checkpoint that a run may need, so it is left")
        if not fields and any(not _DATA_NAME.fullmatch(e.name) for e in self._path.iterdir()):
            raise UsageError(f"{self._path} exists and is no checkpoint, so it is left as it is")
        with _staged(self._path) as partial:
            yield partial

    def commit(self, partial: Location, manifest: Manifest) -> None:
        _publish(self._path, partial, manifest)


class BucketDirectory:
    """A `BucketDirectory` is what a `CheckpointDirectory` is, at a URL."""

    def __init__(self, path: UrlPath, run_id: str, keep: int | None = None) -> None:
        self.path = path
        self._marker = path / f".run-{run_id}"
        self._keep = keep

    def lock(self) -> DirectoryLock:
        """Keeps nobody out. A later run takes over, and this one's saves then fail."""
        return DirectoryLock()

    def claim(self) -> None:
        try:
            self._marker.write_bytes(b"")
            for marker in self._markers():
                if marker != self._marker:
                    marker.unlink()
            self._remove_unused()
        except OSError as error:
            raise UsageError(f"cannot write to the checkpoint_dir {self.path}: {error}") from None

    def is_claimed(self) -> bool:
        return self._marker.exists()

    def newest_first(self) -> list[UrlPath]:
        steps = {each: step_of(each) for each in sorted(self.path.iterdir())}
        found = {each: step for each, step in steps.items() if step is not None}
        return sorted(found, key=lambda each: -found[each])

    def start_seed(self) -> int | None:
        return start_seed_in(self.newest_first)

    def at(self, name: str) -> BucketPath:
        return BucketPath(self.path / name)

    @contextlib.contextmanager
    def stage(self, step: int) -> Iterator[UrlPath]:
        name = usual_name(step)
        if (self.path / name / MANIFEST).exists():
            name += f"-monarch-{uuid.uuid4().hex[:8]}"
        with _staged(self.path / name) as partial:
            yield partial

    def commit(self, partial: Location, manifest: Manifest) -> None:
        if not self.is_claimed() and self._markers():
            raise OSError(f"another run has taken over {self.path}")
        self._marker.write_bytes(b"")
        # The step is there already if an earlier writer died before it could report its success.
        if all(step_of(each) != manifest.step for each in self._written_by_runs()):
            name = partial.parent.name
            named = dataclasses.replace(manifest, details=manifest.details | {"folder": name})
            _publish(self.path / name, partial, named)
        with contextlib.suppress(OSError):  # the next save tries again
            for old in self._written_by_runs()[self._keep :] if self._keep else ():
                (old / MANIFEST).unlink()
            self._remove_unused()

    def set_aside(self, checkpoint: Location) -> None:
        """Moves a damaged checkpoint's manifest to where no run looks. Its files stay."""
        if checkpoint in self._written_by_runs():
            manifest = self.path / checkpoint.name / MANIFEST
            (manifest.parent / f"damaged-{MANIFEST}").write_bytes(manifest.read_bytes())
            manifest.unlink()

    def _remove_unused(self) -> None:
        """Removes the files of killed saves and of old checkpoints, and their frozen weights."""
        folders = self.path.iterdir()
        for folder in frozen.unused_in(folders):
            (folder / MANIFEST).unlink()
        for folder in folders:
            is_ours = re.fullmatch(r"step-\d{8,}(-monarch-\w{8})?", folder.name)
            if is_ours or frozen.NAME.fullmatch(folder.name):
                names = {each.name for each in folder.iterdir()}
                if names.isdisjoint({MANIFEST, f"damaged-{MANIFEST}"}):
                    _remove_data(folder)
                    folder.remove_if_empty()

    def _written_by_runs(self) -> list[UrlPath]:
        return [e for e in self.newest_first() if readable_fields(e).get("folder") == e.name]

    def _markers(self) -> list[UrlPath]:
        return [each for each in self.path.iterdir() if MARKER_NAME.fullmatch(each.name)]


@contextlib.contextmanager
def _staged(checkpoint: UrlPath) -> Iterator[UrlPath]:
    """What a failed save leaves goes at the next, since its commit may still be on its way."""
    partial = checkpoint / f"data-{uuid.uuid4().hex}"
    (partial / f"{MANIFEST}.tmp").write_bytes(b"")  # so that all ranks can see the folder
    yield partial


def _publish(checkpoint: UrlPath, partial: Location, manifest: Manifest) -> None:
    for name in manifest.files:  # another save to this place may have removed them
        if not (partial / name).exists():
            raise OSError(f"{partial / name} was removed while the checkpoint was written")
    staged = dataclasses.replace(manifest, staged_in=partial.name)
    (checkpoint / MANIFEST).write_bytes(staged.to_json())
    with contextlib.suppress(OSError):
        (partial / f"{MANIFEST}.tmp").unlink()
        # Another save may have committed since.
        _remove_data(checkpoint, {partial.name, readable_fields(checkpoint).get("staged_in")})


def _remove_data(checkpoint: UrlPath, kept: Collection[object] = ()) -> None:
    for folder in checkpoint.iterdir():
        if _DATA_NAME.fullmatch(folder.name) and folder.name not in kept:
            for file in folder.iterdir():
                if CHECKPOINT_FILE.fullmatch(file.name):
                    file.unlink()
            folder.remove_if_empty()
