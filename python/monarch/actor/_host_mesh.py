"""This module has the handle to the machines on which procs start."""

import enum
import operator
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monarch import _native, config
from monarch._base import cpu_threads
from monarch._native import Extent, Members, Point, Region, Runtime, Shape
from monarch._runtime import command, process
from monarch._runtime.callbacks import refuse_generator
from monarch._runtime.channel import Port
from monarch._runtime.code.workspace import Synced
from monarch._runtime.command import BootstrapCommand
from monarch._runtime.context import context
from monarch._runtime.future import Future, future_of, reads_as
from monarch._runtime.mesh_view import MeshView
from monarch._runtime.proc_setup import Code, ProcSetup, WorkspaceSync
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor._actor_mesh import read_stop
from monarch.actor._proc_mesh import ProcMesh
from monarch.actor._restart import Restart

if TYPE_CHECKING:
    from monarch.tools.config import Workspace


class _End(enum.Enum):
    """A host mesh ends in one of these ways. The values are for messages."""

    STOPPED = "stopped"
    SHUT_DOWN = "shut down"


@dataclass(repr=False, eq=False)
class Attachment:
    """An attachment is the state that all views of one result of `attach_to_workers` share."""

    runtime: Runtime
    #: They include the spares.
    hosts: Members
    #: It is None until `stop` or `shutdown` has been called.
    end: _End | None = None
    ending: Future[None] | None = None


class HostMesh(MeshView):
    """This handle to a mesh of machines spawns procs on them. It can be sent."""

    stream_logs = False
    is_fake_in_process = False
    _replicas_code: Code | None = None

    def __init__(
        self,
        members: Members,
        python: str | None = None,
        attachment: Attachment | None = None,
        is_owner: bool = False,
        synced: Synced | None = None,
    ) -> None:
        self._members = members
        self._shape = members.view
        self._python = python
        self._attachment = attachment
        self._is_owner = is_owner
        self._synced = synced or Synced()

    def _with_shape(self, shape: Shape) -> "HostMesh":
        members = self._members.with_view(shape)
        return HostMesh(members, self._python, self._attachment, False, self._synced)

    def with_python_executable(self, path: str | os.PathLike[str]) -> "HostMesh":
        """Returns the same hosts, whose procs run this interpreter. It must have monarch-cpp."""
        python = os.fspath(path)
        return HostMesh(self._members, python, self._attachment, self._is_owner, self._synced)

    def _for_replicas(self, code: Code) -> "HostMesh":
        """Returns the same hosts, whose procs all run `code` and set their own thread counts."""
        hosts = HostMesh(self._members, self._python, self._attachment, False, self._synced)
        hosts._replicas_code = code
        return hosts

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None = None,
        *,
        preload: Sequence[str] = (),
        restart: Restart | None = None,
    ) -> ProcMesh:
        """Starts processes, which the caller owns, and returns at once.

        `bootstrap` runs in each before any actor. `preload` names modules to import once, in a
        template that the procs are forked from; with `proc_bind` or `bootstrap_command` each
        proc starts afresh instead, and imports them itself.
        """
        self._require_attached()
        extent = self._extent_with(per_host or {})
        if bootstrap is not None and not callable(bootstrap):
            raise TypeError(f"bootstrap must be a function without arguments, not {bootstrap!r}")
        refuse_generator(bootstrap, "bootstrap")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        restart = restart or Restart(max_restarts=0)
        if not isinstance(restart, Restart):
            raise TypeError(f"restart must be a monarch.actor.Restart, not {restart!r}")
        command.check_preload(preload)

        this_process = process.current()
        code = self._replicas_code or this_process.setup.code
        new_code = None
        if not (code and code.is_for_replicas):  # what a replica starts is part of its run
            if restart.max_restarts:
                from monarch._runtime.code import record  # most programs start sooner without it

                new_code = record.begin_record(preload)
            code = new_code
        variables = self._synced.variables()
        if code and preload:
            variables |= code.variables
        is_local = self._is_this_host()
        environment = None
        if is_local:
            environment = this_process.setup.environment or cpu_threads.users_environment()
        procs_per_host = extent.nelements // len(self)
        shares_cores = self._replicas_code is None
        commands = command.commands_for(
            extent,
            procs_per_host,
            environment=environment,
            python=self._python,
            command=bootstrap_command,
            proc_bind=proc_bind,
            preload=preload,
            extra_variables=variables,
            shares_cores=shares_cores,
        )
        is_template = bootstrap_command is None and proc_bind is None
        setup = ProcSetup(
            name=name or "anon",
            extent=extent,
            secret=this_process.setup.secret,
            controller=this_process.controller,
            config=config.get_runtime_config(),
            environment=environment,
            bootstrap=PickledValue.of(bootstrap) if bootstrap else None,
            sharing_cores=procs_per_host if shares_cores and is_template else 1,
            syncs=self._synced.syncs,
            code=code,
            preload=list(preload),
        )
        owner = context().actor_instance
        procs = owner._mailbox.spawn_procs(
            setup.name,
            self._members,
            extent,
            commands,
            pickle.dumps(setup, 5),
            restart._policy(),
            _output_options(is_local),
        )
        if new_code:
            record.drop_after_mesh(new_code, procs.mesh)
        if restart.on_restart:
            _forget_ended_meshes(owner._on_restart, this_process.runtime)
            owner._on_restart[procs.mesh] = restart.on_restart
        _forget_ended_meshes(self._synced.procs, this_process.runtime)
        self._synced.procs[procs.mesh] = procs, set()
        return ProcMesh(procs, owner._mailbox)

    async def sync_workspace(
        self, workspace: "Workspace", conda: bool = False, auto_reload: bool = False
    ) -> None:
        """Copies what has changed to each host. Procs spawned afterwards import it first.

        With `auto_reload`, running procs of this mesh reload the modules that have changed.
        """
        from monarch.actor._workspace_sync import sender

        if conda:
            raise NotImplementedError(
                "a conda environment cannot be synced: install it on each host"
            )
        if not (self._is_owner or self == this_host()):
            raise RuntimeError("a slice or a copy cannot sync: use the mesh that it was made from")
        self._require_attached()
        await sender.sync(self._spawn_sync_procs, self._synced, workspace, auto_reload)

    def _spawn_sync_procs(self) -> ProcMesh:
        # This mesh has synced nothing, so that its procs do not ask for the files themselves.
        return HostMesh(self._members, self._python, self._attachment).spawn_procs(name="sync")

    def _is_this_host(self) -> bool:
        return len(self) == 1 and self._members.first_host() == this_host()._members

    def _extent_with(self, per_host: Mapping[str, int]) -> Extent:
        if not isinstance(per_host, Mapping | Extent) or not all(type(k) is str for k in per_host):
            raise TypeError(f'per_host maps labels to sizes, like {{"gpus": 8}}, not {per_host!r}')
        sizes = [operator.index(per_host[label]) for label in per_host]
        if any(abs(size) >= 2**63 for size in sizes):
            raise ValueError(f"{per_host} is too many procs")
        extent = Extent([*self.extent, *per_host], [*self.extent.sizes, *sizes])
        _native.check_proc_count(extent, len(self))
        return extent

    @property
    def initialized(self) -> Future[bool]:
        """Completes with True once every host is connected."""
        hosts = self._members
        if self._is_this_host():
            hosts = process.current().context._mailbox.address  # it may have no gateway
        return future_of(context()._mailbox.probe(hosts), reads_as(True), "Connecting to the hosts")

    def stop(self) -> Future[None]:
        """Stops the procs of this mesh, and leaves the workers running."""
        if self._is_owner and self._attachment and self._attachment.ending:
            return self._attachment.ending
        return self._end(_End.STOPPED)

    def shutdown(self) -> Future[None]:
        """Stops the procs, and makes the workers exit."""
        return self._end(_End.SHUT_DOWN)

    async def __aenter__(self) -> "HostMesh":
        self._owned_attachment()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._attachment and not self._attachment.end:
            await self.shutdown()

    def _end(self, end: _End) -> Future[None]:
        attachment = self._owned_attachment()
        attachment.end = end
        for mesh in attachment.runtime.meshes_on(attachment.hosts):
            context().actor_instance._on_restart.pop(mesh, None)
        reason = f"the host mesh was {end.value}"
        ticket = attachment.runtime.end_hosts(attachment.hosts, end is _End.SHUT_DOWN, reason)
        attachment.ending = future_of(ticket, read_stop, "Stopping the hosts")
        return attachment.ending

    def _owned_attachment(self) -> Attachment:
        if not (self._attachment and self._is_owner):
            raise RuntimeError(
                "only the mesh that attach_to_workers returned can stop or shut down, "
                "not a slice, a copy or this_host()"
            )
        self._require_attached()
        return self._attachment

    def _require_attached(self) -> None:
        if self._attachment and self._attachment.end:
            raise RuntimeError(f"these hosts have been {self._attachment.end.value}: attach again")

    @property
    def region(self) -> Region:
        return self._shape.region

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostMesh) and self._members == other._members

    def __hash__(self) -> int:
        return hash((self._members.host, self._shape))

    def __reduce__(self) -> tuple[object, ...]:
        return HostMesh, (self._members, self._python, None, False, self._synced)

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def _forget_ended_meshes(by_mesh: dict[int, Any], runtime: Runtime) -> None:
    for mesh in list(by_mesh):
        if not runtime.owns(mesh):
            by_mesh.pop(mesh, None)


def _output_options(is_local: bool) -> _native.OutputOptions:
    settings = config.get_global_config()
    directory = ""
    if settings["enable_file_capture"]:  # a worker completes a relative path itself
        directory = os.path.abspath(settings["log_dir"]) if is_local else settings["log_dir"] or "."
    tail_lines = min(settings["tail_log_lines"], 2**32 - 1)
    return _native.OutputOptions(settings["prefix_with_rank"], tail_lines, os.fsencode(directory))


def this_host() -> HostMesh:
    """Returns the caller's machine, as a mesh with no dimensions."""
    return HostMesh(context()._mailbox.address.first_host())


def resend_workspace(port: Port[list[str]], host: Members, sync: WorkspaceSync) -> None:
    """Repeats a sync for a host that has missed it, on a thread of its own."""
    from monarch.actor._workspace_sync import sender

    arguments = port, HostMesh(host)._spawn_sync_procs, sync
    threading.Thread(target=sender.resend, name="monarch-sync", args=arguments, daemon=True).start()
