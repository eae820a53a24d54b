"""This module lets a process run the user's modules as they once were, despite later edits."""

import contextlib
import importlib.util
import linecache
import os
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from monarch._base.on_import import when_imported
from monarch._base.paths import PACKAGE_FOLDER

#: It takes a module's name, its path, and the file's content if any, and gives the source to run.
Choose = Callable[[str, str, bytes | None], bytes | None]

_NOT_THE_USERS = PACKAGE_FOLDER, os.path.dirname(os.__file__) + os.sep

_pythons_get_code = SourceFileLoader.get_code
_choose: Choose | None = None
# An installed file is refused if it was modified between these two times.
_changes_refused: tuple[float, float] | None = None
_chosen: dict[str, bytes] = {}  # by path
_paths: Mapping[str, str] = {}  # by module


class CodeChanged(RuntimeError):
    """A file has changed, and its earlier version cannot be run.

    It is not an ImportError, which a program may take to mean that a module is optional.
    """

    def __str__(self) -> str:
        return (
            f"{self.args[0]} has changed since this process's mesh or run began, and cannot be "
            "run as it was: start a new mesh or run, and change it only between them"
        )


def is_users(path: str) -> bool:
    """Tells whether a file is the user's own. An editable install is, but no other package."""
    is_installed = "/site-packages/" in path or "/dist-packages/" in path
    return not (is_installed or path.startswith(_NOT_THE_USERS))


def read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return None


def digest(source: bytes) -> str:
    import hashlib  # it loads OpenSSL, which most procs never need

    return hashlib.sha256(source).hexdigest()


def fingerprint(module: str, source: bytes | None) -> str:
    """Names one version of a module. Without a `source`, it is the prefix of all its versions."""
    prefix = digest(os.fsencode(module))[:8] + ":"
    return prefix if source is None else prefix + digest(source)[:12]


def intercept(choose: Choose, paths: Mapping[str, str]) -> None:
    """Lets `choose` decide what each of the user's modules runs, when it is loaded.

    `paths` finds modules, by name, whose files have been removed.
    """
    global _choose, _paths
    _choose = choose
    _paths = paths
    # A finder would miss editable installs, which have their own, and modules loaded by path.
    SourceFileLoader.get_code = _get_code  # type: ignore[assignment, method-assign]
    if paths:
        sys.meta_path.append(_RemovedFiles())


def stop_intercepting() -> None:
    global _choose
    SourceFileLoader.get_code = _pythons_get_code  # type: ignore[method-assign]
    _choose = None
    _chosen.clear()


def refuse_installed_since(began: float) -> None:
    """Refuses installed packages and extension modules that have changed since `began`.

    No copy is kept of those, so they cannot be run as they were. Call `intercept` too.
    """
    global _changes_refused
    _changes_refused = began, time.time()
    create = ExtensionFileLoader.create_module

    def create_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        require_unchanged(loader.path)
        return create(loader, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[assignment, method-assign]


def require_unchanged(path: str) -> None:
    if _changes_refused and not path.startswith(PACKAGE_FOLDER):
        since, until = _changes_refused
        with contextlib.suppress(OSError):
            if since < os.stat(path).st_mtime < until:
                raise CodeChanged(path)


def pin(sources: Mapping[str, bytes], paths: Mapping[str, str]) -> None:
    """Runs these files with these contents, here and in the children of `multiprocessing`."""
    intercept(lambda name, path, on_disk: sources.get(path, on_disk), paths)
    _chosen.update(sources)
    pass_on_to_children()


def pass_on_to_children() -> None:
    """Makes the children of `multiprocessing` run the sources that this process has chosen.

    A DataLoader's workers would otherwise import whatever the files hold when they start.
    """

    def adjust(multiprocessing: Any) -> None:
        # Each process is pickled with a copy of this, ahead of its target and its arguments.
        multiprocessing.current_process()._config["monarch_sources"] = _ForChildren()

    when_imported("multiprocessing", adjust)


class _ForChildren:
    """This object pins its parent's sources in a child, as it is unpickled there."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt_in_child, (dict(_chosen), dict(_paths))


def _adopt_in_child(sources: dict[str, bytes], paths: dict[str, str]) -> _ForChildren:
    pin(sources, {name: path for name, path in paths.items() if path in sources})
    return _ForChildren()


def source_to_run(name: str, path: str) -> bytes | None:
    """Returns the source to run for a module, or None if that is what its file holds."""
    if _choose is None:
        return None
    on_disk = read(path)
    source = _choose(name, path, on_disk)
    if source is not None:
        _chosen[path] = source
    if source is None or source == on_disk:
        linecache.cache.pop(path, None)
        return None
    # Tracebacks read a function's source from there, and so do compilers such as Triton.
    lines = importlib.util.decode_source(source).splitlines(keepends=True)
    linecache.cache[path] = len(source), None, lines, path
    return source


def run_script(path: str) -> None:
    """Runs the chosen source of a script as `__main__`."""
    import runpy

    source = source_to_run(os.path.basename(path), os.path.abspath(path))
    if source is None:
        runpy.run_path(path, run_name="__main__")
    else:
        code = compile(source, os.path.abspath(path), "exec", dont_inherit=True)
        runpy._run_module_code(code, None, "__main__", script_name=path)  # type: ignore[attr-defined]


def _get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
    path = os.path.abspath(loader.path)
    if not is_users(path):
        require_unchanged(path)
        return _pythons_get_code(loader, name)
    source = source_to_run(loader.name, path)
    if source is None and _has_doubtful_bytecode(path):
        source = _chosen.get(path)
    if source is None:
        return _pythons_get_code(loader, name)
    return loader.source_to_code(source, loader.path)


def _has_doubtful_bytecode(path: str) -> bool:
    """Tells whether the file has changed since its bytecode was cached.

    Python itself misses a change that keeps the file's size and the second of its time.
    """
    try:
        cached = importlib.util.cache_from_source(path)
        return os.stat(cached).st_mtime_ns <= os.stat(path).st_ctime_ns
    except OSError:
        return False


class _RemovedFiles:
    """This finder finds the pinned modules whose files no longer exist."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _paths or os.path.exists(_paths[name]):
            return None
        return importlib.util.spec_from_file_location(name, _paths[name])
