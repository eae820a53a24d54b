"""Recorded operations, and the replay of just those that one tensor's values need."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten

# Torch's CPU generator fills a tensor in order, normal values 16 at a time. So these give the same
# values piece by piece, if each piece but the last is a multiple of 16 and none is shorter.
_STREAMED = {aten.uniform_.default, aten.normal_.default}
_GROUP = 16
_PIECE_ELEMENTS = 1 << 20
_REMEMBERED_BYTES_MAX = 4096


@dataclass(eq=False)
class RecordedStorage:
    """A storage. Version `v` of it is what the first `v` writes leave."""

    meta: UntypedStorage
    device: torch.device
    writes: list["Operation"] = field(default_factory=list)
    known: dict[int, UntypedStorage] = field(default_factory=dict)
    #: Whether values are kept once computed, however large.
    remembers: bool = False
    #: How many operations there had been when its last tensor went.
    freed_at: int | None = None
    #: The name of the parameter that it was, once another tensor has taken that one's place.
    replaced: str = ""


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as an operation found or left it."""

    cell: RecordedStorage
    version: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool
    #: The notes on that tensor object, of which its other views know nothing.
    notes: dict[str, Any]

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor

    @property
    def nbytes(self) -> int:
        """An expanded dimension counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return torch.Size(sizes).numel() * self.dtype.itemsize

    def is_whole(self) -> bool:
        return self.nbytes == self.cell.meta.nbytes()


@dataclass(eq=False)
class Operation:
    number: int
    function: Any
    arguments: tuple[Any, Any]  # with views in the place of tensors
    inputs: list[View]
    #: The inputs whose values count, and those that it changes.
    reads: list[View] = field(default_factory=list)
    changes: list[View] = field(default_factory=list)
    #: Its new tensors, by their place among the results.
    outputs: dict[int, View] = field(default_factory=dict)
    place: Any = None
    #: If it draws random numbers: the state before it, or else the last operation that drew any.
    generator: torch.Generator | None = None
    before: "Tensor | Operation | None" = None
    after: Tensor | None = None


def value_of(view: View) -> Tensor:
    """It may be memory that others read too."""
    with _disable_current_modes(), torch.no_grad(), torch._C._DisableAutocast():
        return view.on(_replay([(view.cell, view.version)])[view.cell, view.version])


def rows_of(view: View) -> Iterator[tuple[int, Tensor]]:
    """Pieces of the value, each with its first row and valid until the next. A tensor that was
    last filled by `uniform_` or `normal_` never exists whole."""
    last = view.cell.writes[view.version - 1] if view.version else None
    is_plain = view.shape and view.is_whole() and view.on(view.cell.meta).is_contiguous()
    if last and is_plain and _can_stream(last) and last.changes[0].dtype == view.dtype:
        width = torch.Size(view.shape[1:]).numel()
        for first, piece in _stream(last, width):
            yield first // width, piece.view(-1, *view.shape[1:])
    else:
        yield 0, value_of(view)


def state_after(operation: Operation) -> Tensor:
    """Of its generator. It runs every earlier draw that has not run yet, on scratch memory."""
    chain: list[Operation] = []
    link: Any = operation
    while isinstance(link, Operation) and link.after is None:
        chain.append(link)
        link = link.before
    for each in reversed(chain):
        if _can_stream(each):
            for _ in _stream(each, 1):
                pass
        else:
            _run(each, _replay([(view.cell, view.version) for view in each.reads]))
    assert operation.after is not None
    return operation.after


def _state_before(operation: Operation) -> Any:
    before = operation.before
    return state_after(before) if isinstance(before, Operation) else before


def _can_stream(operation: Operation) -> bool:
    if operation.function not in _STREAMED:
        return False
    view = operation.changes[0]
    is_plain = view.is_whole() and view.on(view.cell.meta).is_contiguous()
    return is_plain and view.nbytes > 0 and view.cell.device.type == "cpu"


def _stream(operation: Operation, width: int) -> Iterator[tuple[int, Tensor]]:
    view, (args, kwargs) = operation.changes[0], operation.arguments
    generator = torch.Generator().set_state(_state_before(operation))
    total = torch.Size(view.shape).numel()
    size = max(_PIECE_ELEMENTS // (width * _GROUP), 1) * width * _GROUP
    scratch = torch.empty(min(total, size + _GROUP), dtype=view.dtype, device="cpu")
    first = 0
    while first < total:
        piece = scratch[: size if total - first >= size + _GROUP else total - first]
        yield first, operation.function(piece, *args[1:], **kwargs | {"generator": generator})
        first += len(piece)
    operation.after = generator.get_state()


Version = tuple[RecordedStorage, int]


def _replay(wanted: list[Version]) -> dict[Version, UntypedStorage]:
    operations: set[Operation] = set()
    last_reads = dict.fromkeys(wanted, -1)  # which no operation has as its number
    pending = list(wanted)
    while pending:
        cell, version = pending.pop()
        if version and version not in cell.known and cell.writes[version - 1] not in operations:
            operations.add(operation := cell.writes[version - 1])
            for read in ((view.cell, view.version) for view in operation.reads):
                pending.append(read)
                if last_reads.get(read) != -1:
                    last_reads[read] = max(last_reads.get(read, 0), operation.number)
    values: dict[Version, UntypedStorage] = {}
    for operation in sorted(operations, key=lambda each: each.number):
        _run(operation, values)
        for spent in [v for v in values if 0 <= last_reads.get(v, 0) <= operation.number]:
            del values[spent]
    return {each: _storage(*each, values) for each in wanted}


def _storage(
    cell: RecordedStorage, version: int, values: dict[Version, UntypedStorage]
) -> UntypedStorage:
    found = values.get((cell, version), cell.known.get(version))
    return _blank(cell) if found is None else found


def _blank(cell: RecordedStorage) -> UntypedStorage:
    """Zeros, so that ranks agree even on what was never initialised."""
    return torch.zeros(cell.meta.nbytes(), dtype=torch.uint8, device=cell.device).untyped_storage()


def _run(operation: Operation, values: dict[Version, UntypedStorage]) -> None:
    storages = {view.cell: _storage(view.cell, view.version, values) for view in operation.reads}
    for view in operation.changes:
        if storages.get(view.cell, False) is view.cell.known.get(view.version):
            storages[view.cell] = storages[view.cell].clone()  # type: ignore[no-untyped-call]
    for view in operation.inputs:
        if view.cell not in storages:
            is_meta = view.cell.device.type == "meta"
            storages[view.cell] = view.cell.meta if is_meta else _blank(view.cell)
    args, kwargs = pytree.tree_map_only(
        View, lambda view: view.on(storages[view.cell]), operation.arguments
    )
    if generator := operation.generator:
        before, present = _state_before(operation), generator.get_state()
        generator.set_state(before)
    try:
        results = pytree.tree_leaves(operation.function(*args, **kwargs))
    finally:
        if generator:
            operation.after = generator.get_state()
            generator.set_state(present)
    made = {(view.cell, view.version + 1): storages[view.cell] for view in operation.changes}
    for position, view in operation.outputs.items():
        made[view.cell, 1] = laid_out(results[position], view)
    values |= made
    for (cell, version), storage in made.items():
        if cell.remembers or storage.nbytes() <= _REMEMBERED_BYTES_MAX:
            cell.known[version] = storage


def laid_out(result: Tensor, view: View) -> UntypedStorage:
    """A kernel may choose other strides than its meta kernel has promised."""
    storage = result.untyped_storage()
    layout = result.stride(), result.storage_offset(), result.dtype, storage.nbytes()
    if layout != (view.strides, view.offset, view.dtype, view.cell.meta.nbytes()):
        storage = _blank(view.cell)
        if result.shape == view.shape:  # or else it is a kernel's private by-product
            view.on(storage).copy_(result)
    return storage
