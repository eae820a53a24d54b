"""This module sums gradients over the replicas, in buckets that start in the backward pass."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from monarch._torch.dtensor import local_shard
from monarch._training.tensor_tree import shaped_like
from monarch.ft._rank.buckets import Bucket, are_finite, buckets_for, sum_sparse
from monarch.ft._rank.cross_replica_group import CrossReplicaGroup
from monarch.ft._rank.gradient_copy import GradientCopy, memory_of
from monarch.ft._rank.offer import Places

# After gradients had to be summed twice, the sums do not start before `commit` for so many steps.
_STEPS_WITHOUT_OVERLAP = 100


class FlatSums(NamedTuple):
    """`FlatSums` are one rank's summed gradients, as they lie in its buckets."""

    flats: list[Tensor]
    sparse: dict[str, Tensor]
    #: The trained parameters that have no gradient.
    unused: set[str]


class ReplicaGradients:
    """A `ReplicaGradients` all-reduces one rank's gradients over the `CrossReplicaGroup`.

    The order of its buckets depends only on the model, so a new replica agrees with the others.
    """

    def __init__(
        self, parameters: Mapping[str, Tensor], sparse: set[Tensor], cross_group: CrossReplicaGroup
    ) -> None:
        self._parameters = parameters
        self._may_be_sparse = sparse
        self._cross_group = cross_group
        self._trained: dict[str, Tensor] = {}
        self._buckets: list[Bucket] = []
        self._sparse: dict[str, Tensor] = {}
        self._hooks: list[Any] = []
        self._steps_without_overlap = 0
        self.clear()

    def clear(self) -> None:
        """Drops the gradients before a step, so that its backward pass never adds to a bucket."""
        for parameter in self._parameters.values():
            parameter.grad = None
        #: For each bucket, groups of the parameters whose gradients are still to come. The
        #: group that is likely to come first is the last.
        self._awaited: list[list[set[int]]] = []
        self._group_of: dict[int, set[int]] = {}
        self._sent: list[tuple[Tensor, GradientCopy]] = []
        self._streams: set[Any] = set()
        self._works: list[dist.Work] = []

    def trained(self) -> dict[str, Tensor]:
        """Returns the parameters that need gradients, and makes new buckets if these changed."""
        trained = {name: each for name, each in self._parameters.items() if each.requires_grad}
        if trained.keys() != self._trained.keys():
            self._make_buckets(trained)
        return self._trained

    def expect_last_backward(self) -> None:
        """Lets each bucket start as soon as the coming backward pass has made its gradients."""
        trained = self.trained()
        if self._steps_without_overlap:
            self._steps_without_overlap -= 1
            return
        # Gradients that share their memory go together, or adding to one would copy all of it.
        groups: dict[int, set[int]] = {}
        for parameter in trained.values():
            group = groups.setdefault(memory_of(parameter.grad) or -id(parameter), set())
            group.add(id(parameter))
            self._group_of[id(parameter)] = group
        self._awaited = [
            [self._group_of[id(each)] for each in reversed(bucket.parameters.values())]
            for bucket in self._buckets
        ]

    def all_reduce(self, flags: list[bool]) -> list[bool]:
        """Finishes the sums, and returns which of `flags` any member has set.

        Raises `DistBackendError` if the group fails.
        """
        self._awaited = []
        trained = self.trained()
        # These are collectives within the replica, so they come before anything that can fail.
        partial: list[Any] = list(filter(_is_partial, trained.values()))
        for parameter in partial:
            parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
        is_stale = any(copy.differs_from(parameter.grad) for parameter, copy in self._sent)
        self._sent = []
        self._start(len(self._buckets))
        own = [is_stale, *(each.grad is not None for each in trained.values()), *flags]
        votes = torch.tensor(own, device="cpu")
        self._works.append(self._cross_group.start_sum(votes))
        self._wait()
        any_stale, *set_by_any = votes.tolist()
        if any_stale:  # there was another backward pass, or a change by hand
            self._steps_without_overlap = _STEPS_WITHOUT_OVERLAP
            self._start(len(self._buckets))
            self._wait()
        self._used = {name for name, used in zip(trained, set_by_any, strict=False) if used}
        self._sparse_sums = {
            n: sum_sparse(self._cross_group, p, p.grad)
            for n, p in self._sparse.items()
            if n in self._used
        }
        return set_by_any[len(trained) :]

    def is_sum_finite(self) -> bool:
        return are_finite([*(bucket.flat for bucket in self._buckets), *self._sparse_sums.values()])

    def assign_sums(self, factor: float) -> None:
        """Makes the sums, times `factor`, the parameters' gradients."""
        with torch.no_grad():
            for each in (*(bucket.flat for bucket in self._buckets), *self._sparse_sums.values()):
                if factor != 1:
                    each.mul_(factor)
        for bucket in self._buckets:
            for (name, parameter), view in zip(
                bucket.parameters.items(), bucket.views, strict=True
            ):
                parameter.grad = (
                    shaped_like(parameter, view.detach()) if name in self._used else None
                )
        for name, parameter in self._sparse.items():
            parameter.grad = self._sparse_sums.get(name)

    def sums(self) -> dict[str, Tensor]:
        """Returns this rank's shards of the sums, after `assign_sums`."""
        return {
            name: local_shard(p.grad) for name, p in self._trained.items() if p.grad is not None
        }

    def flat_sums(self) -> FlatSums:
        """Returns the same sums, for `adopt`."""
        flats = [bucket.flat for bucket in self._buckets]
        return FlatSums(flats, self._sparse_sums, self._trained.keys() - self._used)

    def places(self) -> Places:
        """Returns the buckets, whose order is the same in all replicas."""
        self.trained()
        return Places({str(index): bucket.flat for index, bucket in enumerate(self._buckets)})

    def adopt(self, sums: FlatSums) -> None:
        """Assigns another replica's sums."""
        self._used = self.trained().keys() - sums.unused
        self._sparse_sums = {n: s.to(self._sparse[n].device) for n, s in sums.sparse.items()}
        for bucket, flat in zip(self._buckets, sums.flats, strict=True):
            bucket.flat.copy_(flat)
        self.assign_sums(1)

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._buckets = []

    def _make_buckets(self, trained: dict[str, Tensor]) -> None:
        self.close()
        self._trained = trained
        self._awaited = []
        self._works = []
        self._sent = []
        self._sparse = {name: each for name, each in trained.items() if each in self._may_be_sparse}
        dense = {name: each for name, each in trained.items() if name not in self._sparse}
        self._buckets = buckets_for(dense)
        for bucket in self._buckets:
            members: Iterable[Any] = bucket.parameters.values()
            self._hooks += (
                each.register_post_accumulate_grad_hook(self._on_gradient) for each in members
            )

    def _on_gradient(self, parameter: Tensor) -> None:
        """Starts the buckets that this gradient completes, in their order."""
        if not self._awaited:
            return
        if not _is_partial(parameter):
            self._group_of[id(parameter)].discard(id(parameter))
        if parameter.is_cuda:
            self._streams.add(torch.cuda.current_stream())
        complete = len(self._works)
        while complete < len(self._awaited) and _have_all_come(self._awaited[complete]):
            complete += 1
        if complete > len(self._works) and self._cross_group.is_ready():
            for stream in self._streams:
                torch.cuda.current_stream().wait_stream(stream)
            begun = len(self._works)
            try:
                self._start(complete)
            except dist.DistBackendError:  # `all_reduce` will meet it again
                self._awaited = []  # or each later gradient would fill the bucket anew
            for bucket in self._buckets[begun : len(self._works)]:
                self._sent += ((p, GradientCopy(p.grad)) for p in bucket.parameters.values())

    def _start(self, count: int) -> None:
        """Starts those of the first `count` buckets that have not started."""
        with torch.no_grad():
            for bucket in self._buckets[len(self._works) : count]:
                bucket.fill(each.grad for each in bucket.parameters.values())
                self._works.append(self._cross_group.start_sum(bucket.flat))

    def _wait(self) -> None:
        works, self._works = self._works, []
        for work in works:
            work.wait()


def _have_all_come(groups: list[set[int]]) -> bool:
    """Drops the last groups that are empty, so that no later call looks at them again."""
    while groups and not groups[-1]:
        groups.pop()
    return not groups


def _is_partial(parameter: Any) -> bool:
    """Returns whether its gradient has other placements, as under sequence parallelism."""
    return isinstance(parameter.grad, DTensor) and parameter.grad.placements != parameter.placements
