"""A run's `checkpoint_dir` holds its last few checkpoints, each in a folder named for its step.

The directory may hold the user's files too, under any name and also inside a checkpoint. Only what
a run has written is ever removed, moved or counted.
"""

import contextlib
import dataclasses
import fcntl
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from monarch._base.errors import UsageError
from monarch._training.checkpoint import frozen, staging
from monarch._training.checkpoint.format1 import TRAINER_MANIFEST
from monarch._training.checkpoint.manifest import (
    CHECKPOINT_FILE,
    MANIFEST,
    SKELETON,
    DamagedCheckpointError,
    Manifest,
    Writer,
    file_checksum,
    readable_fields,
)
from monarch._training.checkpoint.paths import Location

# The suffix is for a step whose usual name the user had taken.
_CHECKPOINT_NAME = re.compile(r"step-([0-9]+)(-monarch-[0-9a-f]{8})?")
MARKER_NAME = re.compile(r"\.run-[0-9a-f]{32}")
# How long the process of a run that was killed may still hold the lock.
_LOCK_WAIT_S = 5
_LOCK_POLL_INTERVAL_S = 0.05


class DirectoryLock:
    """A `DirectoryLock` is held until `release`, or else until this process ends."""

    descriptor: int | None = None

    def release(self) -> None:
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):  # or a forked child would go on holding it
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


class CheckpointDirectory:
    """A `CheckpointDirectory` is the `Destination` that keeps a run's newest `keep` checkpoints.

    It serves one run at a time, which an empty marker file names. So its saves need no locks,
    which a stalled replica would go on holding.
    """

    def __init__(self, path: str | os.PathLike[str], run_id: str, keep: int | None = None) -> None:
        self.path = Path(path)
        self._marker = self.path / f".run-{run_id}"
        self._keep = keep

    def lock(self) -> "DirectoryLock | None":
        """Keeps other runs of this machine out, or returns None if one is at work here.

        If the directory cannot be reached from here, it is left to the hosts that have it to guard
        it.
        """
        lock = DirectoryLock()
        with contextlib.suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            lock.descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
            deadline = time.monotonic() + _LOCK_WAIT_S
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return lock
                time.sleep(_LOCK_POLL_INTERVAL_S)
            lock.release()
            return None
        return lock

    def claim(self) -> None:
        """Takes the directory over from earlier runs."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for marker in self._markers():
                if marker != self._marker:
                    marker.unlink()
            self._remove_partials()
            self._remove_unused_frozen()
            self._marker.touch()
        except OSError as error:
            raise UsageError(f"cannot write to the checkpoint_dir: {error}") from None

    def is_claimed(self) -> bool:
        return self._marker.exists()

    def newest_first(self) -> list[Path]:
        """Lists what a run may resume from, which includes the user's links and copies."""
        steps = {each: step_of(each) for each in sorted(self.path.iterdir())}
        found = {each: step for each, step in steps.items() if step is not None}
        return sorted(found, key=lambda each: -found[each])

    def start_seed(self) -> int | None:
        """Returns the seed from which the ranks of the stored run started, if there is one."""
        return start_seed_in(self.newest_first)

    def at(self, name: str) -> staging.CheckpointPath:
        """Returns the destination for a checkpoint in this directory that is no step's."""
        return staging.CheckpointPath(self.path / name)

    @contextlib.contextmanager
    def stage(self, step: int) -> Iterator[Path]:
        """Also removes what killed saves have left, so no other save may be under way."""
        if self.is_claimed():
            self._remove_partials()
        partial = staging.new_partial(self.path)
        partial.mkdir(parents=True)
        try:
            yield partial
        finally:
            staging.remove_partial(partial)

    def commit(self, partial: Location, manifest: Manifest) -> None:
        assert isinstance(partial, Path)
        if not self.is_claimed() and self._markers():
            raise OSError(f"another run has taken over {self.path}")
        self._marker.touch()  # the directory may have been emptied
        # The step is there already if an earlier writer died before it could report its success.
        if all(step_of(each) != manifest.step for each in self._written_by_runs()):
            name = usual_name(manifest.step)
            if os.path.lexists(self.path / name):
                name += f"-monarch-{uuid.uuid4().hex[:8]}"
            named = dataclasses.replace(manifest, details=manifest.details | {"folder": name})
            staging.publish(partial, self.path / name, named)
        if self._keep is not None:
            for old in self._written_by_runs()[self._keep :]:
                with contextlib.suppress(OSError, DamagedCheckpointError, UsageError):
                    _remove_checkpoint(old)
        self._remove_unused_frozen()

    def set_aside(self, checkpoint: Location) -> None:
        """Moves a damaged checkpoint's files to where no run looks, if a run has written them."""
        assert isinstance(checkpoint, Path)
        if _is_written_by_a_run(checkpoint):
            aside = self.path / f"damaged-{checkpoint.name}-{uuid.uuid4().hex[:8]}"
            aside.mkdir()
            for file in staging.checkpoint_files_in(checkpoint):
                file.rename(aside / file.name)
            _remove_if_empty(checkpoint)

    def _remove_partials(self) -> None:
        for partial in staging.partials_in(self.path):
            with contextlib.suppress(OSError):
                if all(CHECKPOINT_FILE.fullmatch(each.name) for each in partial.iterdir()):
                    # Under another name, a writer that is being killed cannot commit it.
                    staging.remove_partial(partial.rename(staging.new_partial(self.path)))

    def _remove_unused_frozen(self) -> None:
        with contextlib.suppress(OSError, DamagedCheckpointError, UsageError):
            for folder in frozen.unused_in([*self.path.iterdir()]):
                _remove_checkpoint(folder)

    def _written_by_runs(self) -> list[Path]:
        return list(filter(_is_written_by_a_run, self.newest_first()))

    def _markers(self) -> list[Path]:
        named = (each for each in self.path.glob(".run-*") if MARKER_NAME.fullmatch(each.name))
        files = (each for each in named if each.is_file() and not each.is_symlink())
        return [each for each in files if not each.stat().st_size]


def usual_name(step: int) -> str:
    return f"step-{step:08}"


def start_seed_in(newest_first: Callable[[], Sequence[Location]]) -> int | None:
    with contextlib.suppress(OSError):
        for checkpoint in newest_first():
            seed = readable_fields(checkpoint).get("start_seed")
            if isinstance(seed, int):
                return seed
    return None


def step_of(folder: Location) -> int | None:
    """Returns the step of a checkpoint, whole or damaged, and None for anything else."""
    name = _CHECKPOINT_NAME.fullmatch(folder.name)
    if not name:
        return None
    fields = readable_fields(folder)
    step = fields.get("step")
    if isinstance(step, int):
        return step
    return int(name[1]) if fields or os.path.exists(str(folder / SKELETON)) else None


def _is_written_by_a_run(checkpoint: Path) -> bool:
    """Tells whether it still has the name that a run gave it, and so is no copy and no link."""
    step = step_of(checkpoint)
    if step is None or checkpoint.is_symlink():
        return False
    fields = readable_fields(checkpoint)
    if (checkpoint / TRAINER_MANIFEST).exists():
        return False
    if fields.get("writer") == Writer.PARALLEL.value:  # one from `save` has no such field
        return bool(checkpoint.name == fields.get("folder"))
    return bool(checkpoint.name == fields.get("folder", usual_name(step)))


def _remove_checkpoint(checkpoint: Path) -> None:
    """Removes the manifest last, so that the next save finishes a removal that was cut short."""
    written_at = (checkpoint / MANIFEST).stat().st_mtime_ns
    checksums = Manifest.read(checkpoint).files
    for file in staging.checkpoint_files_in(checkpoint):
        # A file that is newer than the manifest may be the user's, saved under the same name.
        if file.name in checksums and (
            file.stat().st_mtime_ns <= written_at or file_checksum(file) == checksums[file.name]
        ):
            file.unlink()
    (checkpoint / MANIFEST).unlink()
    _remove_if_empty(checkpoint)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
