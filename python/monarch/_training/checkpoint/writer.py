"""The checkpoint writer saves the sharded states of a group of ranks as one checkpoint."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._training.checkpoint import dcp
from monarch._training.checkpoint.manifest import (
    DCP_METADATA,
    Manifest,
    file_checksum,
    skeleton_name,
)
from monarch._training.checkpoint.staging import Destination, write_durably
from monarch._training.sharded_state import ShardedState

_T = TypeVar("_T")


@dataclasses.dataclass
class CheckpointWriter:
    """A `CheckpointWriter` writes one checkpoint. Every rank of the group has one."""

    destination: Destination
    group: Any
    #: The partial folder. All ranks see it, and it is on the checkpoint's file system.
    partial: Path

    def write(self, state: ShardedState, manifest: Manifest) -> None:
        """Writes this rank's files. Once all ranks have, rank 0 commits them with its manifest."""
        rank = self.group.rank()
        files = dcp.save(self.partial, state.tensors, self.group)

        def finish_files() -> dict[str, int]:
            if state.skeleton is not None:
                files.append(self.partial / skeleton_name(rank))
                write_durably(files[-1], state.skeleton)
            if rank == 0:
                files.append(self.partial / DCP_METADATA)
            return {file.name: file_checksum(file) for file in files}

        checksums: dict[str, int] = {}
        for rank_checksums in _gather_or_raise(self.group, finish_files):
            checksums |= rank_checksums
        if rank == 0:
            self.destination.commit(self.partial, dataclasses.replace(manifest, files=checksums))


@contextlib.contextmanager
def open_writer(destination: Destination, group: Any) -> Iterator[CheckpointWriter]:
    """Begins a checkpoint, and removes its files unless it is committed. It is collective."""
    with contextlib.ExitStack() as stack:

        def stage() -> Path | None:
            return stack.enter_context(destination.stage()) if group.rank() == 0 else None

        partial = _gather_or_raise(group, stage)[0]
        assert partial

        def require_shared() -> None:
            if not partial.is_dir():
                raise UsageError(
                    f"the host of rank {group.rank()} does not see rank 0's {partial.parent}: it "
                    "must be shared"
                )

        _gather_or_raise(group, require_shared)
        yield CheckpointWriter(destination, group, partial)


def _gather_or_raise(group: Any, action: Callable[[], _T]) -> list[_T]:
    """Returns each rank's result. If one fails, all raise, so that none waits for it later."""
    outcome: _T | Exception
    try:
        outcome = action()
    except (OSError, UsageError) as error:
        outcome = error
    outcomes = gather(group, outcome)
    for rank_outcome in outcomes:
        if isinstance(rank_outcome, Exception):
            raise rank_outcome
    return outcomes
