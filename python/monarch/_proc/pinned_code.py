"""This module makes a proc run the code on its mesh's record (see `_runtime/code/record.py`)."""

import importlib
import os
import time
from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from monarch._base import fork, pinned_sources
from monarch._base.pinned_sources import CodeChanged
from monarch._runtime import process
from monarch._runtime.code import record
from monarch._runtime.errors import SupervisionError
from monarch._runtime.proc_setup import Code
from monarch._runtime.root_calls import call_root

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Loaded(NamedTuple):
    """This is what a file held when it was last loaded, and the source that was run for it."""

    on_disk: bytes | None
    chosen: bytes | None


class PinnedCode:
    """This object asks the record's keeper what to run for each of the user's modules."""

    def __init__(self, code: Code, proc: process.Process) -> None:
        """Raises `CodeChanged` if the template has loaded other code than the mesh runs."""
        self._code = code
        self._mailbox = proc.context._mailbox
        self._host = record.this_hosts_name()
        self._position = proc.setup.name, proc.context.actor_instance.rank.rank
        registration = self._ask_keeper(record.register_proc, self._host, self._position)
        self._is_replacement = registration.is_replacement
        self._paths = registration.paths
        self._mesh_began = time.time() - registration.mesh_age_s
        self._is_starting = True
        self._loaded: dict[str, _Loaded] = {}  # by path

        pinned_sources.intercept(self._choose, self._paths)
        pinned_sources.pass_on_to_children()
        if self._is_replacement:
            # A new host may have installed its packages just before its agent started.
            pinned_sources.refuse_installed_since(max(self._mesh_began, _agent_start_time()))
        for module, path in fork.imported_files().items():
            if not (path.endswith(".py") and pinned_sources.is_users(path) and os.path.isabs(path)):
                pinned_sources.require_unchanged(path)
            elif pinned_sources.source_to_run(module, path) is not None:
                raise CodeChanged(path)

    def finish_starting(self) -> None:
        """After this call, a module that is loaded a second time comes from its file."""
        self._is_starting = False

    def _choose(self, module: str, path: str, on_disk: bytes | None) -> bytes | None:
        is_reload = module in importlib._RELOADING  # type: ignore[attr-defined]
        if earlier := self._loaded.get(path):
            is_reload = is_reload or on_disk != earlier.on_disk
            if self._is_starting or not is_reload or on_disk is None:
                return earlier.chosen
        source = self._ask_for_source(module, path, on_disk, is_reload and not self._is_starting)
        self._loaded[path] = _Loaded(on_disk, source)
        return source

    def _ask_for_source(
        self, module: str, path: str, on_disk: bytes | None, is_reload: bool
    ) -> bytes | None:
        is_edited = on_disk is None or os.stat(path).st_ctime > self._mesh_began
        if not _path_follows_from(module, path):
            module = ""
        elif not os.path.exists(self._paths.get(module, path)):  # the file has moved
            path = self._paths.get(module, path)
        load = record.SourceLoad(
            host=self._host,
            position=self._position,
            is_replacement=self._is_replacement,
            module=module,
            path=path,
            digest=None if on_disk is None else pinned_sources.digest(on_disk),
            is_edited=is_edited,
            is_reload=is_reload,
        )
        if process.own() is None:  # a forked child cannot ask
            return on_disk
        try:
            answer = self._ask_keeper(record.choose_source, load, None)
            if answer is record.Choice.SEND_THE_FILE:
                answer = self._ask_keeper(record.choose_source, load, on_disk)
        except SupervisionError:  # the owner has ended, and this proc is cleaning up
            if is_edited:
                raise CodeChanged(path) from None
            return on_disk
        return answer if isinstance(answer, bytes) else on_disk

    def _ask_keeper(
        self, function: Callable[Concatenate[bytes, _P], _R], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _R:
        code = self._code
        ticket = call_root(self._mailbox, code.keeper, function, code.key, *args, **kwargs)
        ticket.wait(None)
        succeeded, answer = ticket.outcome()
        if not succeeded:
            raise answer
        return cast(_R, answer)


def _path_follows_from(module: str, path: str) -> bool:
    """A program that loads a file by its path may give it any name. A script has its file's."""
    stem = os.sep + module.replace(".", os.sep)
    return path.endswith((f"{stem}.py", f"{stem}/__init__.py", os.sep + module))


def _agent_start_time() -> float:
    """Returns when this host's agent started, as `time.time()` counts, or 0 if it is not seen."""
    parent = os.getppid()
    ancestor = parent
    while ancestor:
        try:
            with open(f"/proc/{ancestor}/stat") as file:
                pid_and_name, _, rest = file.read().rpartition(") ")
        except (FileNotFoundError, ProcessLookupError):
            # A template forks twice, and the process in between may have exited just now.
            return _agent_start_time() if os.getppid() != parent else 0
        fields = rest.split()
        if pid_and_name.endswith("(monarch-host"):
            since_boot_s = int(fields[19]) / os.sysconf("SC_CLK_TCK")
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot_s
        ancestor = int(fields[1])
    return 0
