"""This module writes the package's own lines for the user to stderr."""

import contextlib
import sys


def say(text: str, prefix: str = "monarch") -> None:
    """Writes `prefix: text` at once. It never raises, even if the terminal has hung up."""
    with contextlib.suppress(OSError, ValueError):
        print(f"{prefix}: {text}", file=sys.stderr, flush=True)
