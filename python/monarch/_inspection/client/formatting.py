"""Numbers and names as people read them."""

import re
from collections.abc import Iterable

from monarch._inspection.client.probe import spans
from monarch.actor._endpoint import WITH_PORT, WITH_TENSORS

_RUNS_MAX = 12


def numbers(values: Iterable[int]) -> str:
    """Such as "0-3,7"."""
    runs = spans(list(values))
    words = [str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in runs]
    rest = sum(end - first for first, end in runs[_RUNS_MAX:])
    return ",".join(words[:_RUNS_MAX]) + f" and {rest} more" * bool(rest)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(noun: str, values: Iterable[int]) -> str:
    values = set(values)
    return f"{noun}{'s' * (len(values) != 1)} {numbers(values)}"


def duration(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.0f} µs"
    if seconds < 1:
        return f"{seconds * 1e3:.0f} ms"
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    return f"{count / 2**20:.0f} MiB" if count < 2**30 else f"{count / 2**30:.1f} GiB"


def method(name: str) -> str:
    return name.removeprefix(WITH_TENSORS).removesuffix(WITH_PORT)


def printable(text: str) -> str:
    """A job's names and output must not drive the terminal. Colours are dropped."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", text)
    return re.sub(
        r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text
    )
