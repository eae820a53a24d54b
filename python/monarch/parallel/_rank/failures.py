"""What a rank's command came to, and which of the ranks' errors is the cause of the others."""

import sys
from dataclasses import dataclass
from typing import Any

from monarch._base.errors import UsageError
from monarch._groups.scoped_store import ScopeClosed
from monarch.actor import ActorError


@dataclass
class Failed:
    error: ActorError
    is_echo: bool

    @classmethod
    def of(cls, error: Exception, rank: int) -> "Failed":
        # DDP and stores pass a group's error on as a plain RuntimeError with its text.
        is_group_error = isinstance(error, ScopeClosed | sys.modules["torch"].distributed.DistError)
        is_echo = is_group_error or any(each in str(error) for each in _ECHOES)
        return cls(ActorError(error, f"Rank {rank} of the trainer failed."), is_echo)


_ECHOES = "aborted the group", "DistBackendError", "that was needed has gone"


def values_of(answers: list[Any]) -> list[Any]:
    """Raises the first cause. A refusal is raised as itself, since its message says all."""
    failures = sorted(
        (each for each in answers if isinstance(each, Failed)), key=lambda f: f.is_echo
    )
    if not failures:
        return answers
    error = failures[0].error
    cause = error.exception
    raise type(cause)(*cause.args) if isinstance(cause, UsageError) else error
