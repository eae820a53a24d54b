"""The runtime's own lines for the user."""

import contextlib
import sys


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # the terminal may have hung up
        print(f"monarch: {text}", file=sys.stderr, flush=True)
