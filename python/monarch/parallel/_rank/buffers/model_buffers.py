"""This module keeps a model's buffers as one process would have them, however a batch is split.

Each micro-batch starts from the same values. Where the split check has seen that a batch's change
is the mean, the sum, the largest or the smallest of its micro-batches' changes, they are merged in
that way. Any other buffer gets, on every data rank, what the batch's first micro-batch left.
"""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch._torch.modules import buffer_dict
from monarch._torch.tensors import version_of
from monarch.parallel._model.attributes import Snapshot, restore, snapshot
from monarch.parallel._model.blocks import Registration
from monarch.parallel._model.wrapper_tensor import WrapperTensor
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.buffers.merging import BufferMerger
from monarch.parallel._rank.micro_batches import MicroBatch
from monarch.parallel._rank.partition import ModelPartition

#: A buffer above the first size is broadcast, and one above the second is copied for a snapshot,
#: only if the model is seen to change it. For smaller ones that is always done, since a change
#: through `.data` can be seen only while the sample is traced.
_BROADCAST_BYTES_MAX, _COPIED_BYTES_MAX = 1 << 16, 1 << 20
_SCALARS = bool, int, float

#: The id and the version of each buffer, of which one changes when it is replaced or written.
_Versions = dict[Registration, tuple[int, int]]


@dataclass
class BufferSnapshot:
    """This holds the buffers and the plain attributes of a model at one moment."""

    #: Each buffer, its version, and a copy if it may change.
    buffers: dict[Registration, tuple[Tensor, int, Tensor | None]]
    attributes: Snapshot


class BufferSync:
    """This keeps a partition's buffers and attributes in step across micro-batches and data ranks.

    `group` has the data ranks, and is None if there is only one.
    """

    def __init__(
        self, partition: ModelPartition, layout: RankLayout, group: Any, device: torch.device
    ) -> None:
        self._partition = partition
        self._model = partition.model
        self._layout = layout
        self._group = group
        self._device = device
        self._modules = [*partition.own_modules().values()]
        #: The registrations of the buffers that the trace has seen change.
        self._changing: set[Registration] = set()
        self._on_several_stages: list[Registration] = []
        for name in layout.analysis.changing_buffers:
            registrations = partition.buffer_registrations.get(name, [])
            self._changing.update(registrations)
            if len(layout.stages_of(name)) > 1:
                self._on_several_stages += registrations
        self._snapshot: Snapshot | None = None
        self._has_ever_changed = False

    def is_on_several_stages(self, tensor: Tensor) -> bool:
        """Returns whether it is, or is a view of, a changing buffer that other stages have too."""
        buffers = (buffer_dict(module)[key] for module, key in self._on_several_stages)
        return (
            type(tensor) is Tensor
            and not tensor.is_sparse
            and any(
                type(each) is Tensor and each.untyped_storage() is tensor.untyped_storage()
                for each in buffers
            )
        )

    def changing(self) -> dict[str, Tensor]:
        """Returns this stage's buffers that the model is known to change, by name."""
        present = self._present()
        registrations = self._partition.buffer_registrations
        names = sorted(self._layout.analysis.changing_buffers & registrations.keys())
        firsts = {name: registrations[name][0] for name in names}
        return {name: present[first] for name, first in firsts.items() if first in present}

    def snapshot(self) -> BufferSnapshot:
        buffers = {
            registration: (
                each,
                version_of(each),
                each.clone() if self._is_copied(registration, each) else None,
            )
            for registration, each in self._present().items()
        }
        if not (self._snapshot and self._snapshot.is_current()):
            self._snapshot = snapshot(self._model, self._partition.users_loss)
        return BufferSnapshot(buffers, self._snapshot)

    def restore(self, earlier: BufferSnapshot) -> None:
        """Puts the buffers and the attributes back as they were.

        Tensors are replaced and not overwritten, since a pending backward pass may need them.
        """
        present = self._present()
        copies: dict[int, Tensor] = {}
        for module, key in present.keys() - earlier.buffers.keys():
            buffer_dict(module)[key] = None
        for (module, key), (buffer, version, value) in earlier.buffers.items():
            is_same = present.get((module, key)) is buffer and version_of(buffer) == version
            if value is None and version_of(buffer) != version:
                raise UsageError(
                    f"the model has changed its large buffer {key}, which it did not for the "
                    "sample, so micro-batches would each change it again. Use micro_batches=1"
                )
            if value is not None and ((module, key) in self._changing or not is_same):
                buffer = copies.setdefault(id(buffer), value.clone())
            buffer_dict(module)[key] = buffer
        restore(self._model, earlier.attributes)

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what the block does to the attributes, as a build of another model may."""
        before = self.snapshot().attributes
        try:
            yield
        finally:
            restore(self._model, before)

    def changes_since(self, earlier: BufferSnapshot) -> list[bool]:
        """Tells for each of the partition's `buffer_registrations` whether it has changed."""
        present = self._present()

        def has_changed(registration: Registration) -> bool:
            now = present.get(registration)
            buffer, version, value = earlier.buffers.get(registration, (None, 0, None))
            if now is None or buffer is None:
                return now is not buffer
            if value is None:
                return now is not buffer or version_of(now) != version
            return now.dtype != value.dtype or not torch.equal(now, value)

        return [
            any(map(has_changed, each)) for each in self._partition.buffer_registrations.values()
        ]

    def iterate(self, micro_batches: list[MicroBatch]) -> Iterator[MicroBatch]:
        """Yields each micro-batch once the buffers are ready for it, and merges their changes.

        Run each one's forward pass before asking for the next, and exhaust the iterator.
        """
        for batch_start, grouped in itertools.groupby(micro_batches, lambda m: m.span.batch_start):
            first, *others = grouped
            versions_before = {} if self._group is None else _versions(self._present())
            is_split = bool(others) or self._group is not None
            rules = self._layout.split_report.merges if is_split else {}
            before = self.changing() if rules else {}
            mergers = {
                name: BufferMerger(rules[name], each)
                for name, each in before.items()
                if name in rules
            }
            in_turn = self._from_same_state(first, others) if others else [first]
            for micro_batch in in_turn:
                yield micro_batch
                if mergers and micro_batch.span.loss_weight:
                    after = self.changing()
                    rows = micro_batch.batch.terms or micro_batch.batch.rows
                    for name in mergers.keys() & after.keys():
                        mergers[name].add(after[name], rows)
            for name, merger in mergers.items():
                self._partition.set_buffer(name, merger.result(self._group))
            has_first_row = first.span.first == batch_start and first.span.loss_weight > 0
            self._sync_data_ranks(versions_before, has_first_row)

    def _from_same_state(self, first: MicroBatch, others: list[MicroBatch]) -> Iterator[MicroBatch]:
        """Starts each micro-batch from the same state, and ends with what the first has left."""
        before = self.snapshot()
        yield first
        # Comparing costs time, so a model that has never changed is compared only twice.
        has_changed = self.has_changed(before)
        after = self.snapshot() if has_changed else before
        self._has_ever_changed |= has_changed
        for micro_batch in others:
            if self._has_ever_changed and self.has_changed(before):
                self.restore(before)
            yield micro_batch
        if self.has_changed(after):
            self._has_ever_changed = True
            self.restore(after)

    def has_changed(self, earlier: BufferSnapshot) -> bool:
        present = _versions(self._present())
        marked = {
            registration: (id(each), version)
            for registration, (each, version, _) in earlier.buffers.items()
        }
        return bool(self._changing) or present != marked or earlier.attributes.has_changed()

    def _sync_data_ranks(self, versions_before: _Versions, has_first_row: bool) -> None:
        """Gives all data ranks the buffers of the one that had the batch's first row."""
        if self._group is None or not any(map(buffer_dict, self._modules)):
            return
        present = self._present()
        has_unexpected_change = any(
            not self._may_change(registration, present[registration])
            and versions_before.get(registration) != version
            for registration, version in _versions(present).items()
        )
        owners = [*filter(buffer_dict, self._modules)]
        layouts = [(key, each.shape, each.dtype) for (_, key), each in present.items()]
        checksum = zlib.crc32(repr((layouts, [*map(_scalars_of, owners)])).encode())
        # One all-reduce finds whether the ranks' checksums differ, whether any rank has seen an
        # unexpected change, and which rank is the source.
        own_rank = self._group.rank() if has_first_row else 0
        maxima = torch.tensor([checksum, -checksum, has_unexpected_change, own_rank], device="cpu")
        dist.all_reduce(maxima, dist.ReduceOp.MAX, self._group)
        highest, negated_lowest, sends_all, source = maxima.tolist()
        if highest != -negated_lowest:
            self._send_by_pickle(owners, source)
        else:
            sent = {
                p: each for p, each in present.items() if sends_all or self._may_change(p, each)
            }
            self._broadcast(sent, source)

    def _broadcast(self, buffers: dict[Registration, Tensor], source: int) -> None:
        """Sends the bytes of all these buffers in one message, and replaces them if any differs."""
        distinct = {id(each): each for each in buffers.values()}
        if not distinct:
            return
        pieces = [
            each.detach().reshape(-1).contiguous().view(torch.uint8) for each in distinct.values()
        ]
        own = torch.cat([each.to(self._device) for each in pieces])
        first = own.clone()
        dist.broadcast(first, group=self._group, group_src=source)
        if torch.equal(first, own):
            return
        received = first.split_with_sizes([len(each) for each in pieces])
        values = {
            key: torch.empty_like(like).copy_(data.clone().view(like.dtype).view(like.shape))
            for (key, like), data in zip(distinct.items(), received, strict=True)
        }
        for (module, key), buffer in buffers.items():
            buffer_dict(module)[key] = values[id(buffer)]

    def _send_by_pickle(self, owners: list[nn.Module], source: int) -> None:
        """Sends buffers whose shapes differ between the ranks, as a cache of positions may grow.

        The numbers that their modules keep beside them, such as that cache's length, go with them.
        """
        own = None
        if self._group.rank() == source:
            own = [
                (
                    {
                        k: None if b is None else b.detach().cpu()
                        for k, b in _dense_buffers(module).items()
                    },
                    _scalars_of(module),
                )
                for module in owners
            ]
        first = gather(self._group, own)[source]
        if self._group.rank() == source:
            return
        for module, (buffers, scalars) in zip(owners, first, strict=True):
            vars(module).update(scalars)
            for key, value in buffers.items():
                buffer_dict(module)[key] = None if value is None else value.to(self._device)

    def _is_copied(self, registration: Registration, buffer: Tensor) -> bool:
        return registration in self._changing or buffer.nbytes < _COPIED_BYTES_MAX

    def _may_change(self, registration: Registration, buffer: Tensor) -> bool:
        return registration in self._changing or buffer.nbytes <= _BROADCAST_BYTES_MAX

    def _present(self) -> dict[Registration, Tensor]:
        return {
            (module, key): buffer
            for module in filter(buffer_dict, self._modules)
            for key, buffer in _dense_buffers(module).items()
            if buffer is not None
        }


def _versions(buffers: dict[Registration, Tensor]) -> _Versions:
    return {
        registration: (id(buffer), version_of(buffer)) for registration, buffer in buffers.items()
    }


def _dense_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the module's buffers, without placeholders and without sparse or quantized ones."""
    return {
        key: each
        for key, each in buffer_dict(module).items()
        if each is None
        or not (isinstance(each, WrapperTensor) or each.is_sparse or each.is_quantized)
    }


def _scalars_of(module: nn.Module) -> dict[str, Any]:
    return {key: each for key, each in vars(module).items() if type(each) in _SCALARS}
