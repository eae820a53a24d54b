"""Keeps the tensors and arrays of one message sharing the elements that they share in the sender.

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


#: A tensor or an array in a pickle, with the fields of `_Member`. Messages without overlaps may
#: have thousands, so it is a plain tuple.
Sent = tuple[pickle.PickleBuffer, Any, bool, bool]


class _Member(NamedTuple):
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


class _View(NamedTuple):
    """Where a tensor or an array lies in the sender."""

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


class Block:
    """Memory that several tensors or arrays share in the receiver."""

    def __init__(self, memory: Any, is_for_torch_alone: bool) -> None:
        if isinstance(memory, int):  # it is mostly gaps, so each view brings its own elements
            memory = _untouched_memory(memory)
        self.memory = pickle.PickleBuffer(memory).raw()
        self.may_be_copied = is_for_torch_alone
        self.storage: Any = None  # torch's, once a tensor has needed it


class Place(NamedTuple):
    """What a tensor or an array is rebuilt from, in the place of its buffer."""

    block: Block
    offset_bytes: int
    strides: Sequence[int] | None  # None for those that it was pickled with
    elements: Any  # its own buffer, if the block is yet to be filled
    is_conjugate: bool = False
    is_negative: bool = False


def _untouched_memory(size: int) -> Any:
    """Its pages cost nothing until they are written."""
    if size < BORROW_BYTES_MIN:
        return bytearray(size)
    import mmap  # which most processes never need

    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # from a kernel without huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return memory


class _Call:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def places(sent: Sequence[Sent]) -> dict[int, object]:
    """What takes the place of the buffer of each that overlaps another, by that buffer's id."""
    if len(sent) < 2 or not any(
        is_tensor or value.base is not None for _, value, is_tensor, _ in sent
    ):
        return {}
    views = [_view_fields(value, is_tensor) for _, value, is_tensor, _ in sent]
    found: dict[int, object] = {}
    for members, begin, end in _native.find_overlaps(views):
        group = [_Member(*sent[i]) for i in members]
        found |= _share(group, [_View(*views[i]) for i in members], begin, end)
    return found


def _share(sent: list[_Member], views: list[_View], begin: int, end: int) -> dict[int, object]:
    is_for_torch_alone = all(each.is_tensor for each in sent)
    pairs = list(zip(sent, views, strict=True))
    kinds = {each.is_tensor for each in sent}
    if len(kinds) == 1 and all(view == views[0] and not each.is_lazy for each, view in pairs):
        # One buffer serves them all, and leaves their gaps out.
        buffer = min((each.buffer for each in sent), key=lambda each: each.raw().readonly)
        block = _Call(Block, buffer, is_for_torch_alone)
        return {id(each.buffer): _place(each, block, 0, None, None) for each in sent}

    begin -= begin % max(math.gcd(view.element_bytes, _ALIGNMENT_MAX) for view in views)
    own_bytes = sum(each.buffer.raw().nbytes for each in sent)
    if end - begin <= own_bytes and all(each.is_on_cpu for each in sent):
        memory: object = pickle.PickleBuffer(_native.memory_at(begin, end - begin, sent))
    else:
        memory = end - begin
    block = _Call(Block, memory, is_for_torch_alone)
    found = {}
    for each, view in pairs:
        elements = each.buffer if isinstance(memory, int) else None
        offset_bytes, strides = view.address - begin, tuple(view.strides)
        found[id(each.buffer)] = _place(each, block, offset_bytes, strides, elements)
    return found


def _place(
    sent: _Member, block: Any, offset_bytes: int, strides: Sequence[int] | None, elements: Any
) -> object:
    if sent.is_numpys:
        return _Call(_window, block, offset_bytes, sent.value.nbytes, elements)
    flags = (sent.value.is_conj(), sent.value.is_neg()) if sent.is_lazy else ()
    return Place(block, offset_bytes, strides, elements, *flags)


def _window(block: Block, offset_bytes: int, size: int, elements: Any) -> memoryview:
    window = block.memory[offset_bytes : offset_bytes + size]
    if elements is not None:
        window[:] = pickle.PickleBuffer(elements).raw()
    return window


def wrapped(
    chunks: Sequence[Any], buffers: Sequence[pickle.PickleBuffer], found: dict[int, object]
) -> object:
    """What unpickles as the pickle in `chunks` does, with the `places` that were found."""
    return _Call(_load, b"".join(chunks), [found.get(id(each), each) for each in buffers])


def _load(data: bytes, buffers: list[Any]) -> Any:
    return pickle.loads(data, buffers=buffers)
