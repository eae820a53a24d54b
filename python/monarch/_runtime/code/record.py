"""The record of the code that a mesh runs, which its owner keeps for the procs that replace others.

The first proc to load one of the user's files puts its content on record. For files that none has
loaded yet, there is a snapshot from when the mesh began. `_proc_code` is the procs' side.
"""

import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from monarch._base import pinned_sources
from monarch._base.proc_variables import CODE_VARIABLE
from monarch._base.source_snapshot import SourceSnapshot
from monarch._native import Members
from monarch._runtime import process as _process

#: A mesh's name and a rank, which a proc and its replacements have in common.
Position = tuple[str, int]


@dataclass(frozen=True)
class Code:
    """A handle to a `Record`."""

    key: bytes
    keeper: Members  # the root actor of the process that has it
    #: The procs are replicas, perhaps of several meshes, and must all run the same code.
    is_for_replicas: bool
    variables: dict[str, str]  # for templates


class Load(NamedTuple):
    """A file that a proc is about to run."""

    host: str
    position: Position
    is_replacement: bool
    name: str  # of the module, or empty if the path does not follow from it
    path: str
    digest: str | None  # None if there is no such file
    is_edited: bool  # since the mesh began
    is_reload: bool  # the program wants what the file holds now


class Record:
    def __init__(self, snapshot: SourceSnapshot, is_for_replicas: bool) -> None:
        self.mesh: int | None = None  # with whose end it can go
        self._began = time.monotonic()
        self._host = this_hosts_name()
        self._is_for_replicas = is_for_replicas
        # Until a proc is replaced, a plain mesh reads files as any program does.
        self._uses_snapshot = is_for_replicas
        self._snapshot = {
            path: pinned_sources.digest(text) for path, text in snapshot.sources.items()
        }
        self._snapshot_paths = snapshot.paths
        self._sources = {self._snapshot[path]: text for path, text in snapshot.sources.items()}
        for other in list(records.values()):  # so that many meshes cost one copy
            self._sources |= {k: v for k, v in list(other._sources.items()) if k in self._sources}
        self._positions: set[Position] = set()
        self._loads: dict[tuple[object, ...], Load] = {}
        self._paths: dict[str, str] = {}

    def greet(self, host: str, position: Position) -> tuple[float, bool, dict[str, str]]:
        """The mesh's age in seconds, whether the proc replaces another, and the modules' paths."""
        is_replacement = position in self._positions
        self._positions.add(position)
        self._uses_snapshot |= is_replacement
        paths = self._snapshot_paths if self._uses_snapshot and host == self._host else {}
        paths = paths | self._paths if is_replacement or self._is_for_replicas else paths
        return time.monotonic() - self._began, is_replacement, paths

    def choose(self, fields: tuple[object, ...], on_disk: bytes | None) -> bytes | bool:
        """The source to run, True for the file's own, or False to ask again with `on_disk`."""
        load = Load(*fields)  # type: ignore[arg-type]
        if (digest := (not load.is_reload and self._digest_for(load)) or load.digest) is None:
            return True
        if digest not in self._sources:
            if on_disk is None:
                return False
            self._sources[digest] = on_disk
        same_file, same_path, same_name = _keys_of(load)
        for key in same_file, *same_path, *same_name:
            if load.is_reload or key not in self._loads:
                self._loads[key] = load._replace(digest=digest)
        if load.name:
            self._paths.setdefault(load.name, load.path)
        return digest == load.digest or self._sources[digest]

    def _digest_for(self, load: Load) -> str | None:
        same_file, same_path, same_name = _keys_of(load)
        earlier = [self._loads.get(same_file)]
        if load.is_replacement or self._is_for_replicas:
            earlier += map(self._loads.get, same_path)
            # Another host may keep the code elsewhere. On this one, that is another module.
            named = filter(None, map(self._loads.get, same_name))
            earlier += (other for other in named if other.host != load.host)
        if found := next(filter(None, earlier), None):
            return found.digest
        if self._uses_snapshot and (load.host == self._host or load.is_edited):
            return self._snapshot.get(load.path)
        return None


_Key = tuple[object, ...]


def _keys_of(load: Load) -> tuple[_Key, list[_Key], list[_Key]]:
    """What it may have in common with earlier loads, from the closest likeness to the least."""
    same_path: list[_Key] = [("path", load.path, load.position), ("path", load.path)]
    same_name: list[_Key] = [("name", load.name, load.position), ("name", load.name)]
    return ("file", load.host, load.path), same_path, same_name if load.name else []


records: dict[bytes, Record] = {}


def this_hosts_name() -> str:
    """Each agent has a name of its own, so a host that takes a lost one's place has a new one."""
    return f"{os.uname().nodename}:{_process.current().runtime.scratch_directory()!r}"


def keep(preload: Sequence[str], is_for_replicas: bool = False) -> Code:
    """Begins a record, with the files as they are now."""
    process = _process.current()
    for key, record in list(records.items()):
        if record.mesh is not None and not process.runtime.owns(record.mesh):
            records.pop(key, None)
    own = [name for name in preload if not _is_installed(name)]
    snapshot = SourceSnapshot.of([*sys.path, *_roots_of(own)])
    records[key := os.urandom(16)] = Record(snapshot, is_for_replicas)
    variables = {CODE_VARIABLE: snapshot.fingerprints()} if own else {}
    return Code(key, process.context._mailbox.address, is_for_replicas, variables)


def _roots_of(modules: Sequence[str]) -> list[str]:
    """An editable install need not be under any entry of `sys.path`."""
    specs = filter(None, map(_top_level_spec, modules))
    folders = (folder for spec in specs for folder in spec.submodule_search_locations or ())
    return [os.path.dirname(folder) for folder in folders]


def _is_installed(module: str) -> bool:
    spec = _top_level_spec(module)
    if spec is None or not spec.origin:
        return False
    return not (spec.has_location and pinned_sources.is_users(spec.origin))


def _top_level_spec(module: str) -> ModuleSpec | None:
    """Finds the module's top-level package, and imports nothing."""
    try:
        return importlib.util.find_spec(module.partition(".")[0])
    except (ImportError, ValueError):
        return None
