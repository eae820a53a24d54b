"""Of the errors that one command meets on several ranks, the user gets the one that came first."""

import pytest
import torch.distributed as dist

from monarch._base.errors import UsageError
from monarch._groups.store_actor import SCOPE_CLOSED_MARKER, ScopeClosed
from monarch.actor import ActorError
from monarch.parallel._rank.failures import RankFailure, results_or_raise

GROUP_FAILURE = "whatever a group says of its end"


@pytest.mark.parametrize(
    "secondary",
    [
        dist.DistBackendError("in any words"),
        ScopeClosed("in any words"),
        RuntimeError(f"a callback of DDP got: {GROUP_FAILURE}"),
        RuntimeError(f"a store's error: a rank {SCOPE_CLOSED_MARKER}"),
    ],
)
def test_an_error_that_another_rank_has_caused_does_not_hide_the_cause(secondary):
    errors = secondary, RuntimeError("the cause"), RuntimeError("a later rank's")
    answers = [RankFailure.of(error, rank, [GROUP_FAILURE]) for rank, error in enumerate(errors)]
    with pytest.raises(ActorError, match="Rank 1 of the trainer") as raised:
        results_or_raise(answers)
    assert raised.value.exception is errors[1]


def test_a_usage_error_is_raised_as_itself():
    with pytest.raises(UsageError, match=r"^do it otherwise$"):
        results_or_raise([1.0, RankFailure.of(UsageError("do it otherwise"), 1)])


def test_results_come_in_the_order_of_the_ranks():
    assert results_or_raise([2.0, None, 1.0]) == [2.0, None, 1.0]
