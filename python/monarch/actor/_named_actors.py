"""`get_or_spawn_controller` gives each name one actor, which lives in the controller's process."""

import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from monarch._native import Failure, Ticket
from monarch._runtime import process
from monarch._runtime.context import context
from monarch._runtime.errors import SupervisionError
from monarch._runtime.future import Future, future_of
from monarch._runtime.root_calls import call_root
from monarch._runtime.serialization.pickling import PickledValue
from monarch.actor._actor_mesh import MeshOfActors
from monarch.actor._definition import Actor
from monarch.actor._proc_mesh import this_proc

_P = ParamSpec("_P")
_A = TypeVar("_A", bound=Actor)

# Each runtime that the controller starts has its own names. An actor that fails leaves its error.
_by_process: weakref.WeakKeyDictionary[process.Process, dict[str, MeshOfActors | SupervisionError]]
_by_process = weakref.WeakKeyDictionary()


def get_or_spawn_controller(
    name: str, Class: Callable[_P, _A], *args: _P.args, **kwargs: _P.kwargs
) -> Future[_A]:
    """Gives the one actor of this name, which lives in the controller's process.

    The first request, from anywhere, constructs it. Later ones ignore the class and arguments.
    """
    controller = process.current().controller
    constructor = PickledValue.of((Class, args, kwargs))
    ticket = call_root(context()._mailbox, controller, _get_or_spawn_controller, name, constructor)
    return future_of(ticket, Ticket.outcome, f"Getting the controller {name}")


def _get_or_spawn_controller(name: str, constructor: PickledValue) -> MeshOfActors:
    """This runs on the controller's root actor."""
    controller = process.current()
    actors = _by_process.setdefault(controller, {})

    def keep_error(failure: Failure) -> None:
        actors[name] = SupervisionError(failure.report)

    if name not in actors:
        cls, args, kwargs = constructor.open()
        mesh = this_proc().spawn(name, cls, *args, **kwargs)
        actors[name] = mesh
        controller.failure_handlers[mesh._members.inbox] = keep_error
    found = actors[name]
    if isinstance(found, SupervisionError):
        raise found
    return found
