"""These values make up the message with which an owner starts a proc."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from monarch._native import Extent, Members
from monarch._runtime.serialization.pickling import PickledValue


class Code(NamedTuple):
    """This handle leads to the record of a mesh's source files, which `code/record.py` keeps."""

    key: bytes
    #: The root actor of the process that has the record.
    keeper: Members
    #: The procs are replicas, perhaps of several meshes, and must all run the same code.
    is_for_replicas: bool
    #: The environment variables that keep a template from preloading other code.
    variables: dict[str, str]


class WorkspaceSync(NamedTuple):
    """This describes one call of `sync_workspace`, so that a new host can ask for it again."""

    #: It names the default folder on each host under which the files go, which is the "root".
    project: str
    #: It is equal for equal `dirs`.
    identity: str
    #: It maps each of the sender's folders to a path under the root.
    dirs: dict[str, str]
    exclude: list[str]
    #: The folders under the root that procs import from.
    import_path: list[str]
    #: When it happened, on the sender's clock.
    time_ns: int
    #: The root actor of the process that has the files.
    sender: Members


@dataclass(repr=False, eq=False)  # a repr would show the secret
class ProcSetup:
    """A proc gets this from its owner as it starts. The controller makes one for itself."""

    name: str
    extent: Extent
    #: It is the same in a whole job, and secures the links between the job's procs.
    secret: bytes
    #: The controller's root actor. It is None in the controller itself.
    controller: Members | None = None
    config: dict[str, Any] = field(default_factory=dict)
    #: The environment for the procs that this one starts in turn.
    environment: dict[str, str] | None = None
    bootstrap: PickledValue | None = None
    #: How many procs share its cores, unless its command's environment has said that.
    sharing_cores: int = 1
    #: The syncs that its host must have had, the latest first.
    syncs: Sequence[WorkspaceSync] = ()
    #: The code that it has to run, if procs of its mesh can be replaced.
    code: Code | None = None
    preload: Sequence[str] = ()
