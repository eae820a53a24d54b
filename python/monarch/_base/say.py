"""This module writes the package's own lines for the user to stderr."""

import contextlib
import sys

#: It grows with each line of the package's own, and with each piece of the procs' output.
writes = 0


def count_write() -> None:
    global writes
    writes += 1


def say(text: str, prefix: str = "monarch") -> None:
    """Writes `prefix: text` at once. It never raises, even if the terminal has hung up."""
    count_write()
    with contextlib.suppress(OSError, ValueError):
        # With its newline in the same write, no other process's output comes into the line.
        print(f"{prefix}: {text}\n", end="", file=sys.stderr, flush=True)
