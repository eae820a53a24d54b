"""The files of a run's checkpoints. A checkpoint has its name only once it is whole.

The folder may hold the user's files too, under any name and also inside a checkpoint. Only what a
run has written is ever removed, moved or counted.
"""

import contextlib
import json
import os
import re
import uuid
import zlib
from pathlib import Path
from typing import Any

from monarch._base.errors import UsageError

FORMAT = 2
MANIFEST = "monarch.json"
#: All that is no tensor. It names each tensor by its key in torch's files.
SKELETON = "objects.pickle"
#: How each DTensor was laid out.
LAYOUTS = "dtensors.pickle"
_FORMATS_READ = 1, FORMAT
_OUR_FILE = re.compile(
    r"monarch\.json|objects(\.\d+)?\.pickle|dtensors\.pickle|\.metadata(\.tmp)?|__\d+_\d+\.distcp"
)
# The second form is for a step whose name the user had taken.
_CHECKPOINT = re.compile(r"step-([0-9]+)(-monarch-[0-9a-f]{8})?")
_CHUNK_BYTES = 1 << 22


class Damage(Exception):
    pass


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute form of a path that the user has given. A URL is refused."""
    text = os.fsdecode(path)
    # A `Path` has made one slash out of a URL's two.
    if "://" in text or re.match(r"[A-Za-z][A-Za-z0-9+.:-]*:/", text):
        raise UsageError(
            f"{text} is a URL, but checkpoints need a folder of the file system. Mount that "
            "storage on every host, or use a shared folder and copy from there"
        )
    return Path(os.path.abspath(os.path.expanduser(text)))


class Folder:
    def __init__(self, path: str | os.PathLike[str], run_id: str) -> None:
        self.path = Path(path)
        self._marker = self.path / f".run-{run_id}"

    def claim(self) -> None:
        """Takes the folder over from earlier runs."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            for marker in self._markers():
                if marker != self._marker:
                    marker.unlink()
            self.clear_partials()
            self._marker.touch()
        except OSError as error:
            raise UsageError(f"cannot write to the checkpoint_dir: {error}") from None

    def is_claimed(self) -> bool:
        return self._marker.exists()

    def newest_first(self) -> list[Path]:
        """What a run may go on from. That includes the user's links to checkpoints, and copies."""
        steps = {each: _step_of(each) for each in sorted(self.path.iterdir())}
        found = {each: step for each, step in steps.items() if step is not None}
        return sorted(found, key=lambda each: -found[each])

    def start_seed(self) -> int | None:
        """What the ranks' generators started from in the run that is here, if there is one."""
        with contextlib.suppress(OSError):
            for checkpoint in self.newest_first():
                if isinstance(seed := _manifest_in(checkpoint).get("start_seed"), int):
                    return seed
        return None

    def new_partial(self) -> Path:
        return self.path / f".partial-{uuid.uuid4().hex}"

    def clear_partials(self) -> None:
        """Removes what saves have left half done. None of this run's may be under way."""
        for partial in self._named(r"\.partial-[0-9a-f]{32}"):
            with contextlib.suppress(OSError):
                if all(_OUR_FILE.fullmatch(each.name) for each in partial.iterdir()):
                    # Under another name, a writer that is being killed cannot complete it.
                    remove(partial.rename(self.new_partial()))

    def complete(self, partial: Path, manifest: dict[str, Any], keep: int) -> None:
        if not self.is_claimed() and self._markers():
            raise OSError(f"another run has taken over {self.path}")
        self._marker.touch()  # the folder may have been emptied
        step = manifest["step"]
        if any(_step_of(each) == step for each in self._written()):
            remove(partial)  # an earlier writer died before it could say that it had finished
        else:
            self._name(partial, manifest)
        for old in self._written()[keep:]:
            with contextlib.suppress(OSError, Damage, UsageError):
                _prune(old)

    def set_aside(self, checkpoint: Path) -> None:
        if _is_written_by_a_run(checkpoint):
            aside = self.path / f"damaged-{checkpoint.name}-{uuid.uuid4().hex[:8]}"
            aside.mkdir()
            for file in _our_files(checkpoint):
                file.rename(aside / file.name)
            _remove_if_empty(checkpoint)

    def _name(self, partial: Path, manifest: dict[str, Any]) -> None:
        usual = _usual_name(manifest["step"])
        for name in usual, f"{usual}-monarch-{uuid.uuid4().hex[:8]}":
            stored = {"format": FORMAT, "folder": name} | manifest
            write(partial / MANIFEST, json.dumps(stored, indent=2).encode())
            sync(partial)
            if not os.path.lexists(self.path / name):
                break
        partial.rename(self.path / name)
        sync(self.path)

    def _written(self) -> list[Path]:
        return list(filter(_is_written_by_a_run, self.newest_first()))

    def _markers(self) -> list[Path]:
        found = self._named(r"\.run-[0-9a-f]{32}")
        return [each for each in found if each.is_file() and not each.stat().st_size]

    def _named(self, pattern: str) -> list[Path]:
        found = (each for each in self.path.glob(".*") if re.fullmatch(pattern, each.name))
        return [each for each in found if not each.is_symlink()]


def remove(partial: Path) -> None:
    with contextlib.suppress(OSError):
        for file in _our_files(partial):
            file.unlink()
        partial.rmdir()


def _usual_name(step: int) -> str:
    return f"step-{step:08}"


def _manifest_in(folder: Path) -> dict[str, Any]:
    """Whatever can be read of it."""
    with contextlib.suppress(OSError, ValueError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if isinstance(manifest, dict) and "format" in manifest:
            return manifest
    return {}


def _step_of(folder: Path) -> int | None:
    """None unless it is a checkpoint, whole or damaged."""
    if not (name := _CHECKPOINT.fullmatch(folder.name)):
        return None
    manifest = _manifest_in(folder)
    if isinstance(step := manifest.get("step"), int):
        return step
    # The trainer of `monarch.parallel` writes a skeleton too, with a manifest of its own.
    is_torn = os.path.exists(folder / SKELETON) and not os.path.exists(folder / "trainer.json")
    return int(name[1]) if manifest or is_torn else None


def _is_written_by_a_run(checkpoint: Path) -> bool:
    """Whether it still has the name that a run gave it, and so is no copy and no link."""
    step = _step_of(checkpoint)
    if step is None or checkpoint.is_symlink():
        return False
    return bool(checkpoint.name == _manifest_in(checkpoint).get("folder", _usual_name(step)))


def _prune(checkpoint: Path) -> None:
    """The manifest goes last, so that the next save finishes a removal that was cut short."""
    written_at = (checkpoint / MANIFEST).stat().st_mtime_ns
    checksums = read_manifest(checkpoint)["files"]
    for file in _our_files(checkpoint):
        # One that is newer may be the user's, saved under the same name.
        if file.name in checksums and (
            file.stat().st_mtime_ns <= written_at or checksum(file) == checksums[file.name]
        ):
            file.unlink()
    (checkpoint / MANIFEST).unlink()
    _remove_if_empty(checkpoint)


def _our_files(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if _OUR_FILE.fullmatch(each.name)]


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = json.loads((checkpoint / MANIFEST).read_bytes())
        if manifest["format"] not in _FORMATS_READ:
            raise UsageError(
                f"{checkpoint} has the format {manifest['format']!r}, and this release of "
                f"monarch-cpp reads only those up to {FORMAT}"
            )
        manifest["files"].items(), manifest["sampling"].items(), int(manifest["step"])
    except UsageError:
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
