"""These functions convert between sets of ranks and the ranges in which they are sent and shown."""

from collections.abc import Iterable, Iterator, Sequence


def to_ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Returns the consecutive runs, each as its first number and the one after its last."""
    ranges: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if ranges and ranges[-1][1] == number:
            ranges[-1] = ranges[-1][0], number + 1
        else:
            ranges.append((number, number + 1))
    return ranges


def from_ranges(ranges: Iterable[Sequence[int]]) -> Iterator[int]:
    return (number for first, end in ranges for number in range(first, end))
