"""What has been synced to a mesh of hosts, and how its procs come to import that."""

import importlib
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monarch._base.proc_variables import WORKSPACE_VARIABLE
from monarch._native import Members, Target, Ticket
from monarch._runtime.context import context
from monarch._runtime.future import future_of

ROOT_VARIABLE = "WORKSPACE_DIR"
#: In a host's root: what we have put there, and when.
RECORDS = ".monarch-sync"


class Copy(NamedTuple):
    """One call of `sync_workspace`."""

    project: str  # names the default root
    identity: str  # equal for equal `dirs`
    dirs: dict[str, str]
    exclude: list[str]
    import_path: list[str]  # under the root
    time_ns: int  # on the sender's clock
    sender: Members  # its root actor

    def time_file(self) -> str:
        return os.path.join(root_of(self.project), RECORDS, f"{self.identity}.time")


@dataclass
class Synced:
    """The views of one host mesh share it. One that is sent takes the copies so far."""

    copies: list[Copy] = field(default_factory=list)  # the latest first
    #: By mesh: its procs, and the paths that have changed since they last reloaded.
    procs: dict[int, tuple[Members, set[str]]] = field(default_factory=dict)

    #: Of each path at the last sync. Another mesh may have sent a change that these procs lack.
    signatures: dict[str, str] = field(default_factory=dict)

    def variables(self) -> dict[str, str]:
        if not self.copies:
            return {}
        entries = dict.fromkeys(entry for copy in self.copies for entry in copy.import_path)
        return {WORKSPACE_VARIABLE: "\n".join([self.copies[0].project, *entries])}

    def __reduce__(self) -> tuple[Any, ...]:
        return Synced, (self.copies,)


def root_of(project: str) -> str:
    root = os.environ.get(ROOT_VARIABLE) or f"~/.monarch/workspaces/{project}"
    return os.path.realpath(os.path.expanduser(root))


def folders() -> list[str]:
    """This process's synced folders to import from."""
    project, *entries = os.environ.get(WORKSPACE_VARIABLE, "").split("\n")
    return [os.path.normpath(os.path.join(root_of(project), entry)) for entry in entries]


def adopt() -> None:
    os.environ[ROOT_VARIABLE] = root_of(os.environ[WORKSPACE_VARIABLE].partition("\n")[0])
    first = folders()
    sys.path[:] = first + [entry for entry in sys.path if entry not in first]
    importlib.invalidate_caches()


def locate(script: str) -> str:
    """Its synced copy, if it is a relative path and has one."""
    return _find(script, folders()) or script


def _find(path: str, among: Sequence[str]) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, path) for folder in among)), None)


def catch_up(copies: Sequence[Copy]) -> None:
    """A host that has taken a lost one's place has missed the syncs, and asks for them."""
    for copy in filter(_was_missed, reversed(copies)):
        mailbox = context()._mailbox
        arguments = mailbox.address.first_host(), copy
        ticket = mailbox.call(Target(copy.sender, "sync_host"), (arguments, {}), False)
        # Another proc of this host may have asked first, so any preloaded module may be old.
        reload(future_of(ticket, Ticket.outcome, "Fetching the workspace").get())


def _was_missed(copy: Copy) -> bool:
    try:
        with open(copy.time_file()) as file:
            return int(file.read()) < copy.time_ns
    except (FileNotFoundError, ValueError):
        return True


def reload(changed: Collection[str]) -> None:
    """The modules at these paths under the root, and those that came from an older copy."""
    adopt()
    files = {os.path.join(os.environ[ROOT_VARIABLE], path) for path in changed}
    among, stale = folders(), []
    for name, module in list(sys.modules.items()):  # each comes after those that it imports
        facts, top = getattr(module, "__dict__", {}), name.partition(".")[0]
        if facts.get("__name__") != name or not facts.get("__spec__"):
            continue
        if top in ("monarch", "__main__") or top in sys.stdlib_module_names:
            continue
        path = name.replace(".", "/") + ("/__init__.py" if "__path__" in facts else ".py")
        if (found := _find(path, among)) and (found in files or found != facts.get("__file__")):
            stale.append(module)
            if "__path__" in facts:  # its parts are reloaded before it is
                module.__path__ = [os.path.dirname(found)]
    for module in stale:
        importlib.reload(module)
