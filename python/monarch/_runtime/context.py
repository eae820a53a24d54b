"""This module keeps track of which actor the running code belongs to."""

from contextvars import ContextVar

from monarch._native import Point
from monarch._runtime import process
from monarch._runtime.instance import Context, Instance

#: A runner sets it before each call of an endpoint or a hook.
current: ContextVar[Context | None] = ContextVar("monarch_context", default=None)


def context() -> Context:
    """Returns the running actor's context, or outside any actor, that of the process's root actor.

    The first use outside an actor starts the runtime.
    """
    return current.get() or process.current().context


def running_actor() -> Instance | None:
    """Returns `context().actor_instance`, or None where that would start the runtime."""
    found = _context.get()
    return found.actor_instance if found else None


def current_rank() -> Point:
    return context().message_rank


def current_size() -> dict[str, int]:
    return dict(context().message_rank.extent.items())


def current_actor_name() -> str:
    return str(context().actor_instance.actor_id)


class _context:
    """Programs written for Monarch use this name to ask whether the runtime has started."""

    @staticmethod
    def get() -> Context | None:
        started = process.started()
        return current.get() or (started.context if started else None)
