"""This module finds an address at which other machines can reach this one."""

import ipaddress
import socket
from enum import Enum, auto


class AddrType(Enum):
    """This is a kind of IP address. `Default` is IPv6 if there is one, and otherwise IPv4."""

    Default = auto()
    IPv4 = auto()
    IPv6 = auto()


_FAMILIES = {
    AddrType.Default: (socket.AF_INET6, socket.AF_INET),
    AddrType.IPv4: (socket.AF_INET,),
    AddrType.IPv6: (socket.AF_INET6,),
}


def free_port(address: str) -> int:
    """Returns a TCP port that is unused at `address`. Raises `OSError` if that cannot be bound."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


def own_address(kind: AddrType) -> str:
    """Returns an address of this machine's name that can be bound and is not link-local.

    It raises `RuntimeError` if there is none.
    """
    name = socket.gethostname()
    for family in _FAMILIES[kind]:
        for address in _resolve(name, family):
            if not ipaddress.ip_address(address).is_link_local and _can_bind(address):
                return address
    wanted = "IP" if kind is AddrType.Default else kind.name
    raise RuntimeError(
        f"the host name {name!r} resolves to no usable {wanted} address of this machine; "
        "fix its entry in DNS or /etc/hosts, or give the address yourself"
    )


def _resolve(name: str, family: socket.AddressFamily) -> list[str]:
    try:
        found = socket.getaddrinfo(name, None, family, socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return [str(address[0]) for *_, address in found]


def _can_bind(address: str) -> bool:
    try:
        free_port(address)
    except OSError:
        return False
    return True
