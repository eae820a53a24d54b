"""Makes a proc run the code that is on its mesh's record, which `_mesh_code` keeps."""

import importlib
import os
import time
from typing import Any

from monarch._base import pinned_sources
from monarch._base.pinned_sources import CodeChanged
from monarch._native import Target
from monarch._proc import template
from monarch._runtime import process as _process
from monarch._runtime.code.record import Code, Load, this_hosts_name
from monarch._runtime.errors import SupervisionError


class ProcCode:
    def __init__(self, code: Code, process: _process.Process) -> None:
        """Raises `CodeChanged` if the template has loaded other code than the mesh runs."""
        self._code, self._mailbox = code, process.context._mailbox
        self._host = this_hosts_name()
        self._position = process.setup.name, process.context.actor_instance.rank.rank
        age_s, self._is_replacement, self._paths = self._ask("greet", self._host, self._position)
        self._began = time.time() - age_s
        self._is_starting = True
        self._loaded: dict[str, tuple[bytes | None, bytes | None]] = {}  # on disk, and chosen

        pinned_sources.intercept(self._choose, self._paths)
        pinned_sources.pass_on_to_children()
        if self._is_replacement:
            # A new host may have installed its packages just before its agent started.
            pinned_sources.refuse_installed_since(max(self._began, _agents_start()))
        for name, path in template.imported_files().items():
            if not (path.endswith(".py") and pinned_sources.is_users(path) and os.path.isabs(path)):
                pinned_sources.require_unchanged(path)
            elif pinned_sources.source_to_run(name, path) is not None:
                raise CodeChanged(path)

    def finish_starting(self) -> None:
        """From now on, a module that is loaded again comes from its file."""
        self._is_starting = False

    def _choose(self, name: str, path: str, on_disk: bytes | None) -> bytes | None:
        is_reload = name in importlib._RELOADING  # type: ignore[attr-defined]
        if path in self._loaded:
            was_on_disk, chosen = self._loaded[path]
            is_reload |= on_disk != was_on_disk
            if self._is_starting or not is_reload or on_disk is None:
                return chosen
        source = self._ask_for(name, path, on_disk, is_reload and not self._is_starting)
        self._loaded[path] = on_disk, source
        return source

    def _ask_for(
        self, name: str, path: str, on_disk: bytes | None, is_reload: bool
    ) -> bytes | None:
        is_edited = on_disk is None or os.stat(path).st_ctime > self._began
        if not _follows_from(name, path):
            name = ""
        elif not os.path.exists(self._paths.get(name, path)):  # it has moved
            path = self._paths.get(name, path)
        digest = None if on_disk is None else pinned_sources.digest(on_disk)
        who = self._host, self._position, self._is_replacement
        load = tuple(Load(*who, name, path, digest, is_edited, is_reload))
        if _process.own() is None:  # a forked child cannot ask
            return on_disk
        try:
            answer: bytes | bool = self._ask("choose", load, None)
            if answer is False:
                answer = self._ask("choose", load, on_disk)
        except SupervisionError:  # the owner has ended, and this proc is cleaning up
            if is_edited:
                raise CodeChanged(path) from None
            return on_disk
        return answer if isinstance(answer, bytes) else on_disk

    def _ask(self, method: str, *arguments: object) -> Any:
        request: Any = (self._code.key, method, *arguments), {}
        ticket = self._mailbox.call(Target(self._code.keeper, "ask_about_code"), request, False)
        ticket.wait(None)
        succeeded, answer = ticket.outcome()
        if not succeeded:
            raise answer
        return answer


def _follows_from(name: str, path: str) -> bool:
    """A program that loads a file by its path may give it any name. A script's is its file's."""
    stem = os.sep + name.replace(".", os.sep)
    return path.endswith((f"{stem}.py", f"{stem}/__init__.py", os.sep + name))


def _agents_start() -> float:
    """As `time.time()` would have given it, or 0 if the agent cannot be seen from here."""
    pid = parent = os.getppid()
    while pid:
        try:
            with open(f"/proc/{pid}/stat") as file:
                name, _, rest = file.read().rpartition(") ")
        except (FileNotFoundError, ProcessLookupError):  # as the middle one of a template's forks
            return _agents_start() if os.getppid() != parent else 0
        fields = rest.split()
        if name.endswith("(monarch-host"):
            started_s = int(fields[19]) / os.sysconf("SC_CLK_TCK")
            return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + started_s
        pid = int(fields[1])
    return 0
