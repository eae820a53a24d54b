"""This package lets one script drive meshes of processes and actors."""

from collections.abc import Callable

from monarch._native import Extent, MailboxFull, Point
from monarch._runtime import hooks
from monarch._runtime.channel import Channel, Port, PortReceiver
from monarch._runtime.command import BootstrapCommand, default_bootstrap_cmd
from monarch._runtime.context import (
    context,
    current_actor_name,
    current_rank,
    current_size,
)
from monarch._runtime.controller.faults import exit_on_fault
from monarch._runtime.controller.lifecycle import shutdown_context, start_controller
from monarch._runtime.errors import ActorError, MeshFailure, SupervisionError
from monarch._runtime.future import Future
from monarch._runtime.ids import ProcId, Uid
from monarch._runtime.instance import Context
from monarch._runtime.preemption import Preempted, delay_preemption
from monarch._runtime.telemetry.meter import get_meter
from monarch._runtime.telemetry.spans import span, traced
from monarch.actor import config
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._actor_mesh import MeshOfActors as MeshOfActors
from monarch.actor._definition import Actor, concurrent_endpoint, endpoint
from monarch.actor._endpoint import Accumulator, Endpoint, as_endpoint, send
from monarch.actor._host_mesh import HostMesh, resend_workspace, this_host
from monarch.actor._named_actors import get_or_spawn_controller
from monarch.actor._proc_mesh import ProcMesh, this_proc
from monarch.actor._restart import Restart
from monarch.actor._value_mesh import ValueMesh
from monarch.actor._worker_loop import hosts_from_config, run_worker_loop_forever
from monarch.actor._workers import attach, attach_to_workers, enable_transport
from monarch.actor._workers import attach_with_key as attach_with_key
from monarch.config import ChannelTransport

#: It is called for each failure in a mesh that the controller owns. Assign your own: returning
#: handles the failure, and raising ends the program.
unhandled_fault_hook: Callable[[MeshFailure], object] = exit_on_fault

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "BootstrapCommand",
    "Channel",
    "ChannelTransport",
    "Context",
    "Endpoint",
    "Extent",
    "Future",
    "HostMesh",
    "MailboxFull",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "Preempted",
    "ProcId",
    "ProcMesh",
    "Restart",
    "SupervisionError",
    "Uid",
    "ValueMesh",
    "as_endpoint",
    "attach",
    "attach_to_workers",
    "concurrent_endpoint",
    "config",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "default_bootstrap_cmd",
    "delay_preemption",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "hosts_from_config",
    "run_worker_loop_forever",
    "send",
    "shutdown_context",
    "span",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
]

hooks.make_proc_mesh.register(ProcMesh)
hooks.make_host_mesh.register(HostMesh)
# Users assign these two, so they are looked up at each use.
hooks.unhandled_fault.register(lambda failure: unhandled_fault_hook(failure))
hooks.wants_log_prefix.register(lambda: config.prefix_python_logs_with_actor)
hooks.resend_workspace.register(resend_workspace)
hooks.start_controller.register(start_controller)
