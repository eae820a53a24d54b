"""This module makes one report of a failure and of those that follow it closely."""

import re
import time
from collections.abc import Callable, Iterable

from monarch._runtime.errors import MeshFailure

# Failures count as one event until there is a pause this long, or the whole has taken this long.
_PAUSE_S = 0.15
_GATHERING_S = 1.0
_ENTRIES_MAX = 5
_RANGES_MAX = 8


def gather(next_failure: Callable[[float], MeshFailure | None]) -> list[MeshFailure]:
    """Collects the failures that follow. `next_failure` takes a time-out in seconds."""
    deadline = time.monotonic() + _GATHERING_S
    failures = []
    while time.monotonic() < deadline and (failure := next_failure(_PAUSE_S)):
        failures.append(failure)
    return failures


def with_consequences(first: MeshFailure, later: Iterable[MeshFailure]) -> str:
    """Returns the first report in full, and a line for each set of ranks that failed alike."""
    alike: dict[tuple[str, str], list[MeshFailure]] = {}
    for failure in later:
        if failure.crashed_ranks:  # the others are messages that came back
            alike.setdefault(_kind_of(failure), []).append(failure)
    lines = [first.report()]
    for kind, failures in list(alike.items())[:_ENTRIES_MAX]:
        ranks = sorted(rank for failure in failures for rank in failure.crashed_ranks)
        count = f"{len(ranks)} other rank{'s' if len(ranks) > 1 else ''}"
        who = f"{count} of {failures[0].mesh_name} ({_ranges(ranks)})"
        if kind == _kind_of(first):
            lines.append(f"  {who} failed in the same way.")
        else:
            summary = failures[0]._failure.summary
            if len(ranks) > 1:
                summary = re.sub("^was ", "were ", summary)
            lines.append(f"  {who} then {summary}")
    if left_out := sum(map(len, list(alike.values())[_ENTRIES_MAX:])):
        lines.append(f"  {left_out} more failed in other ways.")
    return "\n".join(lines)


def _kind_of(failure: MeshFailure) -> tuple[str, str]:
    """Failures of one mesh are shown together if their summaries differ only in numbers."""
    return failure.mesh_name, re.sub(r"0x[0-9a-f]+|\d+", "", failure._failure.summary)


def _ranges(ranks: list[int]) -> str:
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and runs[-1][-1] + 1 == rank:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    if len(names) > _RANGES_MAX:
        names[_RANGES_MAX:] = ["..."]
    return ", ".join(names)
