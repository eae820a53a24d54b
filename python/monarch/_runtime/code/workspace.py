"""This module makes procs import the files that `sync_workspace` has copied to their host.

The files lie under one folder on each host, the *root*. `actor/_workspace_sync` copies them.
"""

import importlib
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from monarch._base.proc_variables import WORKSPACE_VARIABLE
from monarch._native import Members, Ticket
from monarch._runtime import hooks
from monarch._runtime.channel import Port
from monarch._runtime.context import context
from monarch._runtime.future import future_of
from monarch._runtime.proc_setup import WorkspaceSync
from monarch._runtime.root_calls import call_root_with_port

ROOT_VARIABLE = "WORKSPACE_DIR"
#: This folder in a host's root records what has been put there, and when.
RECORDS_FOLDER = ".monarch-sync"


@dataclass(repr=False, eq=False)
class Synced:
    """This is what has been synced to a host mesh. All its views share one.

    One that is sent to another process takes only the `syncs` along.
    """

    #: The latest comes first.
    syncs: list[WorkspaceSync] = field(default_factory=list)
    #: For each proc mesh, by its id: its procs, and the paths that changed since they reloaded.
    procs: dict[int, tuple[Members, set[str]]] = field(default_factory=dict)
    #: The signature of each path at the last sync. Another mesh may have sent a change meanwhile,
    #: so a host may have a file that its procs have yet to reload.
    signatures: dict[str, str] = field(default_factory=dict)

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that make a proc import the synced files."""
        if not self.syncs:
            return {}
        entries = dict.fromkeys(entry for sync in self.syncs for entry in sync.import_path)
        return {WORKSPACE_VARIABLE: "\n".join([self.syncs[0].project, *entries])}

    def __reduce__(self) -> tuple[Any, ...]:
        return Synced, (self.syncs,)


def root_of(project: str) -> str:
    root = os.environ.get(ROOT_VARIABLE) or f"~/.monarch/workspaces/{project}"
    return os.path.realpath(os.path.expanduser(root))


def time_file(sync: WorkspaceSync) -> str:
    """Returns the file that holds the `time_ns` of this host's last sync of the same folders."""
    return os.path.join(root_of(sync.project), RECORDS_FOLDER, f"{sync.identity}.time")


def folders() -> list[str]:
    """Returns the synced folders that this process imports from."""
    project, *entries = os.environ.get(WORKSPACE_VARIABLE, "").split("\n")
    return [os.path.normpath(os.path.join(root_of(project), entry)) for entry in entries]


def add_to_import_path() -> None:
    """Puts the synced folders first in `sys.path`."""
    project, _, _ = os.environ[WORKSPACE_VARIABLE].partition("\n")
    os.environ[ROOT_VARIABLE] = root_of(project)
    first = folders()
    sys.path[:] = first + [entry for entry in sys.path if entry not in first]
    importlib.invalidate_caches()


def locate(script: str) -> str:
    """Returns the script's synced copy if it is a relative path and has one, or else the script."""
    return _find(script, folders()) or script


def _find(path: str, among: Sequence[str]) -> str | None:
    return next(filter(os.path.isfile, (os.path.join(folder, path) for folder in among)), None)


def catch_up(syncs: Sequence[WorkspaceSync]) -> None:
    """Asks for the syncs that this host has missed, as one that replaces a lost host has."""
    for sync in filter(_was_missed, reversed(syncs)):
        mailbox = context()._mailbox
        host = mailbox.address.first_host()
        ticket = call_root_with_port(mailbox, sync.sender, _sync_host, host, sync)
        # Another proc of this host may have asked first, so any preloaded module may be old.
        _reload(future_of(ticket, Ticket.outcome, "Fetching the workspace").get())


def _was_missed(sync: WorkspaceSync) -> bool:
    try:
        with open(time_file(sync)) as file:
            return int(file.read()) < sync.time_ns
    except (FileNotFoundError, ValueError):
        return True


def _sync_host(port: Port[list[str]], host: Members, sync: WorkspaceSync) -> None:
    """This runs on the root actor of the process that has the files."""
    hooks.resend_workspace.get()(port, host, sync)


def reload_workspace(variables: Mapping[str, str], changed: Collection[str]) -> None:
    """This runs on the root actor of each proc, after a sync with `auto_reload`."""
    os.environ.update(variables)
    _reload(changed)


def _reload(changed: Collection[str]) -> None:
    """Reloads the modules at these paths under the root, and those that came from elsewhere."""
    add_to_import_path()
    changed_files = {os.path.join(os.environ[ROOT_VARIABLE], path) for path in changed}
    synced_folders = folders()
    stale = []
    for name, module in list(sys.modules.items()):  # each comes after those that it imports
        attributes = getattr(module, "__dict__", {})
        if attributes.get("__name__") != name or not attributes.get("__spec__"):
            continue
        package, _, _ = name.partition(".")
        if package in ("monarch", "__main__") or package in sys.stdlib_module_names:
            continue
        is_package = "__path__" in attributes
        path = name.replace(".", "/") + ("/__init__.py" if is_package else ".py")
        found = _find(path, synced_folders)
        if found and (found in changed_files or found != attributes.get("__file__")):
            stale.append(module)
            if is_package:  # its submodules are reloaded before it is
                module.__path__ = [os.path.dirname(found)]
    for module in stale:
        importlib.reload(module)
