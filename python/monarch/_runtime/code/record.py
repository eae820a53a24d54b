"""The owner of a mesh records the source files that it runs, so that replacements run the same.

The first proc to load one of the user's files puts its content on record. For files that none has
loaded yet, there is a snapshot from when the mesh began. `_proc/pinned_code.py` is the procs' side.
"""

import enum
import importlib.util
import os
import sys
import time
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from typing import NamedTuple

from monarch._base import pinned_sources
from monarch._base.proc_variables import CODE_VARIABLE
from monarch._base.source_snapshot import SourceSnapshot
from monarch._runtime import process
from monarch._runtime.proc_setup import Code as Code

#: A position is a mesh's name and a rank, which a proc and its replacements have in common.
Position = tuple[str, int]


class Registration(NamedTuple):
    """A proc gets this from the record as it starts."""

    mesh_age_s: float
    #: Whether another proc has had its position before.
    is_replacement: bool
    #: The path of each known module, by name, for modules whose files may have been removed.
    paths: dict[str, str]


class SourceLoad(NamedTuple):
    """A load describes a source file that a proc is about to run."""

    host: str
    position: Position
    is_replacement: bool
    #: The module's name, or "" if the path does not follow from that.
    module: str
    path: str
    #: The digest of the file on the proc's host, or None if there is no such file.
    digest: str | None
    #: Whether the file has changed since the mesh began.
    is_edited: bool
    #: Whether the program wants what the file holds at present.
    is_reload: bool


class Choice(enum.Enum):
    """The record answers a `SourceLoad` with one of these, unless it has another source to run."""

    RUN_THE_FILE = enum.auto()
    #: The record has not seen this content yet. The proc is to ask again, and include it.
    SEND_THE_FILE = enum.auto()


# A key is something that two loads may have in common, such as their host and path.
_Key = tuple[object, ...]


class CodeRecord:
    """A code record decides which version of each file the procs of one mesh or run are to load."""

    def __init__(self, snapshot: SourceSnapshot, is_for_replicas: bool, host: str) -> None:
        #: The record is dropped some time after this mesh has ended.
        self.mesh: int | None = None
        self._began = time.monotonic()
        self._host = host
        self._is_for_replicas = is_for_replicas
        # Until a proc is replaced, a plain mesh reads files as any program does.
        self._uses_snapshot = is_for_replicas
        self._snapshot_digests: dict[str, str] = {}  # by path
        self._snapshot_paths = snapshot.paths
        self._sources: dict[str, bytes] = {}  # by digest
        for path, source in snapshot.sources.items():
            digest = pinned_sources.digest(source)
            self._snapshot_digests[path] = digest
            self._sources[digest] = _shared_source(digest, source)
        self._positions: set[Position] = set()
        self._first_loads: dict[_Key, SourceLoad] = {}
        self._loaded_paths: dict[str, str] = {}  # by module

    def register(self, host: str, position: Position) -> Registration:
        is_replacement = position in self._positions
        self._positions.add(position)
        if is_replacement:
            self._uses_snapshot = True
        paths: dict[str, str] = {}
        if self._uses_snapshot and host == self._host:
            paths |= self._snapshot_paths
        if is_replacement or self._is_for_replicas:
            paths |= self._loaded_paths
        return Registration(time.monotonic() - self._began, is_replacement, paths)

    def choose(self, load: SourceLoad, on_disk: bytes | None) -> bytes | Choice:
        """Returns what the proc is to run, and puts that on record."""
        recorded_digest = None if load.is_reload else self._recorded_digest(load)
        digest = recorded_digest or load.digest
        if digest is None:
            return Choice.RUN_THE_FILE
        if digest not in self._sources:
            if on_disk is None:
                return Choice.SEND_THE_FILE
            self._sources[digest] = on_disk
        for key in _file_key(load), *_path_keys(load), *_module_keys(load):
            if load.is_reload or key not in self._first_loads:
                self._first_loads[key] = load._replace(digest=digest)
        if load.module:
            self._loaded_paths.setdefault(load.module, load.path)
        return Choice.RUN_THE_FILE if digest == load.digest else self._sources[digest]

    def _recorded_digest(self, load: SourceLoad) -> str | None:
        """Returns that of the earlier load that is most like this one, or else the snapshot's."""
        if earlier := self._first_loads.get(_file_key(load)):
            return earlier.digest
        if load.is_replacement or self._is_for_replicas:
            for key in _path_keys(load):
                if earlier := self._first_loads.get(key):
                    return earlier.digest
            for key in _module_keys(load):
                # Another host may keep the code elsewhere. On this one, that is another module.
                earlier = self._first_loads.get(key)
                if earlier and earlier.host != load.host:
                    return earlier.digest
        if self._uses_snapshot and (load.host == self._host or load.is_edited):
            return self._snapshot_digests.get(load.path)
        return None


def _file_key(load: SourceLoad) -> _Key:
    return "file", load.host, load.path


def _path_keys(load: SourceLoad) -> list[_Key]:
    return [("path", load.path, load.position), ("path", load.path)]


def _module_keys(load: SourceLoad) -> list[_Key]:
    if not load.module:
        return []
    return [("module", load.module, load.position), ("module", load.module)]


_records: dict[bytes, CodeRecord] = {}


def _shared_source(digest: str, source: bytes) -> bytes:
    """Returns another record's equal bytes if it can, so that many meshes cost one copy."""
    for record in list(_records.values()):
        if digest in record._sources:
            return record._sources[digest]
    return source


def begin_record(preload: Sequence[str], is_for_replicas: bool = False) -> Code:
    """Begins a record, with the files as they are at present."""
    keeper = process.current()
    for key, record in list(_records.items()):
        if record.mesh is not None and not keeper.runtime.owns(record.mesh):
            _records.pop(key, None)
    users_modules = [module for module in preload if not _is_installed(module)]
    snapshot = SourceSnapshot.of([*sys.path, *_roots_of(users_modules)])
    key = os.urandom(16)
    _records[key] = CodeRecord(snapshot, is_for_replicas, this_hosts_name())
    variables = {CODE_VARIABLE: snapshot.fingerprints()} if users_modules else {}
    return Code(key, keeper.context._mailbox.address, is_for_replicas, variables)


def drop(code: Code) -> None:
    _records.pop(code.key, None)


def drop_after_mesh(code: Code, mesh: int) -> None:
    """Lets the record go once this mesh has ended."""
    _records[code.key].mesh = mesh


def register_proc(key: bytes, host: str, position: Position) -> Registration:
    """A new proc calls this on the root actor of the record's keeper."""
    return _records[key].register(host, position)


def choose_source(key: bytes, load: SourceLoad, on_disk: bytes | None) -> bytes | Choice:
    """A proc calls this on the root actor of the record's keeper, before it runs a file."""
    return _records[key].choose(load, on_disk)


def this_hosts_name() -> str:
    """Names this host's agent, so that a host that takes a lost one's place has a new name."""
    return f"{os.uname().nodename}:{process.current().runtime.scratch_directory()!r}"


def _roots_of(modules: Sequence[str]) -> list[str]:
    """Returns the folders that hold their packages. An editable install's is not in `sys.path`."""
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
