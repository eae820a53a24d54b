"""Higher layers register here what they add to the status that a process reports."""

from collections.abc import Callable
from typing import Any

#: Each of these gives one more part of the status, under its name, as a value that JSON can hold.
reporters: dict[str, Callable[[], Any]] = {}

#: These are NCCL groups that torch's own table lacks, by names that all their ranks share.
other_groups: dict[str, Any] = {}
