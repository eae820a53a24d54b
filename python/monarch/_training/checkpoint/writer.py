"""The checkpoint writer saves the sharded states of a group of ranks as one checkpoint."""

import contextlib
import dataclasses
import posixpath
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar, cast

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._training.checkpoint import dcp, frozen
from monarch._training.checkpoint.destinations import RunDirectory
from monarch._training.checkpoint.manifest import (
    MANIFEST,
    DamagedCheckpointError,
    Manifest,
    skeleton_name,
)
from monarch._training.checkpoint.paths import Location
from monarch._training.checkpoint.staging import Destination, write_durably
from monarch._training.checkpoint.watch import WriteWatch
from monarch._training.sharded_state import ShardedState

_T = TypeVar("_T")


@dataclasses.dataclass
class CheckpointWriter:
    """A `CheckpointWriter` writes one checkpoint. Every rank of the group has one."""

    destination: Destination
    group: Any
    #: The partial folder. All ranks see it, and it is on the checkpoint's file system.
    partial: Location
    watch: WriteWatch

    def write(
        self,
        state: ShardedState,
        manifest: Manifest,
        shared: tuple[Location, Manifest] | None = None,
    ) -> None:
        """Writes this rank's files. Once all ranks have, rank 0 commits them with its manifest.

        `shared` is a checkpoint whose tensors count as this one's too.
        """
        rank = self.group.rank()
        checksums: dict[str, int] = {}
        link = None
        if shared:
            folder = shared[0] / shared[1].staged_in
            path = posixpath.relpath(str(folder), str(self.partial))
            link = folder, path
            checksums = {f"{path}/{name}": crc for name, crc in shared[1].files.items()}
        own = dcp.save(self.partial, state.tensors, self.group, self.watch, link)

        def finish_files() -> dict[str, int]:
            self.watch.advance()  # an abandoned write may have read memory that has changed
            if state.skeleton is None:
                return own
            write_durably(self.partial / skeleton_name(rank), state.skeleton)
            return own | {skeleton_name(rank): zlib.crc32(state.skeleton)}

        for rank_checksums in _gather_or_raise(self.group, self.watch, finish_files):
            checksums |= rank_checksums
        whole = dataclasses.replace(manifest, files=checksums)
        _on_rank_0(self.group, self.watch, lambda: self.destination.commit(self.partial, whole))


@contextlib.contextmanager
def open_writer(
    destination: Destination, step: int, group: Any, watch: WriteWatch | None = None
) -> Iterator[CheckpointWriter]:
    """Begins a checkpoint, which counts only once it is committed. It is collective."""
    watch = watch or WriteWatch()
    with watch.in_storage(), contextlib.ExitStack() as stack, watch.with_other_ranks():
        partial = _on_rank_0(group, watch, lambda: stack.enter_context(destination.stage(step)))

        def require_shared() -> None:
            if not partial.exists():
                raise UsageError(
                    f"the host of rank {group.rank()} does not see rank 0's {partial.parent}: it "
                    "must be shared"
                )

        _gather_or_raise(group, watch, require_shared)
        yield CheckpointWriter(destination, group, partial, watch)


def write_step(
    directory: RunDirectory,
    state: ShardedState,
    manifest: Manifest,
    frozen_keys: Collection[str],
    group: Any,
    watch: WriteWatch | None = None,
) -> None:
    """Writes a run's next checkpoint, and its frozen weights unless they are there. Collective."""
    watch = watch or WriteWatch()
    shared = None
    if name := frozen.folder_name(state.tensors, frozen_keys, group):
        folder = directory.path / name
        if not _on_rank_0(group, watch, (folder / MANIFEST).exists):
            weights = {key: each for key, each in state.tensors.items() if key in frozen_keys}
            with open_writer(directory.at(name), manifest.step, group, watch) as writer:
                writer.write(ShardedState(weights, None), Manifest(manifest.writer, 0, 0, {}))
        stored = _on_rank_0(group, watch, lambda: Manifest.read(folder))
        shared = folder, stored
        others = {key: each for key, each in state.tensors.items() if key not in frozen_keys}
        state = dataclasses.replace(state, tensors=others)
        manifest = dataclasses.replace(manifest, details=manifest.details | {"frozen": name})
    with open_writer(directory, manifest.step, group, watch) as writer:
        writer.write(state, manifest, shared)


def _on_rank_0(group: Any, watch: WriteWatch, action: Callable[[], _T]) -> _T:
    results = _gather_or_raise(group, watch, lambda: None if group.rank() else action())
    return cast("_T", results[0])


def _gather_or_raise(group: Any, watch: WriteWatch, action: Callable[[], _T]) -> list[_T]:
    """Returns each rank's result. If one fails, all raise, so that none waits for it later."""
    outcome: _T | Exception
    try:
        with watch.in_storage():
            outcome = action()
    except (OSError, UsageError, DamagedCheckpointError) as error:
        outcome = error
    outcomes = gather(group, outcome)
    for rank_outcome in outcomes:
        if isinstance(rank_outcome, Exception):
            raise rank_outcome
    return outcomes
