"""Keeps a model's buffers as one process would have them, however a batch is split.

Each micro-batch starts from the same values. Where the check of the model has seen that a batch's
change is the mean, the sum, the largest or the smallest of its parts', they are merged so. Any
other buffer gets, on every data rank, what the batch's first micro-batch left.
"""

import itertools
import operator
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from monarch._base.errors import UsageError
from monarch._groups.groups import gather
from monarch.parallel._model import attributes as _attributes
from monarch.parallel._model.blocks import Place
from monarch.parallel._model.wrapper_tensor import WrapperTensor
from monarch.parallel._planning.rank_layout import RankLayout
from monarch.parallel._rank.buffer_merging import Merger
from monarch.parallel._rank.micro_batches import MicroBatch
from monarch.parallel._rank.partition import ModelPartition

#: Larger buffers are sent, and copied, only if the model is seen to change them. A change through
#: `.data` is seen only for the sample, so smaller ones always are.
_ALWAYS_BYTES_MAX, _COPIED_BYTES_MAX = 1 << 16, 1 << 20
_buffers_of = operator.attrgetter("_buffers")
_SCALARS = bool, int, float


@dataclass
class BufferSnapshot:
    """The buffers and the plain attributes of a model at one moment."""

    #: Each buffer, its version, and a copy if it may change.
    buffers: dict[Place, tuple[Tensor, int, Tensor | None]]
    attributes: _attributes.Snapshot


class Buffers:
    def __init__(
        self, stage: ModelPartition, layout: RankLayout, group: Any, device: torch.device
    ) -> None:
        self._model, self._group, self._device = stage.model, group, device
        self._layout, self._stage = layout, stage
        self._modules = [*stage.own_modules().values()]
        changing = layout.analysis.changing_buffers
        self._changing = {p for name in changing for p in stage.buffer_places.get(name, ())}
        self._on_several_stages = [
            place
            for name in changing
            if len(layout.stages_of(name)) > 1
            for place in stage.buffer_places.get(name, ())
        ]
        self._snapshot: _attributes.Snapshot | None = None
        self._has_ever_changed = False
        self._versions: dict[Place, tuple[int, int]] = {}

    def is_relayed(self, tensor: Tensor) -> bool:
        """Whether it is, or is a view of, a changing buffer that other stages have too."""
        buffers = (module._buffers[key] for module, key in self._on_several_stages)
        return (
            type(tensor) is Tensor
            and not tensor.is_sparse
            and any(
                type(each) is Tensor and each.untyped_storage() is tensor.untyped_storage()
                for each in buffers
            )
        )

    def changing(self) -> dict[str, Tensor]:
        """This stage's buffers that the model is known to change, by name."""
        present, places = self._present(), self._stage.buffer_places
        names = sorted(self._layout.analysis.changing_buffers & places.keys())
        return {name: present[places[name][0]] for name in names if places[name][0] in present}

    def mark(self) -> BufferSnapshot:
        buffers = {
            place: (each, each._version, each.clone() if self._is_copied(place, each) else None)
            for place, each in self._present().items()
        }
        if not (self._snapshot and self._snapshot.is_current()):
            self._snapshot = _attributes.snapshot(self._model)
        return BufferSnapshot(buffers, self._snapshot)

    def rewind(self, mark: BufferSnapshot) -> None:
        """A backward pass that is still to come may need the present tensors, so they are replaced
        and not overwritten."""
        present, copies = self._present(), dict[int, Tensor]()
        for module, key in present.keys() - mark.buffers.keys():
            module._buffers[key] = None
        for place, (buffer, version, value) in mark.buffers.items():
            is_same = present.get(place) is buffer and buffer._version == version
            if value is None and buffer._version != version:
                raise UsageError(
                    f"the model has changed its large buffer {place[1]}, which it did not for the "
                    "sample, so micro-batches would each change it again. Use micro_batches=1"
                )
            if value is not None and (place in self._changing or not is_same):
                buffer = copies.setdefault(id(buffer), value.clone())
            place[0]._buffers[place[1]] = buffer
        _attributes.restore(self._model, mark.attributes)

    def around(self, parts: list[MicroBatch]) -> Iterator[MicroBatch]:
        """Gives each part once the model is ready for it. Each must have had its forward pass
        before the next is asked for, and the last before the end is."""
        for unit, grouped in itertools.groupby(parts, lambda part: part.span.unit):
            first, *others = grouped
            if self._group is not None:
                self._versions = {p: (id(b), b._version) for p, b in self._present().items()}
            rules = self._layout.split_report.merges if others or self._group is not None else {}
            own = self.changing() if rules else {}
            mergers = {
                name: Merger(rules[name], each) for name, each in own.items() if name in rules
            }
            for part in self._from_one_state(first, others) if others else [first]:
                yield part
                after = self.changing() if mergers and part.span.share else {}
                for name in mergers.keys() & after.keys():
                    mergers[name].add(after[name], part.batch.terms or part.batch.rows)
            for name, merger in mergers.items():
                self._stage.set_buffer(name, merger.result(self._group))
            self._share(has_first_row=first.span.first == unit and first.span.share > 0)

    def _from_one_state(self, first: MicroBatch, others: list[MicroBatch]) -> Iterator[MicroBatch]:
        before = self.mark()
        yield first
        # Looking costs time, so a model that has never changed is looked at only twice.
        after = self.mark() if (has_changed := self._has_changed(before)) else before
        self._has_ever_changed |= has_changed
        for part in others:
            if self._has_ever_changed and self._has_changed(before):
                self.rewind(before)
            yield part
        if self._has_changed(after):
            self._has_ever_changed = True
            self.rewind(after)

    def _has_changed(self, mark: BufferSnapshot) -> bool:
        present = {place: (id(each), each._version) for place, each in self._present().items()}
        marked = {place: (id(each), version) for place, (each, version, _) in mark.buffers.items()}
        return bool(self._changing) or present != marked or mark.attributes.has_changed()

    def _share(self, has_first_row: bool) -> None:
        if self._group is None or not any(module._buffers for module in self._modules):
            return
        present = self._present()
        has_changed = any(
            not self._may_change(place, each)
            and self._versions.get(place) != (id(each), each._version)
            for place, each in present.items()
        )
        owners = [module for module in self._modules if module._buffers]
        forms = [(key, each.shape, each.dtype) for (_, key), each in present.items()]
        form = zlib.crc32(repr((forms, [*map(_scalars_of, owners)])).encode())
        own = [form, -form, has_changed, self._group.rank() if has_first_row else 0]
        dist.all_reduce(found := torch.tensor(own, device="cpu"), dist.ReduceOp.MAX, self._group)
        highest, negated_lowest, has_changed, source = found.tolist()
        if highest != -negated_lowest:
            self._share_by_pickle(owners, source)
        else:
            sent = {
                p: each for p, each in present.items() if has_changed or self._may_change(p, each)
            }
            self._broadcast(sent, source)

    def _broadcast(self, buffers: dict[Place, Tensor], source: int) -> None:
        distinct = {id(each): each for each in buffers.values()}
        if not distinct:
            return
        pieces = [
            each.detach().reshape(-1).contiguous().view(torch.uint8) for each in distinct.values()
        ]
        own = torch.cat([each.to(self._device) for each in pieces])
        dist.broadcast(first := own.clone(), group=self._group, group_src=source)
        if torch.equal(first, own):
            return
        received = first.split_with_sizes([len(each) for each in pieces])
        values = {
            key: torch.empty_like(like).copy_(data.clone().view(like.dtype).view(like.shape))
            for (key, like), data in zip(distinct.items(), received, strict=True)
        }
        for (module, key), buffer in buffers.items():
            module._buffers[key] = values[id(buffer)]

    def _share_by_pickle(self, owners: list[nn.Module], source: int) -> None:
        """For buffers that have grown, as a cache of positions does. The numbers that their
        modules keep beside them, such as that cache's length, go with them."""
        own = None
        if self._group.rank() == source:
            own = [
                (
                    {k: None if b is None else b.detach().cpu() for k, b in _own(module).items()},
                    _scalars_of(module),
                )
                for module in owners
            ]
        first = gather(self._group, own)[source]
        for module, (buffers, scalars) in zip(owners, first, strict=True) if own is None else ():
            vars(module).update(scalars)
            for key, value in buffers.items():
                module._buffers[key] = None if value is None else value.to(self._device)

    def _is_copied(self, place: Place, buffer: Tensor) -> bool:
        return place in self._changing or buffer.nbytes < _COPIED_BYTES_MAX

    def _may_change(self, place: Place, buffer: Tensor) -> bool:
        return place in self._changing or buffer.nbytes <= _ALWAYS_BYTES_MAX

    def _present(self) -> dict[Place, Tensor]:
        return {
            (module, key): buffer
            for module in filter(_buffers_of, self._modules)
            for key, buffer in _own(module).items()
            if buffer is not None
        }


def _own(module: nn.Module) -> dict[str, Tensor | None]:
    return {
        key: each
        for key, each in module._buffers.items()
        if each is None
        or not (isinstance(each, WrapperTensor) or each.is_sparse or each.is_quantized)
    }


def _scalars_of(module: nn.Module) -> dict[str, Any]:
    return {key: each for key, each in vars(module).items() if type(each) in _SCALARS}
