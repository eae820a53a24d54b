"""These functions format numbers and names for people to read."""

import re
from collections.abc import Iterable

from monarch._inspection.client.ranges import to_ranges
from monarch._runtime.channel import PORT_SUFFIX

_RANGES_MAX = 12


def numbers(values: Iterable[int]) -> str:
    """Formats a set of numbers like "0-3,7"."""
    ranges = to_ranges(values)
    shown = ranges[:_RANGES_MAX]
    text = ",".join(
        str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in shown
    )
    rest = sum(end - first for first, end in ranges[_RANGES_MAX:])
    return f"{text} and {rest} more" if rest else text


def counted(count: int, noun: str) -> str:
    """Formats a count like "3 procs"."""
    return f"{count:,} {_inflected(noun, count)}"


def listed(noun: str, values: Iterable[int]) -> str:
    """Formats a set of numbers like "ranks 0-3,7"."""
    values = set(values)
    return f"{_inflected(noun, len(values))} {numbers(values)}"


def _inflected(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(byte_count: float) -> str:
    if byte_count < 2**30:
        return f"{byte_count / 2**20:.0f} MiB"
    return f"{byte_count / 2**30:.1f} GiB"


def method_name(name_on_wire: str) -> str:
    return name_on_wire.removesuffix(PORT_SUFFIX)


def printable(text: str) -> str:
    """Drops colours and escapes control characters, so that a job cannot drive the terminal."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text
    )
