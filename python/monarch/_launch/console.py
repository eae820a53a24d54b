"""This module prints the launcher's own lines for the user."""

import contextlib
import os


def say(text: str) -> None:
    """Writes the line in one call, so that the ranks' output cannot come between its parts."""
    with contextlib.suppress(OSError):  # the terminal may have hung up
        os.write(2, f"monarch run: {text}\n".encode(errors="backslashreplace"))
