"""The handle to the machines on which procs start."""

import operator
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from monarch import _native, config
from monarch._base import cpu_threads
from monarch._native import Extent, Members, Point, Region, Runtime, Shape
from monarch._runtime import command
from monarch._runtime import process as _process
from monarch._runtime.callbacks import refuse_generator
from monarch._runtime.code.workspace import Synced
from monarch._runtime.command import BootstrapCommand
from monarch._runtime.context import context
from monarch._runtime.future import Future, future_of, reads_as
from monarch._runtime.mesh_view import MeshView
from monarch._runtime.serialization.pickling import Sealed
from monarch.actor._actor_mesh import read_stop
from monarch.actor._proc_mesh import ProcMesh
from monarch.actor._restart import Restart

if TYPE_CHECKING:
    from monarch._runtime.code.record import Code
    from monarch.tools.config import Workspace


@dataclass
class Attachment:
    """What the views of the mesh that `attach_to_workers` returned have in common."""

    runtime: Runtime
    hosts: Members  # with the spares
    ended: str | None = None
    ending: Future[None] | None = None


class HostMesh(MeshView):
    stream_logs = False
    is_fake_in_process = False
    _replicas_code: "Code | None" = None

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
        """The same hosts, whose procs run this interpreter. It needs monarch-cpp installed."""
        python = os.fspath(path)
        return HostMesh(self._members, python, self._attachment, self._is_owner, self._synced)

    def _for_replicas(self, code: "Code") -> "HostMesh":
        """The same hosts, whose procs all run `code`, and choose their own number of threads."""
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
        process = _process.current()
        code, own_code = self._replicas_code or process.setup.code, None
        if not (code and code.is_for_replicas):  # what a replica starts is part of its run
            code = None
            if restart.max_restarts:
                from monarch._runtime.code import record  # which most programs start sooner without

                code = own_code = record.keep(preload)
        is_template = bootstrap_command is None and proc_bind is None
        shares_cores = self._replicas_code is None
        is_here = len(self) == 1 and self._members.first_host() == this_host()._members
        environment = (
            (process.setup.environment or cpu_threads.users_environment()) if is_here else None
        )
        commands = command.plan(
            extent,
            extent.nelements // len(self),
            environment,
            self._python,
            bootstrap_command,
            proc_bind,
            preload,
            self._synced.variables() | (code.variables if code and preload else {}),
            shares_cores,
        )
        setup = _process.Setup(
            name or "anon",
            extent,
            process.setup.secret,
            process.controller,
            config.get_runtime_config(),
            environment,
            Sealed.of(bootstrap) if bootstrap else None,
            extent.nelements // len(self) if shares_cores and is_template else 1,
            self._synced.copies,
            code,
            list(preload),
        )
        owner = context().actor_instance
        procs = owner._mailbox.spawn_procs(
            setup.name,
            self._members,
            extent,
            commands,
            pickle.dumps(setup, 5),
            restart._policy(),
            _output_options(is_here),
        )
        if own_code:
            record.records[own_code.key].mesh = procs.mesh
        if restart.on_restart:
            for ended in [mesh for mesh in owner._on_restart if not process.runtime.owns(mesh)]:
                del owner._on_restart[ended]
            owner._on_restart[procs.mesh] = restart.on_restart
        for ended in [mesh for mesh in list(self._synced.procs) if not process.runtime.owns(mesh)]:
            self._synced.procs.pop(ended, None)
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
        await sender.sync(self, workspace, auto_reload)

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
        """True once every host is connected."""
        hosts = self._members
        if len(hosts.view) == 1 and hosts.first_host() == this_host()._members:
            hosts = _process.current().context._mailbox.address  # it may have no gateway
        return future_of(context()._mailbox.probe(hosts), reads_as(True), "Connecting to the hosts")

    def stop(self) -> Future[None]:
        """Stops the procs of this mesh, and leaves the workers running."""
        if self._is_owner and self._attachment and self._attachment.ending:
            return self._attachment.ending
        return self._end("stopped", retire=False)

    def shutdown(self) -> Future[None]:
        """Stops the procs, and makes the workers exit."""
        return self._end("shut down", retire=True)

    async def __aenter__(self) -> "HostMesh":
        self._owned()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._attachment and not self._attachment.ended:
            await self.shutdown()

    def _end(self, how: str, retire: bool) -> Future[None]:
        own = self._owned()
        own.ended = how
        for mesh in own.runtime.meshes_on(own.hosts):
            context().actor_instance._on_restart.pop(mesh, None)
        ticket = own.runtime.end_hosts(own.hosts, retire, f"the host mesh was {how}")
        own.ending = future_of(ticket, read_stop, "Stopping the hosts")
        return own.ending

    def _owned(self) -> Attachment:
        if not (self._attachment and self._is_owner):
            raise RuntimeError(
                "only the mesh that attach_to_workers returned can stop or shut down, "
                "not a slice, a copy or this_host()"
            )
        self._require_attached()
        return self._attachment

    def _require_attached(self) -> None:
        if self._attachment and self._attachment.ended:
            raise RuntimeError(f"these hosts have been {self._attachment.ended}: attach again")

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


def _output_options(is_here: bool) -> _native.OutputOptions:
    settings = config.get_global_config()
    directory = ""
    if settings["enable_file_capture"]:  # a worker completes a relative path itself
        directory = os.path.abspath(settings["log_dir"]) if is_here else settings["log_dir"] or "."
    tail_lines = min(settings["tail_log_lines"], 2**32 - 1)
    return _native.OutputOptions(settings["prefix_with_rank"], tail_lines, os.fsencode(directory))


def this_host() -> HostMesh:
    """The caller's machine, as a mesh with no dimensions."""
    return HostMesh(context()._mailbox.address.first_host())
