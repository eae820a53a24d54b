"""What would have to cross each cut between blocks, and where no cut can be."""

import collections
from collections.abc import Collection
from dataclasses import dataclass

import torch

from monarch.parallel._analysis.trace import Trace
from monarch.parallel._deferred_init.replay import RecordedStorage
from monarch.parallel._pipeline.splitter import Key


@dataclass
class Crossings:
    """By the block before which the cut is."""

    arriving_bytes: list[int]
    returning_bytes: list[int]
    last_uses: dict[Key, int]
    barriers: dict[int, str]


def find_crossings(trace: Trace, parameters: Collection[RecordedStorage]) -> Crossings:
    names, slots = trace.calls, trace.splitter.activations.slots
    found = Crossings([0] * len(names), [0] * len(names), {}, {})

    def forbid(after: int, until: int, reason: str) -> None:
        for cut in range(after + 1, until + 1):
            found.barriers.setdefault(cut, reason)

    derived: dict[RecordedStorage, int] = {}  # since which block, from a weight or within a block
    last_writes: dict[RecordedStorage, int] = {}
    last_uses = [-1] * len(slots)
    aliases: dict[RecordedStorage, set[int]] = collections.defaultdict(set)
    for operation in trace.forward():
        block = operation.place.block
        for view in operation.inputs:
            born = view.notes.get("born")
            if (number := trace.splitter.number_of(view.notes)) is not None:
                last_uses[number] = block
                aliases[view.cell].add(number)
            elif view.cell in derived or (born and born.is_inside):
                since = max(derived.get(view.cell, 0), born.block if born else 0)
                reason = f"{names[since]} passes a tensor on other than as a result"
                forbid(since, block, reason)
        is_derived = any(v.cell in derived or v.cell in parameters for v in operation.reads)
        for view in (*operation.changes, *operation.outputs.values()):
            if is_derived or operation.place.is_inside or operation.generator:
                derived.setdefault(view.cell, block)
        last_writes |= {view.cell: block for view in operation.changes}

    def born_in(number: int) -> int:
        return max(slots[number].key[0], 0)

    for number, (slot, last_use) in enumerate(zip(slots, last_uses, strict=True)):
        found.last_uses[slot.key] = last_use
        size = torch.Size(slot.shape).numel() * slot.dtype.itemsize
        for cut in range(born_in(number) + 1, last_use + 1):
            found.arriving_bytes[cut] += size
            found.returning_bytes[cut] += size * (number in trace.differentiable)
        if number in trace.opaque:
            reason = f"an autograd.Function after {names[born_in(number)]} gives a tensor"
            forbid(born_in(number), last_use, reason)
    for cell, write in last_writes.items():
        for cut in range(1, write + 1) if len(aliases[cell]) > 1 else ():
            if sum(born_in(each) < cut <= last_uses[each] for each in aliases[cell]) > 1:
                reason = f"the code after {names[write]} changes a tensor that has another view"
                forbid(cut - 1, cut, reason)
    return found
