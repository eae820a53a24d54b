"""What higher layers add to the status that a process reports."""

from collections.abc import Callable
from typing import Any

#: Further parts of a status, by their names. Each gives something that JSON can hold.
reporters: dict[str, Callable[[], Any]] = {}


#: Groups of NCCL's that torch's own table does not have, by names that their ranks share.
other_groups: dict[str, Any] = {}
