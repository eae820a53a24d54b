"""This module parses the debugger's selectors, such as `ranks(2:8:2)` and `ranks(gpus=(1,3))`."""

import ast
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

#: A selector tells from a rank and its coordinates whether it is selected.
Selector = Callable[[int, Mapping[str, int]], bool]


def parse(text: str) -> Selector:
    """Parses what stands between the brackets of `ranks(...)`."""
    parts = _split_at_outer_commas(text)
    try:
        if not any("=" in part for part in parts):
            ranks = [_numbers(part) for part in parts]
            return lambda rank, _: any(rank in each for each in ranks)
        dims = {name.strip(): _numbers(rest) for name, rest in (part.split("=") for part in parts)}
    except (SyntaxError, ValueError, TypeError):
        raise ValueError(
            f"ranks({text}) is none of ranks(5), ranks(0,2), ranks(2:8:2) and ranks(gpus=(1,3))"
        ) from None

    def picks(rank: int, point: Mapping[str, int]) -> bool:
        if unknown := dims.keys() - point.keys():
            raise ValueError(f"there is no dimension {min(unknown)!r}, only {list(point)}")
        return all(point[name] in wanted for name, wanted in dims.items())

    return picks


def _split_at_outer_commas(text: str) -> list[str]:
    parts = [""]
    depth = 0
    for character in text:
        if character == "(":
            depth += 1
        elif character == ")":
            depth -= 1
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def _numbers(text: str) -> Container[int]:
    """Parses a number, a tuple of numbers or a slice."""
    if ":" in text:
        bounds = [int(part) if part.strip() else None for part in text.split(":")]
        if any(bound is not None and bound < 0 for bound in bounds):
            raise ValueError(text)
        return range(sys.maxsize)[slice(*bounds)]
    value: Any = ast.literal_eval(text.strip())
    values = value if type(value) is tuple else [value]
    if not all(type(each) is int and each >= 0 for each in values):
        raise ValueError(text)
    return set(values)
