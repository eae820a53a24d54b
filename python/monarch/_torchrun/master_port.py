"""This module reserves the port that rank 0 has announced, before and between torch's stores.

A socket stays bound to the port, so the kernel gives it to nobody who asks for a free one, and uses
it for no outgoing connection. That socket never listens, so early clients are refused and try
again. It has SO_REUSEADDR, as torch's store does, so a store in this process or in a child can bind
and listen beside it.

`monarch run` serves the store itself instead. That does not suit procs, which outlive a process
group: torch names the keys of every default group alike, so a second `init_process_group` on the
same store would read the first one's addresses.
"""

import socket

from monarch._base import sockets

_reservation: socket.socket | None = None


def reserve(port: int = 0) -> int:
    """Reserves `port`, or a free one, instead of any other. Raises `OSError` if it is taken."""
    global _reservation
    if _reservation is None or _reservation.getsockname()[1] != port:
        release()
        _reservation = _bind(port)
    return int(_reservation.getsockname()[1])


def release() -> None:
    """Gives up the port, if one is reserved. A store that is running keeps its own socket."""
    global _reservation
    if _reservation is not None:
        _reservation.close()
        _reservation = None


def _bind(port: int) -> socket.socket:
    """Binds every address of both families, as torch's store may."""
    # A restarted rank 0 has to bind among the closed connections of its predecessor. A free port is
    # picked without the option, so that it is shared with nothing.
    bound = sockets.bind("", port, [socket.SO_REUSEADDR] if port else [])
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    return bound
