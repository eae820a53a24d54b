"""The handle to a mesh of processes."""

import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

from monarch._native import Mailbox, Members, Shape, Target, Ticket
from monarch._runtime import hooks
from monarch._runtime import process as _process
from monarch._runtime.context import context
from monarch._runtime.future import Future, Outcome, future_of
from monarch._runtime.mesh_view import MeshView, table_of
from monarch._runtime.serialization.pickling import Sealed
from monarch.actor._actor_mesh import ActorMesh, check_endpoint_names, read_stop
from monarch.actor._definition import Actor, Interface, check_arguments, parameters_of
from monarch.actor._endpoint import _old_engine

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from monarch.actor._host_mesh import HostMesh
    from monarch.tensor_engine import DeviceMesh, Tensor

_P = ParamSpec("_P")
_A = TypeVar("_A", bound=Actor)

#: Each is given a mesh that is about to stop.
before_stop = hooks.before_procs_stop


class ProcMesh(MeshView):
    """It can be sent, and dropping it stops nothing: it lives until `stop`, or its owner's end."""

    def __init__(
        self, members: Members, owner: Mailbox | None = None, whole: Members | None = None
    ) -> None:
        self._whole = whole or members  # that it is a slice of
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
        constructor = Class.__init__
        parameters = (
            (("self", 0, False),) if constructor is object.__init__ else parameters_of(constructor)
        )
        check_arguments(f"{Class.__name__}()", parameters, (None, *args), kwargs)
        owner = context().actor_instance

        def spawn_with(constructor: Sealed) -> Members:
            message = owner, self._members, interface.is_async, constructor
            return owner._mailbox.spawn_actors(name, interface.class_name, self._members, message)

        def spawn_wrapped(arguments: hooks.WrappedArguments) -> Members:
            return spawn_with(Sealed.of((Class, *hooks.message_of(arguments))))

        try:
            recipe = Sealed.of((Class, args, kwargs))
        except hooks.NeedsInterceptor:
            call = hooks.Call(f"{Class.__name__}()", self._members, "__init__", False, args, kwargs)
            if _old_engine():
                from monarch.tensor_engine._controller import endpoint_calls as old

                lending = vars(old)["Lending"](call.name, self._members, args, kwargs)
                members = spawn_with(Sealed.of((vars(old)["serve"], (Class, lending.order), {})))
                lending.begin(members, "__init__")
            else:
                members = hooks.call_interceptor.get().spawn(call, spawn_wrapped)
        else:
            members = spawn_with(recipe)
        return cast(_A, ActorMesh(members, name, interface, owner._mailbox))

    @property
    def initialized(self) -> Future[bool]:
        """True once every proc is up and its `bootstrap` has returned."""
        return self._ask_roots("ready")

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
        process = _process.current()
        process.runtime.merge_lines(self._members, aggregate_window_sec or 0)
        process.flush_output()
        await self._ask_roots("set_log_level", level)

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Stops the actors, and completes when the processes and their descendants have ended."""
        if self._owner is None:
            raise ValueError(
                "only the mesh that spawn_procs returned can stop, not a slice or copy"
            )
        for hook in before_stop:
            hook(self._members)
        self._stopped = True
        ticket = self._owner.stop_mesh(self._members, reason)
        context().actor_instance._on_restart.pop(self._members.mesh, None)
        return future_of(ticket, read_stop, "Stopping the procs")

    def activate(self) -> "AbstractContextManager[DeviceMesh]":
        """From now on, torch makes each new tensor on every proc."""
        return self._for_tensors().activate()

    def rank_tensor(self, dim: str | Sequence[str]) -> "Tensor":
        """An int64 scalar with each proc's index in these dimensions."""
        return self._for_tensors().rank(dim)

    def rank_tensors(self) -> "dict[str, Tensor]":
        return self._for_tensors().ranks

    def to_table(self) -> str:
        """The procs' ranks, with a column for each index of the last dimension."""
        return table_of(self._shape)

    def _for_tensors(self) -> "DeviceMesh":
        from monarch.tensor_engine import DeviceMesh

        return DeviceMesh.of(self)

    @property
    def host_mesh(self) -> "HostMesh":
        """The host of a mesh of one proc."""
        from monarch.actor._host_mesh import HostMesh

        if len(self) != 1:
            raise NotImplementedError(f"host_mesh needs a mesh of one proc, not {self.extent}")
        return HostMesh(self._members.first_host())

    async def __aenter__(self) -> "ProcMesh":
        self._require_running()
        return self

    async def __aexit__(self, *exception: object) -> None:
        if not self._stopped:
            await self.stop()

    def _ask_roots(self, method: str, *args: object) -> Future[bool]:
        ticket = context()._mailbox.call(Target(self._members, method), (args, {}), False)
        return future_of(ticket, _read_readiness, "Reaching the procs")

    def _require_running(self) -> None:
        if self._stopped:
            raise RuntimeError("these procs have been stopped: call spawn_procs again")

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcMesh, (self._members, None, self._whole)

    def __repr__(self) -> str:
        return f"ProcMesh({self.extent})"


def _read_readiness(ticket: Ticket) -> Outcome:
    succeeded, error = ticket.outcome_by_rank()
    return succeeded, succeeded or error


def this_proc() -> ProcMesh:
    """The caller's own process, as a mesh with no dimensions."""
    return context().actor_instance.proc
