"""This module converts durations between text, such as "1h 30m", and nanoseconds."""

from itertools import groupby

SECOND_NS = 10**9
YEAR_NS = 31_557_600 * SECOND_NS

# The largest unit comes first. Each is written with the first of its spellings.
_UNITS = {
    YEAR_NS: ("year", "years", "y", "yr", "yrs"),
    2_630_016 * SECOND_NS: ("month", "months", "M"),
    86_400 * SECOND_NS: ("day", "days", "d"),
    3_600 * SECOND_NS: ("h", "hr", "hrs", "hour", "hours"),
    60 * SECOND_NS: ("m", "min", "mins", "minute", "minutes"),
    SECOND_NS: ("s", "sec", "secs", "second", "seconds"),
    10**6: ("ms", "msec", "millis"),
    10**3: ("us", "µs", "usec"),
    1: ("ns", "nsec", "nanos"),
}
_UNIT_NS = {name: size for size, names in _UNITS.items() for name in names}
_UNIT_NS |= dict.fromkeys(("w", "wk", "wks", "week", "weeks"), 7 * _UNIT_NS["day"])


def parse_ns(text: str) -> int | None:
    """Returns the nanoseconds that `text` stands for, or None if it is not a duration."""
    words = ["".join(run).strip() for _, run in groupby(text.strip(), str.isalpha)]
    if not words or len(words) % 2:
        return None
    total = 0
    for number, unit in zip(words[::2], words[1::2], strict=True):
        integer, _, fraction = number.partition(".")
        if not (integer + fraction).isdecimal() or unit not in _UNIT_NS:
            return None
        total += int(integer + fraction) * _UNIT_NS[unit] // 10 ** len(fraction)
    return total


def format_ns(duration_ns: int) -> str:
    """Returns the normal spelling of a duration."""
    parts = []
    for size, (name, *_) in _UNITS.items():
        count, duration_ns = divmod(duration_ns, size)
        if count:
            plural = "s" if count > 1 and size >= _UNIT_NS["day"] else ""
            parts.append(f"{count}{name}{plural}")
    return " ".join(parts) or "0s"
