"""Lets a process run the user's modules as they once were, whatever their files now hold."""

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

#: Takes a module's name, its path, and what the file holds if it exists. Gives the source to run.
Choose = Callable[[str, str, bytes | None], bytes | None]

_NOT_THE_USERS = PACKAGE_FOLDER, os.path.dirname(os.__file__) + os.sep

_pythons_get_code = SourceFileLoader.get_code
_choose: Choose | None = None
_changes_refused: tuple[float, float] | None = None  # between these times
_chosen: dict[str, bytes] = {}  # by path
_paths: Mapping[str, str] = {}


class CodeChanged(RuntimeError):
    """Not an ImportError, which a program may take to mean that a module is optional."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} has changed since this process's mesh or run began, and cannot be "
            "run as it was: start a new mesh or run, and change it only between them"
        )


def is_users(path: str) -> bool:
    """Not of Python, of Monarch or of an installed package. An editable install is the user's."""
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
    """From now on, `choose` decides what each of the user's modules runs.

    `paths` finds modules, by name, whose files have been removed.
    """
    global _choose, _paths
    _choose, _paths = choose, paths
    # Not a finder: editable installs have their own, and some programs load modules by path.
    SourceFileLoader.get_code = _get_code  # type: ignore[assignment, method-assign]
    if paths:
        sys.meta_path.append(_RemovedFiles())


def stop_intercepting() -> None:
    global _choose
    SourceFileLoader.get_code = _pythons_get_code  # type: ignore[method-assign]
    _choose = None
    _chosen.clear()


def refuse_installed_since(began: float) -> None:
    """There is no copy of installed packages or of extension modules. It needs `intercept`."""
    global _changes_refused
    _changes_refused = began, time.time()
    create = ExtensionFileLoader.create_module

    def create_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        require_unchanged(loader.path)
        return create(loader, spec)

    ExtensionFileLoader.create_module = create_module  # type: ignore[assignment, method-assign]


def require_unchanged(path: str) -> None:
    if _changes_refused and not path.startswith(PACKAGE_FOLDER):
        with contextlib.suppress(OSError):
            if _changes_refused[0] < os.stat(path).st_mtime < _changes_refused[1]:
                raise CodeChanged(path)


def pin(sources: Mapping[str, bytes], paths: Mapping[str, str]) -> None:
    """These files are run with these contents, here and in the children of `multiprocessing`."""
    intercept(lambda name, path, on_disk: sources.get(path, on_disk), paths)
    _chosen.update(sources)
    pass_on_to_children()


def pass_on_to_children() -> None:
    """A DataLoader's workers would otherwise import whatever the files hold when they start."""

    def adjust(multiprocessing: Any) -> None:
        # Each process is pickled with a copy of this, ahead of its target and its arguments.
        multiprocessing.current_process()._config["monarch_sources"] = _ForChildren()

    when_imported("multiprocessing", adjust)


class _ForChildren:
    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt_in_child, (dict(_chosen), dict(_paths))


def _adopt_in_child(sources: dict[str, bytes], paths: dict[str, str]) -> _ForChildren:
    pin(sources, {name: path for name, path in paths.items() if path in sources})
    return _ForChildren()


def source_to_run(name: str, path: str) -> bytes | None:
    """None if that is what the file holds."""
    if _choose is None:
        return None
    on_disk = read(path)
    if (source := _choose(name, path, on_disk)) is not None:
        _chosen[path] = source
    if source is None or source == on_disk:
        linecache.cache.pop(path, None)
        return None
    # For tracebacks, and for compilers such as Triton, which read a function's source.
    lines = importlib.util.decode_source(source).splitlines(keepends=True)
    linecache.cache[path] = len(source), None, lines, path
    return source


def run_script(path: str) -> None:
    """As `__main__`."""
    import runpy

    if (source := source_to_run(os.path.basename(path), os.path.abspath(path))) is None:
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
    """Python takes a file for unchanged if it has kept its size and the second of its time."""
    try:
        cached = importlib.util.cache_from_source(path)
        return os.stat(cached).st_mtime_ns <= os.stat(path).st_ctime_ns
    except OSError:
        return False


class _RemovedFiles:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _paths or os.path.exists(_paths[name]):
            return None
        return importlib.util.spec_from_file_location(name, _paths[name])
