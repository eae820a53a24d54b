"""This module packs gradients into flat buckets, each of which one all-reduce sums."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from monarch._torch.dtensor import local_shard
from monarch._torch.tensors import sparse_values
from monarch._training.tensor_tree import strides_like
from monarch.ft._rank.cross_replica_group import CrossReplicaGroup

_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 25 << 20
_ALIGNMENT = 16  # in elements


@dataclass
class Bucket:
    """A `Bucket` is one flat tensor, with a view for each of its parameters' gradients."""

    parameters: dict[str, Tensor] = field(default_factory=dict)
    size: int = 0

    def allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        self.flat = torch.zeros(self.size, dtype=dtype, device=device)
        self.views = []
        offset = 0
        for shard in map(local_shard, self.parameters.values()):
            self.views.append(self.flat.as_strided(shard.shape, strides_like(shard), offset))
            offset += _aligned_size(shard)

    def fill(self, gradients: Iterable[Tensor | None]) -> None:
        """Copies the gradients in. They themselves stay as they are, as they may change again."""
        for view, gradient in zip(self.views, gradients, strict=True):
            if gradient is None:
                view.zero_()
            else:
                view.copy_(local_shard(gradient).to_dense())


def buckets_for(parameters: Mapping[str, Tensor]) -> list[Bucket]:
    """Allocates buckets, in the order in which a backward pass is likely to complete them."""
    filling: dict[tuple[torch.dtype, torch.device], Bucket] = {}
    full: list[tuple[tuple[torch.dtype, torch.device], Bucket]] = []
    for name, parameter in reversed([*parameters.items()]):
        kind = parameter.dtype, local_shard(parameter).device
        bucket = filling.setdefault(kind, Bucket())
        bucket.parameters[name] = parameter
        bucket.size += _aligned_size(local_shard(parameter))
        capacity = _BUCKET_BYTES if full else _FIRST_BUCKET_BYTES
        if bucket.size * parameter.dtype.itemsize >= capacity:
            full.append((kind, filling.pop(kind)))
    full += filling.items()
    for kind, bucket in full:
        bucket.allocate(*kind)
    return [bucket for _, bucket in full]


class GradientSum:
    """A `GradientSum` adds up the members' gradients all at once, after their backward passes."""

    def __init__(
        self, weights: Mapping[str, Tensor], sparse: Collection[str], group: CrossReplicaGroup
    ) -> None:
        self._group = group
        # It keeps only the shapes, since the weights themselves may be replaced.
        self._sparse = {
            n: each.new_empty(()).expand(each.shape) for n, each in weights.items() if n in sparse
        }
        dense = {name: each for name, each in weights.items() if name not in sparse}
        self._buckets = buckets_for(dense)
        for bucket in self._buckets:
            bucket.parameters = dict(zip(bucket.parameters, bucket.views, strict=True))

    @torch.no_grad()
    def all_reduce(self, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns a sum for each weight, which lasts until the next call."""
        sums: dict[str, Tensor] = {}
        works = []
        for bucket in self._buckets:
            bucket.fill(map(gradients.get, bucket.parameters))
            works.append(self._group.start_sum(bucket.flat))
            sums |= bucket.parameters
        for work in works:
            work.wait()
        for name, weight in self._sparse.items():
            sums[name] = sum_sparse(self._group, weight, gradients.get(name))
        return sums


def sum_sparse(group: CrossReplicaGroup, weight: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        total = torch.zeros_like(weight, device="cpu", layout=torch.sparse_coo)
        total = total.sparse_resize_and_clear_(weight.shape, 1, weight.dim() - 1)
    else:
        total = gradient.to_sparse(1).to("cpu", copy=True)
    group.start_sum(total).wait()
    return total.to(weight.device)


def are_finite(tensors: Iterable[Tensor]) -> bool:
    shards = [
        sparse_values(local_shard(each)) if each.is_sparse else local_shard(each)
        for each in tensors
    ]
    # A sum is the cheapest pass, but may overflow.
    return all(bool(each.sum().isfinite() or each.isfinite().all()) for each in shards)


def _aligned_size(shard: Tensor) -> int:
    return -(-shard.numel() // _ALIGNMENT) * _ALIGNMENT
