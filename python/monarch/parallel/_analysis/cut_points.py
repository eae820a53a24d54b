"""This module finds what would have to cross each cut between blocks, and where none can be."""

import collections
from collections.abc import Collection
from dataclasses import dataclass

import torch

from monarch.parallel._analysis.trace import Trace
from monarch.parallel._deferred_init.replay import RecordedStorage
from monarch.parallel._pipeline.splitter import TensorKey


@dataclass
class CutPoints:
    """This describes each possible cut, by the index of the block that would begin a stage."""

    #: The bytes of the activations that would cross it, and of the gradients that would come back.
    arriving_bytes: list[int]
    returning_bytes: list[int]
    #: For each logged tensor, the last block that needs it.
    last_uses: dict[TensorKey, int]
    #: For each cut that would change the result, the reason.
    forbidden_cuts: dict[int, str]


def find_cut_points(trace: Trace, parameters: Collection[RecordedStorage]) -> CutPoints:
    names = trace.calls
    logged_tensors = trace.splitter.activations.logged_tensors
    found = CutPoints([0] * len(names), [0] * len(names), {}, {})

    def forbid(after: int, until: int, reason: str) -> None:
        for cut in range(after + 1, until + 1):
            found.forbidden_cuts.setdefault(cut, reason)

    # These storages depend on a weight, a draw or a block's inside, each since the given block.
    derived: dict[RecordedStorage, int] = {}
    last_writes: dict[RecordedStorage, int] = {}
    last_uses = [-1] * len(logged_tensors)
    aliases: dict[RecordedStorage, set[int]] = collections.defaultdict(set)
    for operation in trace.forward():
        block = operation.location.block
        for view in operation.inputs:
            created_at = view.notes.get("created_at")
            if (number := trace.splitter.number_of(view.notes)) is not None:
                last_uses[number] = block
                aliases[view.storage].add(number)
            elif view.storage in derived or (created_at and created_at.is_inside):
                since = max(derived.get(view.storage, 0), created_at.block if created_at else 0)
                reason = f"{names[since]} passes a tensor on other than as a result"
                forbid(since, block, reason)
        is_derived = any(v.storage in derived or v.storage in parameters for v in operation.reads)
        for view in (*operation.changes, *operation.outputs.values()):
            if is_derived or operation.location.is_inside or operation.generator:
                derived.setdefault(view.storage, block)
        last_writes |= {view.storage: block for view in operation.changes}

    def creating_block(number: int) -> int:
        return max(logged_tensors[number].key[0], 0)

    for number, (logged, last_use) in enumerate(zip(logged_tensors, last_uses, strict=True)):
        found.last_uses[logged.key] = last_use
        size = torch.Size(logged.shape).numel() * logged.dtype.itemsize
        for cut in range(creating_block(number) + 1, last_use + 1):
            found.arriving_bytes[cut] += size
            if number in trace.differentiable:
                found.returning_bytes[cut] += size
        if number in trace.made_in_autograd_function:
            reason = f"an autograd.Function after {names[creating_block(number)]} gives a tensor"
            forbid(creating_block(number), last_use, reason)
    for storage, write in last_writes.items():
        if len(aliases[storage]) < 2:
            continue
        for cut in range(1, write + 1):
            if sum(creating_block(each) < cut <= last_uses[each] for each in aliases[storage]) > 1:
                reason = f"the code after {names[write]} changes a tensor that has another view"
                forbid(cut - 1, cut, reason)
    return found
