"""This module runs in each rank, and does one collective beside the same computation alone."""

import functools
import hashlib
from dataclasses import dataclass

import torch
import torch.distributed as dist

# Torch renamed them in 2.13.
gather_into_one = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
scatter_from_one = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

FOLDS = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


@dataclass(frozen=True)
class Case:
    verb: str
    dtype: str
    size: int
    reduction: str = "SUM"
    root: int = 0
    is_async: bool = False
    is_strided: bool = False


class Trial:
    """Its numbers are small and whole, so that every order of reduction gives the same result.

    A verb returns the work, this rank's outputs, and what they must become.
    """

    def __init__(self, case):
        self.case, self.dtype = case, getattr(torch, case.dtype)
        self.rank, self.ranks = dist.get_rank(), range(dist.get_world_size())
        self.root = case.root % len(self.ranks)
        self.how = {"async_op": case.is_async}
        self.rule = {"op": getattr(dist.ReduceOp, case.reduction), **self.how}

    def data(self, rank, part=0, size=None):
        size = self.case.size if size is None else size
        seeded = torch.Generator().manual_seed(rank * 100 + part)
        low = -2 if self.dtype.is_signed else 0
        numbers = torch.randint(low, 3, (2, size), generator=seeded, dtype=torch.int8)
        values = torch.complex(*numbers.float()) if self.dtype.is_complex else numbers[0]
        return self.laid_out(values.to(self.dtype))

    def blank(self, size=None):
        return self.data(99, size=size)

    def laid_out(self, values):
        if not self.case.is_strided:
            return values
        return torch.empty(2 * len(values), dtype=self.dtype)[::2].copy_(values)

    def uneven(self, *ranks):
        return self.case.size * (sum(ranks) % 3) // 2

    def reduced(self, part=0, size=None):
        inputs = [self.data(rank, part, size) for rank in self.ranks]
        total = functools.reduce(FOLDS[self.case.reduction], inputs)
        if self.case.reduction != "AVG":
            return total
        if self.dtype.is_complex:
            return torch.view_as_complex(torch.view_as_real(total) / len(inputs))
        return (total.double() / len(inputs)).to(self.dtype)

    def barrier(self):
        return dist.barrier(**self.how), [], []

    def broadcast(self):
        own = self.data(self.rank)
        return dist.broadcast(own, self.root, **self.how), [own], [self.data(self.root)]

    def all_reduce(self):
        own = self.data(self.rank)
        return dist.all_reduce(own, **self.rule), [own], [self.reduced()]

    def reduce(self):
        own = self.data(self.rank)
        wanted = self.reduced() if self.rank == self.root else self.data(self.rank)
        return dist.reduce(own, self.root, **self.rule), [own], [wanted]

    def reduce_scatter(self):
        inputs = [self.data(self.rank, part, self.uneven(part)) for part in self.ranks]
        size = self.uneven(self.rank)
        own = self.blank(size)
        return dist.reduce_scatter(own, inputs, **self.rule), [own], [self.reduced(self.rank, size)]

    def reduce_scatter_single(self):
        whole, own = torch.cat([self.data(self.rank, part) for part in self.ranks]), self.blank()
        work = scatter_from_one(own, whole, **self.rule)
        return work, [own, whole], [self.reduced(self.rank), whole.clone()]

    def all_gather(self):
        wanted = [self.data(rank, size=self.uneven(rank)) for rank in self.ranks]
        outputs = [self.blank(len(each)) for each in wanted]
        return dist.all_gather(outputs, wanted[self.rank], **self.how), outputs, wanted

    def all_gather_single(self):
        wanted = torch.cat([self.data(rank) for rank in self.ranks])
        whole = self.blank(len(wanted))
        return gather_into_one(whole, self.data(self.rank), **self.how), [whole], [wanted]

    def all_gather_in_place(self):
        wanted = torch.cat([self.data(rank) for rank in self.ranks])
        whole = self.blank(len(wanted))
        own = whole.narrow(0, self.rank * self.case.size, self.case.size)
        own.copy_(self.data(self.rank))
        return gather_into_one(whole, own, **self.how), [whole], [wanted]

    def gather(self):
        wanted = [self.data(rank) for rank in self.ranks if self.rank == self.root]
        outputs = [self.blank() for _ in wanted]
        work = dist.gather(self.data(self.rank), outputs or None, self.root, **self.how)
        return work, outputs, wanted

    def scatter(self):
        inputs = [self.data(self.root, part) for part in self.ranks if self.rank == self.root]
        own = self.blank()
        work = dist.scatter(own, inputs or None, self.root, **self.how)
        return work, [own], [self.data(self.root, self.rank)]

    def all_to_all(self):
        inputs = [self.data(self.rank, to, self.uneven(2 * self.rank, to)) for to in self.ranks]
        wanted = [
            self.data(rank, self.rank, self.uneven(2 * rank, self.rank)) for rank in self.ranks
        ]
        outputs = [self.blank(len(each)) for each in wanted]
        return dist.all_to_all(outputs, inputs, **self.how), outputs, wanted

    def all_to_all_single(self):
        whole = torch.cat([self.data(self.rank, to) for to in self.ranks])
        wanted = torch.cat([self.data(rank, self.rank) for rank in self.ranks])
        return dist.all_to_all_single(whole, whole, **self.how), [whole], [wanted]

    def send_and_receive(self):
        after, before = ((self.rank + way * self.root) % len(self.ranks) for way in (1, -1))
        own = self.blank()
        sending = dist.group.WORLD.send([self.data(self.rank)], after, 0)
        receiving = dist.group.WORLD.recv([own], before, 0)
        sending.wait()
        return receiving, [own], [self.data(before)]


def wrong_results(cases):
    """All are started before any is waited for."""
    started = [getattr(Trial(case), case.verb)() for case in cases]
    wrong = []
    for case, (work, outputs, wanted) in zip(cases, started, strict=True):
        if work is not None:
            work.wait()
        pairs = zip(outputs, wanted, strict=True)
        if not all(torch.equal(*(each.to(torch.complex128) for each in pair)) for pair in pairs):
            wrong.append(case)
    return wrong


def sum_of_noise(dtype, size):
    """A digest of the all-reduced tensor, and its worst error in units of the last place."""
    dtype = getattr(torch, dtype)
    inputs = [
        (1 + torch.rand(size, generator=torch.Generator().manual_seed(rank))).to(dtype)
        for rank in range(dist.get_world_size())
    ]
    own, exact = inputs[dist.get_rank()].clone(), torch.stack(inputs).double().sum(0)
    dist.all_reduce(own)
    last_place = torch.finfo(dtype).eps * 2 ** exact.log2().floor()
    error = ((own.double() - exact).abs() / last_place).max().item()
    return hashlib.sha256(own.view(torch.uint8).numpy()).hexdigest(), error
