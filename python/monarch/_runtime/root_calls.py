"""This module runs a function of ours on the root actor of other processes.

Every process has a root actor from its start, so this is how the runtime's own features reach a
proc or the controller. The function travels by name, and unpickling imports its module, so the root
actor need know none of them. It runs on the root actor's one thread, and must not wait for long.
"""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from monarch._native import Mailbox, Members, Target, Ticket
from monarch._runtime.channel import PORT_SUFFIX, Port

_P = ParamSpec("_P")


def call_root(
    sender: Mailbox,
    roots: Members,
    function: Callable[_P, object],
    /,
    *args: _P.args,
    **kwargs: _P.kwargs,
) -> Ticket:
    """Calls `function` on each of `roots`, which answers with its result."""
    target = Target(roots, _method_name(function))
    return sender.call(target, ((function, *args), kwargs), False)


def call_root_with_port(
    sender: Mailbox,
    roots: Members,
    function: Callable[Concatenate[Port[Any], _P], None],
    /,
    *args: _P.args,
    **kwargs: _P.kwargs,
) -> Ticket:
    """Calls `function` on each of `roots` with the response port, so that it can answer later."""
    target = Target(roots, _method_name(function) + PORT_SUFFIX)
    return sender.call(target, ((function, *args), kwargs), False)


def serve(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """The root actor handles a message from `call_root` with this."""
    return function(*args, **kwargs)


def serve_with_port(
    port: Port[Any], function: Callable[..., None], /, *args: object, **kwargs: object
) -> None:
    """The root actor handles a message from `call_root_with_port` with this."""
    function(port, *args, **kwargs)


def _method_name(function: Callable[..., object]) -> str:
    """Only people read this name, in errors and traces."""
    return function.__name__.lstrip("_")
