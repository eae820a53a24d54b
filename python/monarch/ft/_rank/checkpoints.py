"""One replica's saving and loading of the state, in torch's distributed format."""

import pickle
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.device_mesh import DeviceMesh

from monarch._base.errors import UsageError
from monarch._training.checkpoint import directory as files
from monarch.ft._options import Options
from monarch.ft._rank.attempt import LoopContext
from monarch.ft._rank.state.replicated import EXTRAS, UNCHECKED, Snapshot
from monarch.ft._rank.state.stored import Flattened, Rooms, replica_layout

_KEYS_NAMED_MAX = 5


class Checkpoints:
    """Its methods are collective over the replica's ranks."""

    def __init__(self, options: Options, loop_context: LoopContext, mesh: DeviceMesh) -> None:
        assert options.checkpoint_dir
        self._folder = files.Folder(options.checkpoint_dir, options.run_id)
        self._keep, self._loop_context, self._state, self._mesh = (
            options.keep,
            loop_context,
            loop_context.state,
            mesh,
        )
        self._start_seed = options.seed
        self._layout = replica_layout(loop_context.state, mesh)
        self._group: Any = dist.new_group()  # training goes on in the default one
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()

    def require_shared(self) -> None:
        if not self._folder.is_claimed():
            raise UsageError(
                f"this host sees another {self._folder.path} than the first replica does, or "
                "it was removed or taken over. checkpoint_dir must be on a shared file system"
            )

    def save(self, step: int, tell: Callable[[str], None]) -> None:
        """Returns when it has a copy. Rank 0 calls `tell` later, with an error or with ""."""
        snapshot = self._state.snapshot()

        def write() -> None:
            if self._rank == 0 and self._folder.is_claimed():
                self._folder.clear_partials()
            partial = self._gather(self._folder.new_partial())[0]
            try:
                self._write(partial, step, snapshot)
                problem = ""
            except (Exception, CheckpointException) as error:
                problem = _first_cause(error)
                files.remove(partial)
            if self._rank == 0:
                tell(problem)

        threading.Thread(target=write, name="monarch-ft-checkpoint", daemon=True).start()

    def load_newest(self) -> int | None:
        """Returns its step, or None if there has never been one."""
        if self._rank == 0:
            self._folder.claim()
        candidates = self._gather(self._folder.newest_first() if self._rank == 0 else None)[0]
        self.require_shared()
        damaged: dict[Path, str] = {}
        for checkpoint in candidates:
            if damage := next(filter(None, self._gather(self._damage_of(checkpoint))), ""):
                damaged[checkpoint] = damage
                continue
            step = self._load(checkpoint)
            for path, damage in damaged.items() if self._rank == 0 else ():
                print(f"monarch.ft: {path} is passed over as damaged: {damage}", file=sys.stderr)
                self._folder.set_aside(path)
            return step
        if damaged:
            listing = "".join(f"\n  {path}: {damage}" for path, damage in damaged.items())
            raise UsageError(f"every checkpoint is damaged. To start again, remove them:{listing}")
        self._state.require_schedulers()
        return None

    def _write(self, partial: Path, step: int, snapshot: Snapshot) -> None:
        trees = {name: packed.open() for name, packed in snapshot.items()}
        self._state.drop_what_a_script_rebuilds(trees)
        flat = Flattened(trees, self._gather)
        layouts = {key: each for own in self._gather(flat.layouts) for key, each in own.items()}
        writer = FileSystemWriter(partial, per_thread_copy_ahead=0)
        state_dict_saver.save(flat.by_object(), storage_writer=writer, process_group=self._group)
        own: dict[str, int] | OSError
        try:
            written = list(partial.glob(f"__{self._rank}_*"))
            if self._rank == 0 or flat.rank_local:
                written.append(partial / _skeleton_of(self._rank))
                files.write(written[-1], flat.skeleton)
            if self._rank == 0:
                files.write(partial / files.LAYOUTS, pickle.dumps(layouts))
                written += partial / files.LAYOUTS, partial / ".metadata"
            own = {file.name: files.checksum(file) for file in written}
        except OSError as error:
            own = error
        checksums: dict[str, int] = {}
        for each in self._gather(own):
            if isinstance(each, OSError):
                raise each
            checksums |= each
        if self._rank == 0:
            manifest = self._manifest(step, flat.rank_local) | {"files": checksums}
            self._folder.complete(partial, manifest, self._keep)

    def _manifest(self, step: int, rank_local: set[str]) -> dict[str, Any]:
        record, batch = self._loop_context.sampling.record(), self._loop_context.global_batch
        # Modules note all kinds of things in their attributes, which tie no run to its layout.
        binding = (key for key in rank_local if not key.startswith(f"{UNCHECKED}.attributes."))
        return {
            "step": step,
            "samples": step * batch,
            "sampling": {"global_batch": batch} | record["sampling"],
            "origin": record["origin"],
            "start_seed": self._start_seed,
            "layout": self._layout,
            "rank_local": sorted(binding)[:_KEYS_NAMED_MAX],
        }

    def _damage_of(self, checkpoint: Path) -> str:
        """In this rank's share of the files."""
        try:
            listed = sorted(files.read_manifest(checkpoint)["files"].items())
            for name, expected in listed[self._rank :: self._ranks]:
                if files.checksum(checkpoint / name) != expected:
                    return f"{name} has changed since it was written"
        except (files.Damage, FileNotFoundError) as error:
            return str(error)
        return ""

    def _load(self, checkpoint: Path) -> int:
        manifest = files.read_manifest(checkpoint)
        self._loop_context.sampling.resume(manifest, checkpoint)
        if manifest["step"] > self._loop_context.total:
            raise UsageError(f"{checkpoint} is past total={self._loop_context.total}")
        trees = self._read(checkpoint, manifest)
        if (kinds := trees[EXTRAS]["kinds"]) != self._state.kinds():
            raise UsageError(
                f"{checkpoint} holds {kinds}, but steps() was given {self._state.kinds()}"
            )
        try:
            self._state.load(trees)
        except (RuntimeError, ValueError, KeyError) as error:
            raise UsageError(f"{checkpoint} does not fit: {error}") from None
        return int(manifest["step"])

    def _read(self, checkpoint: Path, manifest: dict[str, Any]) -> Any:
        layouts, skeleton = None, files.SKELETON
        if manifest.get("layout") == self._layout:
            layouts = pickle.loads((checkpoint / files.LAYOUTS).read_bytes())
            if _skeleton_of(self._rank) in manifest["files"]:
                skeleton = _skeleton_of(self._rank)
        elif manifest.get("rank_local"):
            raise UsageError(
                f"{checkpoint} has state that differs by rank, such as {manifest['rank_local']}, "
                "so it fits only the layout that saved it: replicas whose device_mesh has the "
                f"shape {manifest['layout']['mesh']}, with the model split in the same way. Use "
                "that layout, or read the weights with dcp.load and use another checkpoint_dir"
            )
        reader = FileSystemReader(checkpoint)
        entries = reader.read_metadata().state_dict_metadata
        destinations = Rooms(self._state, self._mesh, entries, layouts)
        state_dict_loader.load(
            destinations.tensors, storage_reader=reader, process_group=self._group
        )
        return destinations.open((checkpoint / skeleton).read_bytes())

    def _gather(self, own: Any) -> list[Any]:
        everyones = [None] * self._ranks
        dist.all_gather_object(everyones, own, group=self._group)
        return everyones


def _skeleton_of(rank: int) -> str:
    return f"objects.{rank}.pickle" if rank else files.SKELETON


def _first_cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return repr(error)
