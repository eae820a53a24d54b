"""The checkpoint reader verifies a checkpoint of any format, and gives its tensors and skeleton."""

from collections.abc import Mapping
from typing import Any

from monarch._groups.groups import gather
from monarch._training.checkpoint import dcp
from monarch._training.checkpoint.manifest import (
    SKELETON,
    DamagedCheckpointError,
    Manifest,
    file_checksum,
    skeleton_name,
)
from monarch._training.checkpoint.paths import Location
from monarch._training.sharded_state import TensorPieces


class CheckpointReader:
    """A `CheckpointReader` reads one checkpoint. Every rank of the group, if any, has one."""

    def __init__(self, path: Location, group: Any) -> None:
        self.path = path
        self.manifest = Manifest.read(path)
        self._group = group

    @classmethod
    def verified(cls, path: Location, group: Any) -> "CheckpointReader":
        """Opens a checkpoint whose files are all as they were written. It is collective.

        Each rank checks a share of the files, and all raise `DamagedCheckpointError` if one fails.
        """
        damage = ""
        try:
            reader = cls(path, group)
            listed = sorted(reader.manifest.files.items())
            for name, checksum in listed[group.rank() :: group.size()] if group else listed:
                reader._verify_file(name, checksum)
        except DamagedCheckpointError as error:
            damage = str(error)
        for rank_damage in gather(group, damage) if group else [damage]:
            if rank_damage:
                raise DamagedCheckpointError(rank_damage)
        return reader

    def skeleton(self, rank: int = 0) -> bytes:
        """Returns the skeleton that this rank saved, or rank 0's if it saved none."""
        name = skeleton_name(rank)
        return self._locate(name if name in self.manifest.files else SKELETON).read_bytes()

    def stored_tensors(self) -> dict[str, dcp.StoredTensor]:
        return dcp.stored_tensors(self._locate)

    def read_into(self, tensors: Mapping[str, TensorPieces]) -> None:
        """Fills this rank's pieces of the tensors with these keys. It is collective."""
        dcp.load(self._locate, tensors, self._group)

    def _verify_file(self, name: str, checksum: int) -> None:
        try:
            is_unchanged = file_checksum(self._locate(name)) == checksum
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{name} is missing") from None
        if not is_unchanged:
            raise DamagedCheckpointError(f"{name} has changed since it was written")

    def _locate(self, name: str) -> Location:
        return self.manifest.locate(self.path, name)
