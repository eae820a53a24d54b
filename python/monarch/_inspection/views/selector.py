"""Picks ranks, as in `ranks(0,2)`, `ranks(2:8:2)` and `ranks(hosts=0, gpus=(1,3))`."""

import ast
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

Selector = Callable[[int, Mapping[str, int]], bool]


def parse(text: str) -> Selector:
    """`text` is what stands between the brackets."""
    parts, depth = [""], 0
    for letter in text:
        depth += (letter == "(") - (letter == ")")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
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


def _numbers(text: str) -> Container[int]:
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
