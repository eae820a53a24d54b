"""How glibc's allocator treats the tensors of a proc.

By default it gives a step's freed memory back, and the next step faults it in again. Yet torch's
aligned blocks fragment what it keeps, to as much as three times the bytes of the tensors.
"""

import ctypes

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_THRIFTY = {_MMAP_THRESHOLD: 128 << 10, _TRIM_THRESHOLD: 128 << 10, _TOP_PAD: 128 << 10}
_FAST = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 1 << 30, _TOP_PAD: 64 << 20}
_USUAL = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 128 << 10}
_present: dict[int, int] = {}
_libc = ctypes.CDLL(None)


def set_low_memory_malloc(is_wanted: bool) -> None:
    """Each large tensor gets pages of its own, or else the heap keeps all that it has had."""
    _set(_THRIFTY if is_wanted else _FAST)


def release_free_memory() -> None:
    """With the settings that glibc's own would have drifted to."""
    _set(_USUAL)
    _libc.malloc_trim(0)


def _set(settings: dict[int, int]) -> None:
    for name, value in settings.items() - _present.items():
        _libc.mallopt(name, value)
    _present.update(settings)
