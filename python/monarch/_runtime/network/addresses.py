"""This module parses the addresses of workers, as users write them, and listens at them."""

import errno
import os
import re
import socket
import stat
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from monarch._base import sockets

_PORT_MAX = 65535
_UNIX_NAME_BYTES_MAX = 107


@dataclass(frozen=True)
class _Tcp:
    """This is the address of a TCP socket."""

    host: str
    port: int = 0
    descriptor: int | None = None  # of an inherited socket, in place of a port

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port}"


@dataclass(frozen=True)
class _Unix:
    """This is the address of a Unix socket."""

    name: str  # an absolute path, or "@" and an abstract name

    def __str__(self) -> str:
        return f"ipc://{self.name}"


def to_dial(address: str) -> str:
    """Returns `address` as tcp://host:port, tcp://[v6]:port, ipc:///path or ipc://@abstract."""
    advertised, _ = _parse(address)
    if isinstance(advertised, _Tcp) and advertised.port == 0:
        raise ValueError(
            f"cannot dial {address!r}: only the worker knows which port that is. "
            "Use the address that it printed"
        )
    return str(advertised)


def listen(address: str) -> tuple[socket.socket, str]:
    """Returns a listening socket, which the caller owns, and the address at which to dial it."""
    advertised, bound = _parse(address)
    try:
        listener = _listen_unix(bound.name) if isinstance(bound, _Unix) else _listen_tcp(bound)
    except OSError as error:
        raise OSError(error.errno, f"cannot listen on {address!r}: {error.strerror}") from None
    if isinstance(advertised, _Tcp):
        host = socket.gethostname() if advertised.host in ("0.0.0.0", "::") else advertised.host
        advertised = _Tcp(host, advertised.port or listener.getsockname()[1])
    return listener, str(advertised)


def _parse(address: str) -> tuple[_Tcp, _Tcp] | tuple[_Unix, _Unix]:
    """Returns the address to advertise, and the one to bind."""
    if not isinstance(address, str):
        raise TypeError(f'an address is a string such as "tcp://node7:26600", not {address!r}')
    text = re.sub(r"^service[^@:/]*@", "", address.strip())
    scheme, _, rest = text.partition("://")
    try:
        if not address.strip().isprintable():
            raise ValueError("it holds a line break or another character that does not print")
        if scheme.lower() == "inproc":
            if not re.fullmatch(r"[0-9]{1,20}", rest):
                raise ValueError("inproc:// takes a number")
            unix = _Unix(f"@monarch-inproc-{os.getpid()}-{int(rest)}")
            return unix, unix
        if scheme.lower() == "ipc":
            unix = _parse_unix(rest)
            return unix, unix
        advertised, has_both, bound = text.partition("@")
        return _parse_tcp(advertised), _parse_tcp(bound if has_both else advertised)
    except ValueError as error:
        raise ValueError(f"bad address {address!r}: {error}") from None


def _parse_unix(name: str) -> _Unix:
    if name in ("", "@"):
        raise ValueError("ipc:// takes a path, or @ and a name")
    if not name.startswith("@"):
        name = os.path.abspath(name)
    if (size := len(os.fsencode(name))) > _UNIX_NAME_BYTES_MAX:
        raise ValueError(
            f"the socket's full name has {size} bytes, and the limit is {_UNIX_NAME_BYTES_MAX}"
        )
    return _Unix(name)


def _parse_tcp(text: str) -> _Tcp:
    scheme, separator, rest = text.rpartition("://")
    if separator and scheme.lower() != "tcp":
        raise ValueError("expected tcp://host:port, ipc://path, inproc://n or tcp://...@tcp://...")
    host, colon, port = rest.rpartition(":")
    if not colon or rest.endswith("]"):
        raise ValueError("it has no port; expected tcp://host:port")
    if host == "*":
        raise NotImplementedError(
            f"{text!r} is not supported: to listen on every interface, use tcp://0.0.0.0:{port}"
        )
    if re.fullmatch(r"fd[0-9]{1,9}", port):
        return _Tcp(_parse_host(host), descriptor=int(port[2:]))
    if not re.fullmatch(r"[0-9]{1,5}", port) or int(port) > _PORT_MAX:
        raise ValueError(f"the port {port!r} is not a number from 0 to {_PORT_MAX}")
    return _Tcp(_parse_host(host), int(port))


def _parse_host(host: str) -> str:
    import ipaddress  # only a program with workers needs it

    with suppress(ValueError):
        return str(ipaddress.ip_address(re.sub(r"^\[(.*)\]$", r"\1", host)))
    # The resolver would take "10.1" or "010.0.0.1" for some other machine's address.
    is_numeric = re.fullmatch(r"[0-9.]+", host)
    if is_numeric or not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", host, re.ASCII):
        raise ValueError(f"{host!r} is neither a host name nor an IP address")
    return host


def _listen_tcp(address: _Tcp) -> socket.socket:
    if address.descriptor is not None:
        return _inherit(address.descriptor)
    return sockets.listen(address.host, address.port)


def _inherit(descriptor: int) -> socket.socket:
    listener = socket.socket(fileno=descriptor)
    with ExitStack() as on_failure:
        on_failure.callback(listener.detach)  # the descriptor stays its owner's
        is_ip = listener.family in (socket.AF_INET, socket.AF_INET6)
        if not is_ip or listener.type != socket.SOCK_STREAM or listener.getsockname()[1] == 0:
            raise OSError(errno.EINVAL, f"descriptor {descriptor} is not a bound TCP socket")
        listener.listen(sockets.BACKLOG)
        on_failure.pop_all()
    listener.set_inheritable(False)
    return listener


def _listen_unix(name: str) -> socket.socket:
    if name.startswith("@"):
        return _listen_at_unix_name("\0" + name[1:])
    with suppress(FileNotFoundError):
        if not stat.S_ISSOCK(os.lstat(name).st_mode):
            raise OSError(errno.EEXIST, "that file exists and is not a socket")
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(name) == errno.ECONNREFUSED:
                os.unlink(name)
    return _listen_at_unix_name(name)


def _listen_at_unix_name(name: str) -> socket.socket:
    with ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        os.fchmod(listener.fileno(), 0o600)  # bind gives the file this mode
        listener.bind(name)
        listener.listen(sockets.BACKLOG)
        on_failure.pop_all()
    return listener
