"""This module has the policy that says when dead procs are replaced."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from monarch._native import RestartPolicy
from monarch._runtime.callbacks import refuse_generator
from monarch._runtime.errors import MeshFailure


@dataclass(frozen=True)
class Restart:
    """This option of `spawn_procs` replaces a proc that dies, and constructs its actors again.

    Each rank may be restarted `max_restarts` times in any `within` seconds. Its next death fails
    the owner.
    """

    max_restarts: int = 3
    within: float = 60
    _: KW_ONLY
    #: One death replaces every proc of the mesh, as ranks that share a process group need.
    together: bool = False
    #: A restart waits for this many seconds, doubled for each earlier one that `within` counts.
    backoff: float = 0
    #: It is called in the owner for each death that leads to a restart.
    on_restart: Callable[[MeshFailure], object] | None = None

    def __post_init__(self) -> None:
        if type(self.max_restarts) is not int or not 0 <= self.max_restarts < 2**32:
            raise ValueError(f"max_restarts must be an int from 0, not {self.max_restarts!r}")
        if not (isinstance(self.within, int | float) and self.within > 0):
            raise ValueError(f"within must be a number of seconds above 0, not {self.within!r}")
        if not (isinstance(self.backoff, int | float) and 0 <= self.backoff < math.inf):
            raise ValueError(f"backoff must be a number of seconds from 0, not {self.backoff!r}")
        if self.on_restart is not None and not callable(self.on_restart):
            raise TypeError(f"on_restart must be a function of a MeshFailure: {self.on_restart!r}")
        refuse_generator(self.on_restart, "on_restart")

    def _policy(self) -> RestartPolicy:
        return RestartPolicy(self.max_restarts, self.within, self.backoff, bool(self.together))
