"""This module has the handle to a mesh of actors."""

from typing import Any, Generic, TypeVar

from monarch._native import Mailbox, Members, Shape, Ticket
from monarch._runtime import process
from monarch._runtime.context import context
from monarch._runtime.future import Future, Outcome, future_of, reads_as
from monarch._runtime.mesh_view import MeshView
from monarch.actor._definition import Interface
from monarch.actor._endpoint import Endpoint, NotAnEndpoint

_T = TypeVar("_T")


def read_stop(ticket: Ticket) -> Outcome:
    """Reads the outcome of a stop, after the last output of what has stopped has been shown."""
    if started := process.started():
        started.flush_output()
    return True, None


class MeshOfActors(MeshView):
    """This base class has what a handle offers besides endpoints, which may not take its names."""

    _members: Members
    _mesh_name: str
    _owner: Mailbox | None

    @property
    def initialized(self) -> Future[None]:
        """Completes when the actors exist, which may be before their `__init__` has returned."""
        ticket = context()._mailbox.probe(self._members)
        return future_of(ticket, reads_as(None), f"Spawning {self._mesh_name}")

    def stop(self, reason: str = "stopped by client") -> Future[None]:
        """Lets the actors read their messages, stops what they own and runs their `__cleanup__`."""
        if self._owner is None:
            raise NotImplementedError(
                f"only the handle from spawn can stop {self._mesh_name}, not a slice or a copy"
            )
        ticket = self._owner.stop_mesh(self._members, reason)
        return future_of(ticket, read_stop, f"Stopping {self._mesh_name}")


class ActorMesh(MeshOfActors, Generic[_T]):
    """This handle to a mesh of actors has each of their endpoints as an attribute.

    It can be sent, and dropping it stops nothing.
    """

    def __init__(
        self, members: Members, name: str, interface: Interface, owner: Mailbox | None = None
    ) -> None:
        self._members = members
        self._shape = members.view
        self._mesh_name = name
        self._interface = interface
        self._owner = owner

    def _with_shape(self, shape: Shape) -> "ActorMesh[_T]":
        return ActorMesh(self._members.with_view(shape), self._mesh_name, self._interface)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name not in self._interface.endpoints:
            raise AttributeError(name)
        if name in self._interface.endpoints:
            found: Endpoint[..., Any] = Endpoint(
                self._members, self._mesh_name, name, *self._interface.endpoints[name]
            )
            setattr(self, name, found)
            return found
        if name in self._interface.others:
            return NotAnEndpoint(self._members, self._mesh_name, name, self._interface.others[name])
        raise AttributeError(f"{self._interface.class_name} has no endpoint {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._interface.endpoints]

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorMesh, (self._members, self._mesh_name, self._interface)

    def __repr__(self) -> str:
        return f"ActorMesh({self._interface.class_name} {self._mesh_name!r}, {self.extent})"


def check_endpoint_names(interface: Interface) -> None:
    reserved = {*dir(ActorMesh), *MeshOfActors.__annotations__, "_shape", "_interface"}
    if collisions := reserved & interface.endpoints.keys():
        name = min(collisions)
        raise ValueError(
            f"the mesh's own {name!r} collides with an endpoint name of {interface.class_name}: "
            "rename the endpoint"
        )
