"""The enumerations that settings take as values."""

from enum import Enum, auto


class ChannelTransport(Enum):
    """How Monarch's controller listens for its procs. Ours only dials."""

    Unix = auto()
    TcpWithLocalhost = auto()
    TcpWithHostname = auto()
    Tls = auto()
    Local = auto()
    MetaTlsWithHostname = auto()
    MetaTlsWithIpV6 = auto()


class Encoding(Enum):
    """The values of `default_encoding`."""

    Bincode = auto()
    Json = auto()
    Multipart = auto()
