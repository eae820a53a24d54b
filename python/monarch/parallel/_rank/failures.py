"""This module describes a command's failure on a rank, and finds the root cause among several."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from monarch._base.errors import UsageError
from monarch._groups.store_actor import SCOPE_CLOSED_MARKER, ScopeClosed
from monarch.actor import ActorError

_R = TypeVar("_R")


class StateLost(UsageError):
    """Every replica was lost, and their replacements have not been given a state yet."""


@dataclass
class RankFailure:
    """A rank answers with a `RankFailure` in the place of the result of a command that raised."""

    error: ActorError
    #: Whether the rank only met the end of a group or a store, which another rank has caused.
    is_secondary: bool
    #: The ranks that it could not reach.
    lost_ranks: Collection[int] = ()

    @classmethod
    def of(cls, error: Exception, rank: int, group_failures: Iterable[str] = ()) -> "RankFailure":
        """`group_failures` are the causes with which the rank's groups have ended.

        Torch's C++, as in DDP, passes the error of a group or a store on as a plain `RuntimeError`,
        which can only be known by what it quotes.
        """
        is_secondary = isinstance(error, ScopeClosed | dist.DistError) or any(
            quote in str(error) for quote in (SCOPE_CLOSED_MARKER, *group_failures)
        )
        return cls(ActorError(error, f"Rank {rank} of the trainer failed."), is_secondary)

    @classmethod
    def elsewhere(cls, rank: int) -> "RankFailure":
        """Gives the answer of a rank on which the command did not raise, though on another."""
        return cls.of(dist.DistBackendError("the command has failed on another rank"), rank)


def results_or_raise(answers: Iterable[_R | RankFailure]) -> list[_R]:
    """Returns the ranks' results, or raises the first failure that is not a secondary one.

    A `UsageError` is raised as itself and not inside an `ActorError`, since its message says all.
    """
    results, failures = [], []
    for answer in answers:
        if isinstance(answer, RankFailure):
            failures.append(answer)
        else:
            results.append(answer)
    if not failures:
        return results
    error = min(failures, key=lambda failure: failure.is_secondary).error
    cause = error.exception
    if isinstance(cause, UsageError):
        raise type(cause)(*cause.args)
    raise error
