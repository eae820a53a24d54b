"""The manifest, `monarch.json`, says what a checkpoint is and lists its files' checksums."""

import contextlib
import enum
import json
import re
import zlib
from dataclasses import dataclass, field
from typing import Any

from monarch._base.errors import UsageError
from monarch._training.checkpoint import format1
from monarch._training.checkpoint.paths import Location, UrlPath

FORMAT = 2
MANIFEST = "monarch.json"
#: Rank 0's pickle of all that is no tensor.
SKELETON = "objects.pickle"
#: The index of torch's distributed checkpoint.
DCP_METADATA = ".metadata"
#: Only files with these names are ever moved or removed.
CHECKPOINT_FILE = re.compile(
    r"monarch\.json(\.tmp)?|objects(\.\d+)?\.pickle|\.metadata(\.tmp)?|__\d+_\d+\.distcp"
)
_CHUNK_BYTES = 1 << 22


class DamagedCheckpointError(Exception):
    """A file of a checkpoint is missing, cannot be parsed, or has changed since it was written."""


class Writer(enum.Enum):
    """A `Writer` is the package that saved a checkpoint, which decides what its skeleton holds."""

    FT = "monarch.ft"
    PARALLEL = "monarch.parallel"


@dataclass(frozen=True)
class Manifest:
    """A `Manifest` holds the fields of `monarch.json`."""

    writer: Writer
    #: How many steps the run had taken, and how many samples it had read.
    step: int
    samples: int
    #: The fields of the run's `Sampling`, and from `monarch.ft` also its `global_batch`.
    sampling: dict[str, Any]
    #: Further fields, which only the writer knows. In the file they stand beside the others.
    details: dict[str, Any] = field(default_factory=dict)
    #: The CRC-32 of each other file, by its name.
    files: dict[str, int] = field(default_factory=dict)
    format: int = FORMAT
    #: While a save replaces a checkpoint in place: the subfolder in which some of the new files
    #: may still be, and the old files that are yet to be removed. At a URL, all stay in it.
    staged_in: str = ""
    obsolete: tuple[str, ...] = ()

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        """Raises `DamagedCheckpointError`, or `UsageError` if its format is a later one."""
        try:
            fields = _read_fields(folder)
            version = fields.pop("format")
            if version not in (1, FORMAT):
                raise UsageError(
                    f"{folder} has the format {version!r}, and this release of monarch-cpp "
                    f"reads only those up to {FORMAT}"
                )
            return cls(
                format=version,
                writer=Writer(fields.pop("writer")),
                step=int(fields.pop("step")),
                samples=int(fields.pop("samples")),
                sampling=dict(fields.pop("sampling").items()),
                files=dict(fields.pop("files").items()),
                staged_in=str(fields.pop("staged_in", "")),
                obsolete=tuple(fields.pop("obsolete", ())),
                details=fields,
            )
        except UsageError:
            raise
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(f"{MANIFEST} cannot be read: {error!r}") from None

    def to_json(self) -> bytes:
        fields = {
            "format": self.format,
            "writer": self.writer.value,
            "step": self.step,
            "samples": self.samples,
            "sampling": self.sampling,
            **self.details,
            "files": self.files,
        }
        if self.staged_in:
            fields |= {"staged_in": self.staged_in, "obsolete": self.obsolete}
        return json.dumps(fields, indent=2).encode()

    def locate(self, folder: Location, name: str) -> Location:
        """Finds a file of the checkpoint, also if its save was killed while the files moved."""
        staged = folder / self.staged_in / name
        return staged if isinstance(staged, UrlPath) or staged.exists() else folder / name


def readable_fields(folder: Location) -> dict[str, Any]:
    """Returns what can be read of a manifest, even of a damaged one or one of a later format."""
    # A server that fails to answer must not make a checkpoint look absent.
    absent = FileNotFoundError if isinstance(folder, UrlPath) else OSError
    with contextlib.suppress(absent, ValueError):
        fields = json.loads((folder / MANIFEST).read_bytes())
        if isinstance(fields, dict) and "format" in fields:
            return fields
    return {}


def _read_fields(folder: Location) -> dict[str, Any]:
    trainer_manifest = folder / format1.TRAINER_MANIFEST
    if not (folder / MANIFEST).exists() and trainer_manifest.exists():
        return format1.upgrade_trainer_manifest(json.loads(trainer_manifest.read_bytes()))
    fields: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
    return format1.upgrade_ft_manifest(fields) if fields["format"] == 1 else fields


def skeleton_name(rank: int) -> str:
    return f"objects.{rank}.pickle" if rank else SKELETON


def file_checksum(file: Location) -> int:
    value = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return value
