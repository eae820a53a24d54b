"""One replica's saving and loading of the state, in torch's distributed format."""

import dataclasses
import shutil
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter

from monarch.ft import _checkpoint_folder as files
from monarch.ft._data import Sampling
from monarch.ft._options import Options, Refusal
from monarch.ft._packing import dumps, is_plain, leaves, loads
from monarch.ft._state import EXTRAS, Snapshot, State

#: All that is no tensor. It names each tensor by its key in torch's files.
_SKELETON = "objects.pickle"


class Checkpoints:
    """Its methods are collective over the replica's ranks."""

    def __init__(
        self, options: Options, state: State, sampling: Sampling, total: int, global_batch: int
    ) -> None:
        assert options.checkpoint_dir
        self._folder = files.Folder(options.checkpoint_dir, options.run_id)
        self._keep, self._state, self._total = options.keep, state, total
        self._sampling = {"global_batch": global_batch} | dataclasses.asdict(sampling)
        self._group: Any = dist.new_group()  # training goes on in the default one
        self._rank, self._ranks = dist.get_rank(), dist.get_world_size()

    def require_shared(self) -> None:
        if not self._folder.is_claimed():
            raise Refusal(
                f"this host sees another {self._folder.path} than the first replica does, or "
                "it was removed or taken over. checkpoint_dir must be on a shared file system"
            )

    def save(self, step: int, tell: Callable[[str], None]) -> None:
        """Returns when it has a copy. Rank 0 calls `tell` later, with an error or with ""."""
        snapshot = self._state.snapshot()

        def write() -> None:
            partial = self._gather(self._folder.new_partial())[0]
            try:
                self._write(partial, step, snapshot)
                problem = ""
            except (Exception, CheckpointException) as error:
                problem = _first_cause(error)
                shutil.rmtree(partial, ignore_errors=True)
            if self._rank == 0:
                tell(problem)

        threading.Thread(target=write, name="monarch-ft-checkpoint", daemon=True).start()

    def load_newest(self) -> int:
        """Returns its step, or 0 if there has never been one."""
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
                print(f"monarch.ft: {path} is set aside as damaged: {damage}", file=sys.stderr)
                self._folder.set_aside(path)
            return step
        if damaged:
            listing = "".join(f"\n  {path}: {damage}" for path, damage in damaged.items())
            raise Refusal(f"every checkpoint is damaged. To start again, remove them:{listing}")
        return 0

    def _write(self, partial: Path, step: int, snapshot: Snapshot) -> None:
        trees = {name: packed.open() for name, packed in snapshot.items()}
        self._state.drop_what_a_script_rebuilds(trees)
        tensors: dict[str, dict[str, Tensor]] = {name: {} for name in trees}
        keys = {}
        for name, tree in trees.items():
            for path, leaf in leaves(tree):
                if is_plain(leaf):
                    while path in tensors[name]:
                        path += "'"
                    tensors[name][path], keys[id(leaf)] = leaf, f"{name}.{path}"
        writer = FileSystemWriter(partial, per_thread_copy_ahead=0)
        stored = {name: own for name, own in tensors.items() if own}
        state_dict_saver.save(stored, storage_writer=writer, process_group=self._group)
        own: dict[str, int] | OSError
        try:
            written = list(partial.glob(f"__{self._rank}_*"))
            if self._rank == 0:
                files.write(partial / _SKELETON, dumps(trees, lambda value: keys.get(id(value))))
                written += partial / _SKELETON, partial / ".metadata"
            own = {file.name: files.checksum(file) for file in written}
        except OSError as error:
            own = error
        checksums: dict[str, int] = {}
        for each in self._gather(own):
            if isinstance(each, OSError):
                raise each
            checksums |= each
        if self._rank == 0:
            samples = step * self._sampling["global_batch"]
            manifest = {"step": step, "samples": samples, "sampling": self._sampling}
            self._folder.complete(partial, manifest | {"files": checksums}, self._keep)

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
        for name, value in self._sampling.items():
            if (stored := manifest["sampling"].get(name)) != value:
                raise Refusal(
                    f"{checkpoint} was trained with {name}={stored}, not {value}, so going on "
                    "would skip or repeat samples. Use that, or another checkpoint_dir"
                )
        if manifest["step"] > self._total:
            raise Refusal(f"{checkpoint} is past total={self._total}")
        reader = FileSystemReader(checkpoint)
        present = dict(leaves(self._state.trees()))
        tensors = {
            key: self._room_for(key, entry, present)
            for key, entry in reader.read_metadata().state_dict_metadata.items()
        }
        state_dict_loader.load(tensors, storage_reader=reader, process_group=self._group)
        trees = loads((checkpoint / _SKELETON).read_bytes(), tensors.__getitem__)
        if (kinds := trees[EXTRAS]["kinds"]) != self._state.kinds():
            raise Refusal(
                f"{checkpoint} holds {kinds}, but steps() was given {self._state.kinds()}"
            )
        try:
            self._state.load(trees)
        except (RuntimeError, ValueError, KeyError) as error:
            raise Refusal(f"{checkpoint} does not fit: {error}") from None
        return int(manifest["step"])

    def _room_for(self, key: str, entry: Any, present: dict[str, Any]) -> Tensor:
        """Laid out as the tensor that it replaces is, or an optimizer's as its parameter."""
        name, _, path = key.partition(".")
        like = present.get(key)
        if like is None:
            parameter = path.removeprefix("state.").rpartition(".")[0]
            like = self._state.parameters.get(parameter)
        dtype = entry.properties.dtype
        if not isinstance(like, Tensor) or like.shape != entry.size:
            return torch.empty(entry.size, dtype=dtype, device="cpu")
        room = torch.empty_like(like, dtype=dtype)
        is_bulky = name in self._state.modules or path.startswith("state.")
        return room.cpu() if is_bulky else room

    def _gather(self, own: Any) -> list[Any]:
        everyones = [None] * self._ranks
        dist.all_gather_object(everyones, own, group=self._group)
        return everyones


def _first_cause(error: BaseException) -> str:
    if isinstance(error, CheckpointException):
        error = next(iter(error.failures.values()))[0]
    return repr(error)
