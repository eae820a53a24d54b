"""This module keeps the tensors and arrays of a message sharing what they share in the sender.

Each is pickled as usual, with its elements in a buffer of its own. Only if some turn out to overlap
is that pickle wrapped in another, which says where in a common block of memory each of them lies.
"""

import contextlib
import math
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from monarch import _native

# A smaller block is copied into torch's own memory, which can also be resized.
BORROW_BYTES_MIN = 64 * 1024
_ALIGNMENT_MAX = 16


#: This is a tensor or an array in a pickle, with the fields of `_Overlapping`. A message may have
#: thousands, so it is a plain tuple.
Sent = tuple[pickle.PickleBuffer, Any, bool, bool]


class _Overlapping(NamedTuple):
    """This is one tensor or array of a group that overlaps."""

    buffer: pickle.PickleBuffer  # its elements, without gaps
    value: Any
    is_tensor: bool
    is_numpys: bool  # NumPy rebuilds it, from nothing but a buffer

    @property
    def is_lazy(self) -> bool:
        """Whether torch conjugates or negates its elements as it reads them."""
        return self.is_tensor and (self.value.is_conj() or self.value.is_neg())

    @property
    def is_on_cpu(self) -> bool:
        return not self.is_tensor or self.value.is_cpu


class _SourceView(NamedTuple):
    """This says where a tensor or an array lies in the sender's memory."""

    address: int
    element_bytes: int
    shape: Sequence[int]
    strides: Sequence[int]
    unit_bytes: int  # of the strides


def _view_fields(value: Any, is_tensor: bool) -> tuple[int, int, Any, Any, int]:
    if is_tensor:
        size = value.itemsize
        return value.data_ptr(), size, value.shape, value.stride(), size
    return value.__array_interface__["data"][0], value.itemsize, value.shape, value.strides, 1


class OverlapRegion:
    """This is a block of memory that several tensors or arrays share in the receiver."""

    def __init__(self, memory: Any, is_for_torch_alone: bool) -> None:
        if isinstance(memory, int):  # it is mostly gaps, so each view brings its own elements
            memory = _untouched_memory(memory)
        self.memory = memoryview(_native.memory_of(memory))
        self.may_be_copied = is_for_torch_alone
        self.storage: Any = None  # torch's, once a tensor has needed it


class SharedView(NamedTuple):
    """This says where in a shared block a tensor or an array is rebuilt. It replaces the buffer."""

    block: OverlapRegion
    offset_bytes: int
    strides: Sequence[int] | None  # None for those that it was pickled with
    elements: Any  # its own buffer, if the block is yet to be filled
    is_conjugate: bool = False
    is_negative: bool = False


def _untouched_memory(size: int) -> Any:
    """Returns zeroed memory whose pages cost nothing until they are written."""
    if size < BORROW_BYTES_MIN:
        return bytearray(size)
    import mmap  # most processes never need it

    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # from a kernel without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


class _Call:
    """This object unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def replacements(sent: Sequence[Sent]) -> dict[int, object]:
    """Finds the values that overlap, and returns what replaces their buffers, by id."""
    if len(sent) < 2 or not any(
        is_tensor or value.base is not None for _, value, is_tensor, _ in sent
    ):
        return {}
    views = [_view_fields(value, is_tensor) for _, value, is_tensor, _ in sent]
    found: dict[int, object] = {}
    for members, begin, end in _native.find_memory_overlaps(views):
        group = [_Overlapping(*sent[i]) for i in members]
        found |= _share(group, [_SourceView(*views[i]) for i in members], begin, end)
    return found


def _share(
    sent: list[_Overlapping], views: list[_SourceView], begin: int, end: int
) -> dict[int, object]:
    """Does the work of `replacements` for one group, which lies between these addresses."""
    is_for_torch_alone = all(each.is_tensor for each in sent)
    pairs = list(zip(sent, views, strict=True))
    kinds = {each.is_tensor for each in sent}
    if len(kinds) == 1 and all(view == views[0] and not each.is_lazy for each, view in pairs):
        # One buffer serves them all, and leaves their gaps out.
        buffer = min((each.buffer for each in sent), key=lambda each: each.raw().readonly)
        block = _Call(OverlapRegion, buffer, is_for_torch_alone)
        return {id(each.buffer): _replacement(each, block, 0, None, None) for each in sent}

    begin -= begin % max(math.gcd(view.element_bytes, _ALIGNMENT_MAX) for view in views)
    own_bytes = sum(each.buffer.raw().nbytes for each in sent)
    if end - begin <= own_bytes and all(each.is_on_cpu for each in sent):
        memory: object = pickle.PickleBuffer(_native.memory_at(begin, end - begin, sent))
    else:
        memory = end - begin
    block = _Call(OverlapRegion, memory, is_for_torch_alone)
    found = {}
    for member, view in pairs:
        elements = member.buffer if isinstance(memory, int) else None
        offset_bytes = view.address - begin
        strides = tuple(view.strides)
        found[id(member.buffer)] = _replacement(member, block, offset_bytes, strides, elements)
    return found


def _replacement(
    member: _Overlapping,
    block: Any,
    offset_bytes: int,
    strides: Sequence[int] | None,
    elements: Any,
) -> object:
    if member.is_numpys:
        return _Call(_window, block, offset_bytes, member.value.nbytes, elements)
    flags = (member.value.is_conj(), member.value.is_neg()) if member.is_lazy else ()
    return SharedView(block, offset_bytes, strides, elements, *flags)


def _window(block: OverlapRegion, offset_bytes: int, size: int, elements: Any) -> memoryview:
    window = block.memory[offset_bytes : offset_bytes + size]
    if elements is not None:
        window[:] = pickle.PickleBuffer(elements).raw()
    return window


def wrap(
    chunks: Sequence[Any], buffers: Sequence[pickle.PickleBuffer], found: dict[int, object]
) -> object:
    """Returns an object that unpickles as `chunks` does, but with the replacements `found`."""
    return _Call(_load, b"".join(chunks), [found.get(id(each), each) for each in buffers])


def _load(data: bytes, buffers: list[Any]) -> Any:
    return pickle.loads(data, buffers=buffers)
