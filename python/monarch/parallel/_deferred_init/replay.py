"""This module defines recorded operations, and replays just those that a tensor's values need."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from monarch._torch import pytree
from monarch._torch.dispatch import no_autocast, no_dispatch_modes
from monarch._torch.tensors import set_lazy_flags
from monarch.parallel._deferred_init.random_fills import FILLS, fill_in_pieces

aten = torch.ops.aten

_REMEMBERED_BYTES_MAX = 4096


@dataclass(eq=False)
class RecordedStorage:
    """This is the history of one storage. Its version `v` is what the first `v` writes leave."""

    meta: UntypedStorage
    device: torch.device
    writes: list["Operation"] = field(default_factory=list)
    #: The values of the versions that have been computed and kept.
    known: dict[int, UntypedStorage] = field(default_factory=dict)
    #: Whether values are kept once computed, however large.
    remembers: bool = False
    #: How many operations had been recorded when its last tensor was freed.
    freed_at: int | None = None
    #: The name of the parameter that it was, once another tensor has taken that one's place.
    replaced: str = ""


@dataclass(eq=False, slots=True)
class View:
    """A view is a tensor as an operation found or left it: a layout, and a version of a storage."""

    storage: RecordedStorage
    version: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool
    #: The notes on that one tensor object, which other views of its storage do not share.
    notes: dict[str, Any]

    def on(self, storage: UntypedStorage) -> Tensor:
        """Returns a tensor with this layout, over the given memory."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.shape, self.strides)
        set_lazy_flags(tensor, self.is_conj, self.is_neg)
        return tensor

    @property
    def nbytes(self) -> int:
        """The bytes that it spans, for which an expanded dimension counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return torch.Size(sizes).numel() * self.dtype.itemsize

    def covers_storage(self) -> bool:
        return self.nbytes == self.storage.meta.nbytes()


@dataclass(eq=False)
class Operation:
    """This is one recorded call of an ATen operator."""

    number: int
    function: Any
    #: Its positional and its keyword arguments, with views in the place of tensors.
    arguments: tuple[Any, Any]
    inputs: list[View]
    #: The inputs whose values it reads, and those that it changes.
    reads: list[View] = field(default_factory=list)
    changes: list[View] = field(default_factory=list)
    #: Its new tensors, by their position among its results.
    outputs: dict[int, View] = field(default_factory=dict)
    #: What the recorder's `locate` gave for it.
    location: Any = None
    #: These three are set if it draws random numbers. The previous draw of the same generator
    #: stands for the state before it, and the state after it is known once it has been replayed.
    generator: torch.Generator | None = None
    state_before: "Tensor | Operation | None" = None
    state_after: Tensor | None = None


def map_arguments(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each `kind` in an operator's arguments, faster than a pytree would."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is tuple or type(value) is list:
        return type(value)([map_arguments(kind, function, each) for each in value])
    if type(value) is dict:
        return {key: map_arguments(kind, function, each) for key, each in value.items()}
    return value


def value_of(view: View) -> Tensor:
    """Computes the view's values. Do not change the result, whose memory may be shared."""
    with no_dispatch_modes(), torch.no_grad(), no_autocast():
        return view.on(_replay([(view.storage, view.version)])[view.storage, view.version])


def rows_of(view: View, wanted: Sequence[range] | None = None) -> Iterator[tuple[int, Tensor]]:
    """Yields the view's values in pieces, each with its first row and valid until the next.

    A tensor that was last filled by `uniform_` or `normal_` is never in memory all at once, and of
    such a one it leaves out most rows that are not `wanted`.
    """
    last = view.storage.writes[view.version - 1] if view.version else None
    is_plain = view.shape and view.covers_storage() and view.on(view.storage.meta).is_contiguous()
    if last and is_plain and _can_stream(last) and last.changes[0].dtype == view.dtype:
        width = torch.Size(view.shape[1:]).numel()
        for first, piece in _stream(last, width, wanted):
            yield first // width, piece.view(-1, *view.shape[1:])
    else:
        yield 0, value_of(view)


def state_after(operation: Operation) -> Tensor:
    """Returns its generator's state after a draw. Of earlier fills, it makes no values."""
    chain: list[Operation] = []
    link: Any = operation
    while isinstance(link, Operation) and link.state_after is None:
        chain.append(link)
        link = link.state_before
    for draw in reversed(chain):
        if _can_stream(draw):
            for _ in _stream(draw, 1, ()):
                pass
        else:
            _run(draw, _replay([(view.storage, view.version) for view in draw.reads]))
    assert operation.state_after is not None
    return operation.state_after


def _state_before(operation: Operation) -> Any:
    before = operation.state_before
    return state_after(before) if isinstance(before, Operation) else before


def _can_stream(operation: Operation) -> bool:
    if operation.function not in FILLS:
        return False
    view = operation.changes[0]
    is_plain = view.covers_storage() and view.on(view.storage.meta).is_contiguous()
    return is_plain and view.nbytes > 0 and view.storage.device.type == "cpu"


def _stream(
    operation: Operation, width: int, wanted: Sequence[range] | None
) -> Iterator[tuple[int, Tensor]]:
    """Replays a fill in pieces, at least those that have any of the `wanted` rows of `width`."""

    def is_wanted(first: int, end: int) -> bool:
        return wanted is None or any(
            r.start * width < end and first < r.stop * width for r in wanted
        )

    view = operation.changes[0]
    args, kwargs = operation.arguments
    generator = torch.Generator().set_state(_state_before(operation))
    total = torch.Size(view.shape).numel()
    yield from fill_in_pieces(
        operation.function, (args[1:], kwargs), generator, total, view.dtype, width, is_wanted
    )
    operation.state_after = generator.get_state()


Version = tuple[RecordedStorage, int]


def _replay(wanted: list[Version]) -> dict[Version, UntypedStorage]:
    """Computes these versions. It frees each intermediate value after its last use."""
    operations: set[Operation] = set()
    # The number of the last operation that reads each version, or -1 for one that must be kept.
    last_reads = dict.fromkeys(wanted, -1)
    pending = list(wanted)
    while pending:
        recorded, version = pending.pop()
        if (
            version
            and version not in recorded.known
            and recorded.writes[version - 1] not in operations
        ):
            operation = recorded.writes[version - 1]
            operations.add(operation)
            for read in ((view.storage, view.version) for view in operation.reads):
                pending.append(read)
                if last_reads.get(read) != -1:
                    last_reads[read] = max(last_reads.get(read, 0), operation.number)
    values: dict[Version, UntypedStorage] = {}
    for operation in sorted(operations, key=lambda each: each.number):
        _run(operation, values)
        for spent in [v for v in values if 0 <= last_reads.get(v, 0) <= operation.number]:
            del values[spent]
    return {each: _memory_of(*each, values) for each in wanted}


def _memory_of(
    recorded: RecordedStorage, version: int, values: dict[Version, UntypedStorage]
) -> UntypedStorage:
    found = values.get((recorded, version), recorded.known.get(version))
    return _blank(recorded) if found is None else found


def _blank(recorded: RecordedStorage) -> UntypedStorage:
    """Returns zeros, so that ranks agree even on what was never initialised."""
    size = recorded.meta.nbytes()
    return torch.zeros(size, dtype=torch.uint8, device=recorded.device).untyped_storage()


def _run(operation: Operation, values: dict[Version, UntypedStorage]) -> None:
    """Replays one operation, and adds the versions that it writes to `values`."""
    storages = {
        view.storage: _memory_of(view.storage, view.version, values) for view in operation.reads
    }
    for view in operation.changes:
        if storages.get(view.storage, False) is view.storage.known.get(view.version):
            storages[view.storage] = storages[view.storage].clone()  # type: ignore[no-untyped-call]
    for view in operation.inputs:
        if view.storage not in storages:
            is_meta = view.storage.device.type == "meta"
            storages[view.storage] = view.storage.meta if is_meta else _blank(view.storage)
    args, kwargs = map_arguments(
        View, lambda view: view.on(storages[view.storage]), operation.arguments
    )
    if generator := operation.generator:
        before = _state_before(operation)
        present = generator.get_state()
        generator.set_state(before)
    try:
        results = pytree.tree_leaves(operation.function(*args, **kwargs))
    finally:
        if generator:
            operation.state_after = generator.get_state()
            generator.set_state(present)
    made = {(view.storage, view.version + 1): storages[view.storage] for view in operation.changes}
    for position, view in operation.outputs.items():
        made[view.storage, 1] = with_layout_of(results[position], view)
    values |= made
    for (recorded, version), storage in made.items():
        if recorded.remembers or storage.nbytes() <= _REMEMBERED_BYTES_MAX:
            recorded.known[version] = storage


def with_layout_of(result: Tensor, view: View) -> UntypedStorage:
    """Returns the result's memory in the view's layout, which a real kernel may not have chosen."""
    storage = result.untyped_storage()
    layout = result.stride(), result.storage_offset(), result.dtype, storage.nbytes()
    if layout != (view.strides, view.offset, view.dtype, view.storage.meta.nbytes()):
        storage = _blank(view.storage)
        # A result of another shape is a kernel's private by-product.
        if result.shape == view.shape:
            view.on(storage).copy_(result)
    return storage
