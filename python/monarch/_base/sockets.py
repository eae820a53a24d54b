"""This module binds TCP sockets, for IPv4 and IPv6 alike."""

import errno
import socket
from collections.abc import Sequence

#: The kernel lowers it to net.core.somaxconn.
BACKLOG = 65535


def wildcard_host() -> str:
    """Returns the host that stands for every interface, as it is written in a URL."""
    return "[::]" if socket.has_dualstack_ipv6() else "0.0.0.0"


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket, which the caller owns. The arguments are those of `bind`."""
    listener = bind(host, port)
    try:
        listener.listen(BACKLOG)
    except BaseException:
        listener.close()
        raise
    return listener


def bind(host: str, port: int, options: Sequence[int] = (socket.SO_REUSEADDR,)) -> socket.socket:
    """Returns a socket that is bound to the first address of `host` that this machine has.

    An empty `host` is every interface, of both families if the machine has both. Port 0 is any free
    port. `options` are flags at the level SOL_SOCKET, which are set first.
    """
    host = host or wildcard_host().strip("[]")
    *candidates, last = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    for family, *_, address in candidates:
        try:
            return _bind_address(family, address, options)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
    family, *_, address = last
    return _bind_address(family, address, options)


def _bind_address(
    family: socket.AddressFamily, address: tuple[object, ...], options: Sequence[int]
) -> socket.socket:
    bound = socket.socket(family)
    try:
        for option in options:
            bound.setsockopt(socket.SOL_SOCKET, option, True)
        if family == socket.AF_INET6:  # [::] is advertised by a name, which may resolve to IPv4
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        bound.bind(address)
    except BaseException:
        bound.close()
        raise
    return bound
