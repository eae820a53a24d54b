"""This module has the handle to a mesh of processes."""

import logging
import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from monarch._native import Mailbox, Members, Shape, Ticket
from monarch._runtime import hooks, output, process
from monarch._runtime.channel import Port
from monarch._runtime.context import context
from monarch._runtime.future import Future, Outcome, future_of
from monarch._runtime.mesh_view import MeshView, table_of
from monarch._runtime.root_calls import call_root, call_root_with_port
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor._actor_mesh import ActorMesh, check_endpoint_names, read_stop
from monarch.actor._definition import Actor, Interface, check_arguments, parameters_of

if TYPE_CHECKING:
    from monarch.actor._host_mesh import HostMesh

_P = ParamSpec("_P")
_A = TypeVar("_A", bound=Actor)


class ProcMesh(MeshView):
    """This handle to a mesh of processes spawns actors on them.

    It can be sent, and dropping it stops nothing: the procs live until `stop` or their owner ends.
    """

    def __init__(
        self, members: Members, owner: Mailbox | None = None, whole: Members | None = None
    ) -> None:
        #: The mesh that this one is a slice of.
        self._whole = whole or members
        self._members = members
        self._shape = members.view
        self._owner = owner
        self._stopped = False

    def _with_shape(self, shape: Shape) -> "ProcMesh":
        return ProcMesh(self._members.with_view(shape), None, self._whole)

    def spawn(self, name: str, Class: Callable[_P, _A], *args: _P.args, **kwargs: _P.kwargs) -> _A:
        """Creates an actor on each proc, which the caller owns. The handle works at once."""
        if not isinstance(name, str):
            raise TypeError(f"spawn takes a name and then a class, but the name is {name!r}")
        if not (isinstance(Class, type) and issubclass(Class, Actor)):
            raise ValueError(f"{Class!r} is not a subclass of monarch.actor.Actor")
        self._require_running()
        interface = Interface.of(Class)
        check_endpoint_names(interface)
        if Class.__init__ is object.__init__:  # whose signature accepts anything
            parameters = parameters_of(lambda self, /: None)
        else:
            parameters = parameters_of(Class.__init__)
        check_arguments(f"{Class.__name__}()", parameters, (None, *args), kwargs)
        owner = context().actor_instance

        def spawn_with(constructor: PickledValue) -> Members:
            message = owner, self._members, interface.is_async, constructor
            return owner._mailbox.spawn_actors(name, interface.class_name, self._members, message)

        def spawn_wrapped(arguments: hooks.WrappedArguments) -> Members:
            return spawn_with(PickledValue.of((Class, *hooks.message_of(arguments))))

        try:
            constructor = PickledValue.of((Class, args, kwargs))
        except hooks.NeedsInterceptor:
            call = hooks.Call(f"{Class.__name__}()", self._members, "__init__", False, args, kwargs)
            members = hooks.call_interceptor.get().spawn(call, spawn_wrapped)
        else:
            members = spawn_with(constructor)
        return cast(_A, ActorMesh(members, name, interface, owner._mailbox))

    @property
    def initialized(self) -> Future[bool]:
        """Completes with True once every proc is up and its `bootstrap` has returned."""
        return future_of_all(call_root_with_port(context()._mailbox, self._members, _ready))

    async def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> None:
        """Sets the procs' log level. Their output reaches the controller in any case.

        With a window, lines of the whole mesh that differ only in digits are shown once for each.
        """
        if not 0 <= level <= 255:
            raise ValueError(f"level must be from 0 to 255, not {level}")
        if aggregate_window_sec is not None and not stream_to_client:
            raise RuntimeError("aggregate_window_sec needs stream_to_client=True")
        if not (aggregate_window_sec or 0) >= 0:
            raise ValueError(f"aggregate_window_sec cannot be {aggregate_window_sec}")
        this_process = process.current()
        this_process.runtime.merge_lines(self._members, aggregate_window_sec or 0)
        this_process.flush_output()
        ticket = call_root(context()._mailbox, self._members, output.set_log_level, level)
        await future_of_all(ticket)

    def _kill(self) -> None:
        """Sends SIGKILL to every proc, and does not wait. Any thread."""
        process.current().runtime.signal_procs(self._members.procs(), signal.SIGKILL)

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stops the actors, and completes when the processes and their descendants have ended."""
        if self._owner is None:
            raise ValueError(
                "only the mesh that spawn_procs returned can stop, not a slice or copy"
            )
        for hook in hooks.before_procs_stop:
            hook(self._members)
        self._stopped = True
        ticket = self._owner.stop_mesh(self._members, reason)
        context().actor_instance._on_restart.pop(self._members.mesh, None)
        return future_of(ticket, read_stop, "Stopping the procs")

    def activate(self) -> AbstractContextManager[Any]:
        """Has torch make each new tensor on every proc, until the returned context is left."""
        return hooks.handle_methods.get().activate(self)

    def rank_tensor(self, dim: str | Sequence[str]) -> Any:
        """Returns a distributed int64 scalar with each proc's index in these dimensions."""
        return hooks.handle_methods.get().rank_tensor(self, dim)

    def rank_tensors(self) -> dict[str, Any]:
        """Returns the `rank_tensor` of each dimension."""
        return hooks.handle_methods.get().rank_tensors(self)

    def to_table(self) -> str:
        """Lists the procs' ranks, with a column for each index of the last dimension."""
        return table_of(self._shape)

    @property
    def host_mesh(self) -> "HostMesh":
        """The host of a mesh of one proc."""
        if len(self) != 1:
            raise NotImplementedError(f"host_mesh needs a mesh of one proc, not {self.extent}")
        return cast("HostMesh", hooks.make_host_mesh.get()(self._members.first_host()))

    async def __aenter__(self) -> "ProcMesh":
        self._require_running()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._stopped:
            await self.stop()

    def _require_running(self) -> None:
        if self._stopped:
            raise RuntimeError("these procs have been stopped: call spawn_procs again")

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcMesh, (self._members, None, self._whole)

    def __repr__(self) -> str:
        return f"ProcMesh({self.extent})"


def _ready(port: Port[None]) -> None:
    """This runs on a proc's root actor, and answers once the proc's `bootstrap` has returned."""
    startup = process.current().startup

    def answer() -> None:
        if startup.error:
            port.exception(startup.error)
        else:
            port.send(None)

    startup.when_finished(answer)


def future_of_all(ticket: Ticket) -> Future[bool]:
    """Returns a future for a call to the root actors of procs, which is True if none raises."""

    def read(ticket: Ticket) -> Outcome:
        succeeded, error = ticket.outcome_by_rank()
        return (True, True) if succeeded else (False, error)

    return future_of(ticket, read, "Reaching the procs")


def this_proc() -> ProcMesh:
    """Returns the caller's own process, as a mesh with no dimensions."""
    return cast(ProcMesh, context().actor_instance.proc)
