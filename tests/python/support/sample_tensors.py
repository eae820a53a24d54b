"""These functions make, fetch and spoil distributed tensors for the tensor engine's tests."""

import torch

import monarch
from monarch import inspect, remote, replicate


def stacked(tensor):
    """Fetches every proc's tensor, and stacks them by rank."""
    extent = tensor.mesh.extent
    points = (monarch.actor.Point(rank, extent) for rank in range(extent.nelements))
    return torch.stack([inspect(tensor, **point) for point in points])


def ranked(procs, *shape):
    """Returns a tensor with distinct numbers on each proc, and all of them as one local tensor."""
    values = torch.arange(1.0, 1 + len(procs) * torch.Size(shape).numel()).view(-1, *shape)
    with procs.activate():
        return replicate(values).index_select(0, procs.rank_tensor(list(procs.sizes)))[0], values


def fail_on(tensor, rank):
    """Returns a copy of the tensor from an operation that fails on that rank."""

    def check(x, own):
        assert own != rank, "a bad sample"
        return x + 0

    return remote(check, propagate=lambda x, own: x + 0)(
        tensor, tensor.mesh.rank(tensor.mesh.names)
    )
