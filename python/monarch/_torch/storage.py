"""This module identifies torch's storages, and keeps their memory alive for native code.

It does not import torch. Whoever has a storage has done so.

`resize_` and `share_memory_` free a storage's memory whoever holds the storage. Torch has no call
that prevents this and still lets them go ahead. But a slice of a storage does not own its memory:
it holds a reference to another storage that does. So we give the memory to a new storage, and make
the tensor's storage refer to that as a slice would. Its address and all else stay as they are.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

# In torch's `StorageImpl`, a vtable and the counts come before the `DataPtr`. That holds the
# memory's address, a function that frees it, and that function's argument.
_ADDRESS, _DELETER, _CONTEXT = 2, 3, 4
_Words = ctypes.c_size_t * (_CONTEXT + 1)
# The memory's address and its size lie within this many words from the start of a `StorageImpl`.
_WORDS_WITH_SIZE = 8
_lock = threading.RLock()

#: Returns a number that is equal for all `UntypedStorage` objects of one storage, while it lives.
storage_id: Callable[[Any], int] = attrgetter("_cdata")


def untyped(storage: Any) -> Any:
    """Returns the `UntypedStorage` of a `TypedStorage` without its warning, or else `storage`."""
    return getattr(storage, "_untyped_storage", storage)


def use_count(id_of_live_storage: int) -> int:
    """Returns how many tensors hold the storage with this `storage_id`, plus 1 for its object."""
    return int(sys.modules["torch"]._C._storage_Use_Count(id_of_live_storage))


def guard_words(storage: Any) -> list[int]:
    """Returns the addresses of words that change when the storage gets other memory or size."""
    words = (ctypes.c_size_t * _WORDS_WITH_SIZE).from_address(storage._cdata)
    start = storage.data_ptr()
    size = storage.nbytes()
    return [
        ctypes.addressof(words) + index * ctypes.sizeof(ctypes.c_size_t)
        for index, word in enumerate(words)
        if index >= _ADDRESS and word in (start, size)
    ]


def owner_of_memory(storage: Any) -> Any:
    """While the result lives, so does the memory that this `UntypedStorage` has now."""
    kind: Any = type(storage)
    words: Any = _Words.from_address(storage._cdata)
    slices_deleter = _deleter_of_slices(kind)
    with _lock:
        if words[_DELETER] == slices_deleter:
            return kind._new_with_weak_ptr(words[_CONTEXT])
        # Torch knows shared and pinned memory by what frees it, so those must keep that.
        if not slices_deleter or not storage.nbytes() or storage.is_shared() or _is_pinned(storage):
            return storage
        owner = kind(1)
        reference = owner[:]
        owners, references = (_Words.from_address(each._cdata) for each in (owner, reference))
        # The storage takes the reference, the owner the memory, and the slice the owner's one byte.
        moved: Any = references[_DELETER:], words[_DELETER:], owners[_DELETER:]
        words[_DELETER:], owners[_DELETER:], references[_DELETER:] = moved
        return owner


def _is_pinned(storage: Any) -> bool:
    return bool(sys.modules["torch"].cuda.is_initialized() and storage.is_pinned())


@functools.cache
def _deleter_of_slices(kind: Any) -> int | None:
    """Returns None if this torch lays a storage out in another way."""
    whole = kind(1)
    part = whole[:]
    words = _Words.from_address(part._cdata)
    is_known = (words[_ADDRESS], words[_CONTEXT]) == (whole.data_ptr(), whole._cdata)
    return words[_DELETER] if is_known else None
