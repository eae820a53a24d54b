"""This module safely reads the frames of threads that are running.

Python 3.11 makes a frame's object when it is first asked for, and may collect garbage meanwhile.
That can let the frame's thread return from it, and the reader then gets freed memory.
"""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from monarch._native import without_collecting


def innermost() -> dict[int, FrameType]:
    """Returns the innermost frame of each thread, by the thread's id."""
    return without_collecting(sys._current_frames)  # type: ignore[no-any-return]


def peek(owner: object, name: str) -> Any:
    """Reads an attribute that may make an object: `f_back`, `f_locals` or `cr_frame`."""
    return without_collecting(getattr, owner, name, None)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields the frame, and then each of its callers."""
    while frame:
        yield frame
        frame = peek(frame, "f_back")
