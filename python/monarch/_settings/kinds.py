"""These functions are the kinds of value that a setting can hold.

Each function returns the value's normal form, or raises an error that says what was expected.
"""

from collections.abc import Callable

from monarch._settings.duration import SECOND_NS, YEAR_NS, format_ns, parse_ns
from monarch._settings.enums import ChannelTransport, Encoding

Kind = Callable[[object], object]

# Both fit the runtime's signed 64-bit counters; a few durations can be added to a clock.
INTEGER_MAX = 2**63 - 1
DURATION_MAX_NS = 10 * YEAR_NS

_TRANSPORTS = {
    "unix": ChannelTransport.Unix,
    "tcp": ChannelTransport.TcpWithHostname,
    "tls": ChannelTransport.Tls,
    "local": ChannelTransport.Local,
}


class OutOfRange(ValueError, TypeError):
    """A number does not fit its setting. PyTorch Monarch raises a TypeError for that."""


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError("expected True or False")
    return value


def text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


def count(value: object, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError("expected an integer")
    if not least <= value <= INTEGER_MAX:
        raise OutOfRange(f"expected an integer from {least} to 2**63 - 1")
    return value


def size(value: object) -> int:
    return count(value, least=1)


def fraction(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError("expected a number")
    if not 0 <= value <= 1:
        raise OutOfRange("expected a number from 0 to 1")
    return float(value)


def duration_ns(value: object) -> int:
    length_ns = parse_ns(value) if isinstance(value, str) else None
    if length_ns is None:
        raise TypeError('expected a string with units, such as "250ms", "30s" or "1h30m"')
    if length_ns > DURATION_MAX_NS:
        raise OutOfRange(f"expected at most {format_ns(DURATION_MAX_NS)}")
    return length_ns


def duration(value: object) -> str:
    return format_ns(duration_ns(value))


def liveness(value: object) -> str:
    if duration_ns(value) < SECOND_NS:
        raise OutOfRange("expected at least 1s, since TCP takes 0.2 s to resend one lost packet")
    return duration(value)


def encoding(value: object) -> Encoding:
    if not isinstance(value, Encoding):
        raise TypeError("expected a monarch.config.Encoding")
    return value


def transport(value: object) -> ChannelTransport | str:
    if isinstance(value, ChannelTransport):
        return value
    expected = 'expected a ChannelTransport, "tcp", or a URL such as "tcp://10.0.0.5:7000"'
    if not isinstance(value, str):
        raise TypeError(expected)
    if value in _TRANSPORTS:
        return _TRANSPORTS[value]
    scheme, _, address = value.partition("://")
    host, _, port = address.rpartition(":")
    if scheme in ("ipc", "inproc") and address:
        return value
    if scheme in ("tcp", "tls") and host and port.isdecimal() and int(port) < 2**16:
        return value
    raise ValueError(expected)


def from_environment(kind: Kind, spelling: str) -> object:
    """Returns the value that an environment variable's text stands for, still unchecked."""
    word = spelling.strip()
    if kind is flag:
        return {"1": True, "true": True, "0": False, "false": False}.get(word.lower(), word)
    if kind in (count, size) and word.removeprefix("-").isdecimal():
        return int(word)
    return word
