"""This module tunes glibc's allocator for a proc's tensors and messages.

By default it gives a step's freed memory back, and the next step faults that in again. But if it
keeps the memory, torch's aligned blocks fragment that, to as much as three times the tensors'
bytes.
"""

import ctypes

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_LOW_MEMORY = {_MMAP_THRESHOLD: 128 << 10, _TRIM_THRESHOLD: 128 << 10, _TOP_PAD: 128 << 10}
_FAST = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 1 << 30, _TOP_PAD: 64 << 20}
_USUAL = {_MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20, _TOP_PAD: 128 << 10}
_present: dict[int, int] = {}
_libc = ctypes.CDLL(None)


def set_low_memory_malloc(is_wanted: bool) -> None:
    """If wanted, each large tensor gets its own pages. Otherwise the heap keeps all it has had."""
    _set(_LOW_MEMORY if is_wanted else _FAST)


def keep_some_free_memory() -> None:
    """Has blocks of a few megabytes reused, and not faulted in again each time."""
    _set(_USUAL)


def release_free_memory() -> None:
    """Gives free memory back, and restores the settings that glibc's own would have reached."""
    _set(_USUAL)
    _libc.malloc_trim(0)


def _set(settings: dict[int, int]) -> None:
    for name, value in settings.items() - _present.items():
        _libc.mallopt(name, value)
    _present.update(settings)
