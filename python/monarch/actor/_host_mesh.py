"""The handle to the machines on which procs start."""

import operator
import os
import pickle
from collections.abc import Callable, Mapping, Sequence

from monarch import _native, config
from monarch._native import Extent, Point, Region, Shape
from monarch.actor import _command, _process
from monarch.actor._command import BootstrapCommand
from monarch.actor._context import context
from monarch.actor._future import Future, future_of, reads_as
from monarch.actor._pickling import Sealed
from monarch.actor._proc_mesh import ProcMesh
from monarch.actor._restart import Restart
from monarch.actor._view import MeshView


class HostMesh(MeshView):
    stream_logs = False
    is_fake_in_process = False

    def __init__(self, host: int, shape: Shape) -> None:
        self._host = host
        self._shape = shape

    def _with_shape(self, shape: Shape) -> "HostMesh":
        return HostMesh(self._host, shape)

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
        proc starts afresh instead.
        """
        extent = self._extent_with(per_host or {})
        if bootstrap is not None and not callable(bootstrap):
            raise TypeError(f"bootstrap must be a function without arguments, not {bootstrap!r}")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        restart = restart or Restart(max_restarts=0)
        if not isinstance(restart, Restart):
            raise TypeError(f"restart must be a monarch.actor.Restart, not {restart!r}")
        process = _process.current()
        environment = process.setup.environment or dict(os.environ)
        commands = _command.plan(extent, environment, bootstrap_command, proc_bind, preload)
        setup = _process.Setup(
            name or "anon",
            extent,
            process.controller,
            config.get_runtime_config(),
            environment,
            Sealed.of(bootstrap) if bootstrap else None,
        )
        owner = context().actor_instance
        procs = owner._mailbox.spawn_procs(
            setup.name,
            extent,
            commands,
            pickle.dumps(setup, 5),
            restart._policy(),
            _output_options(),
        )
        if restart.on_restart:
            owner._on_restart[procs.mesh] = restart.on_restart
        return ProcMesh(procs, owner._mailbox)

    def _extent_with(self, per_host: Mapping[str, int]) -> Extent:
        if not isinstance(per_host, Mapping | Extent) or not all(type(k) is str for k in per_host):
            raise TypeError(f'per_host maps labels to sizes, like {{"gpus": 8}}, not {per_host!r}')
        sizes = [operator.index(per_host[label]) for label in per_host]
        if any(abs(size) >= 2**63 for size in sizes):
            raise ValueError(f"{per_host} is too many procs")
        extent = Extent([*self.extent, *per_host], [*self.extent.sizes, *sizes])
        _native.check_proc_count(extent)
        return extent

    @property
    def initialized(self) -> Future[bool]:
        ticket = context()._mailbox.probe(_process.current().controller)
        return future_of(ticket, reads_as(True), "Connecting to the hosts")

    @property
    def region(self) -> Region:
        return self._shape.region

    def __eq__(self, other: object) -> bool:
        return isinstance(other, HostMesh) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._host, self._shape))

    def __repr__(self) -> str:
        return f"HostMesh({self.extent})"


def _output_options() -> _native.OutputOptions:
    settings = config.get_global_config()
    directory = os.path.abspath(settings["log_dir"]) if settings["enable_file_capture"] else ""
    tail_lines = min(settings["tail_log_lines"], 2**32 - 1)
    return _native.OutputOptions(settings["prefix_with_rank"], tail_lines, os.fsencode(directory))


def this_host() -> HostMesh:
    """The caller's machine, as a mesh with no dimensions."""
    return HostMesh(context()._mailbox.address.host, Shape.unity())
