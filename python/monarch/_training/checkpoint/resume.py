"""This module finds the checkpoint from which a run goes on."""

import contextlib
from dataclasses import dataclass
from typing import Any

from monarch._base.errors import UsageError
from monarch._base.say import say
from monarch._groups.groups import gather
from monarch._training.checkpoint.destinations import RunDirectory
from monarch._training.checkpoint.format1 import TRAINER_MANIFEST
from monarch._training.checkpoint.manifest import MANIFEST, DamagedCheckpointError
from monarch._training.checkpoint.paths import Location
from monarch._training.checkpoint.reader import CheckpointReader


@dataclass
class Newest:
    """`Newest` has a directory's newest whole checkpoint, if any, and the damaged ones after it."""

    reader: CheckpointReader | None
    damaged: dict[Location, str]

    def set_aside_damaged(self, directory: RunDirectory, prefix: str) -> None:
        """Only one rank calls it."""
        for path, damage in self.damaged.items():
            say(f"{path} is passed over as damaged: {damage}", prefix=prefix)
            directory.set_aside(path)


def claim_and_find_newest(directory: RunDirectory, group: Any) -> Newest:
    """Takes the directory over, and verifies its checkpoints from the newest. It is collective."""
    candidates: list[Location] = []
    if group.rank() == 0:
        _refuse_single_checkpoint(directory)
        directory.claim()
        candidates = [*directory.newest_first()]
    candidates = gather(group, candidates)[0]
    require_shared(directory)
    damaged: dict[Location, str] = {}
    for path in candidates:
        try:
            return Newest(CheckpointReader.verified(path, group), damaged)
        except DamagedCheckpointError as error:
            damaged[path] = str(error)
    if damaged:
        listing = "".join(f"\n  {path}: {damage}" for path, damage in damaged.items())
        raise UsageError(f"every checkpoint is damaged. To start again, remove them:{listing}")
    return Newest(None, {})


def require_shared(directory: RunDirectory) -> None:
    if not directory.is_claimed():
        raise UsageError(
            f"this host sees another {directory.path} than the first replica does, or "
            "it was removed or taken over. checkpoint_dir must be on a shared file system"
        )


def _refuse_single_checkpoint(directory: RunDirectory) -> None:
    """A run would find no step there, and so begin again from nothing."""
    with contextlib.suppress(OSError):  # `claim` says why it cannot be reached
        has_manifest = any(
            (directory.path / name).exists() for name in (MANIFEST, TRAINER_MANIFEST)
        )
        if has_manifest and not directory.newest_first():
            raise UsageError(
                f"{directory.path} is one checkpoint, but checkpoint_dir is the folder that holds "
                "a run's step-N folders. Give that, or another folder"
            )
