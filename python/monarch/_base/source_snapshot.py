"""This module copies the user's own source files into memory, before anybody edits them."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from monarch._base import pinned_sources

# At any of these bounds the search ends, or leaves that folder, with what it has found.
_FILES_MAX = 4000
_BYTES_MAX = 32 << 20
_ENTRIES_MAX = 20_000
_FOLDER_ENTRIES_MAX = 2000
_PLAIN_FOLDERS_DEPTH_MAX = 2  # of those without an `__init__.py`, which mostly hold data


@dataclass
class SourceSnapshot:
    """A snapshot holds the user's modules that could be imported at one moment, within bounds."""

    sources: dict[str, bytes] = field(default_factory=dict)  # by path
    paths: dict[str, str] = field(default_factory=dict)  # by the name of the module

    @classmethod
    def of(cls, import_path: Iterable[str]) -> "SourceSnapshot":
        snapshot = cls()
        size = 0
        for name, path in _modules_under(import_path):
            if path not in snapshot.sources:
                if (source := pinned_sources.read(path)) is None:
                    continue
                size += len(source)
                if size > _BYTES_MAX:
                    break
                snapshot.sources[path] = source
            snapshot.paths.setdefault(name, path)
            if len(snapshot.paths) == _FILES_MAX:
                break
        return snapshot

    def fingerprints(self) -> str:
        """Lists the version of each module, for a template that may preload no others."""
        return " ".join(
            pinned_sources.fingerprint(module, self.sources[path])
            for module, path in self.paths.items()
        )

    def edited(self) -> "SourceSnapshot":
        """Returns the part of the snapshot whose files have been changed or removed since."""
        sources = {
            path: old for path, old in self.sources.items() if pinned_sources.read(path) != old
        }
        return SourceSnapshot(
            sources, {name: path for name, path in self.paths.items() if path in sources}
        )


def _modules_under(import_path: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields modules' names and paths: top-level ones, those of packages, and then the others."""
    roots = dict.fromkeys(os.path.abspath(each) for each in import_path if isinstance(each, str))
    # Each entry has a folder, its package's name in parts, and how many plain folders lead to it.
    packages: deque[tuple[str, list[str], int]] = deque((root, [], 0) for root in roots)
    plain: deque[tuple[str, list[str], int]] = deque()
    entries_left = _ENTRIES_MAX
    while (packages or plain) and entries_left > 0:
        folder, package, depth = (packages or plain).popleft()
        for entry in _entries(folder):
            entries_left -= 1
            if entry.name.endswith(".py") and os.path.isfile(entry):
                stem = entry.name.removesuffix(".py")
                yield ".".join(package if stem == "__init__" else [*package, stem]), entry.path
            elif entry.name.isidentifier() and entry.name != "__pycache__" and os.path.isdir(entry):
                if os.path.exists(os.path.join(entry, "__init__.py")):
                    packages.append((entry.path, [*package, entry.name], depth))
                elif depth < _PLAIN_FOLDERS_DEPTH_MAX:
                    plain.append((entry.path, [*package, entry.name], depth + 1))


def _entries(folder: str) -> "list[os.DirEntry[str]]":
    if not pinned_sources.is_users(folder + os.sep):
        return []
    try:
        with os.scandir(folder) as entries:
            return sorted(islice(entries, _FOLDER_ENTRIES_MAX), key=os.fspath)
    except OSError:
        return []
