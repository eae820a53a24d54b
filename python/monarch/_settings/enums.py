"""Some settings take these enumerations as their values."""

from enum import Enum, auto


class ChannelTransport(Enum):
    """This says how PyTorch Monarch's controller listens for its procs. Ours only dials."""

    Unix = auto()
    TcpWithLocalhost = auto()
    TcpWithHostname = auto()
    Tls = auto()
    Local = auto()
    MetaTlsWithHostname = auto()
    MetaTlsWithIpV6 = auto()


class Encoding(Enum):
    """These are the values of `default_encoding`, which has no effect."""

    Bincode = auto()
    Json = auto()
    Multipart = auto()
