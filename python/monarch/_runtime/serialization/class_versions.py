"""This module decides when a class that travels by value replaces a process's earlier copy.

Cloudpickle alone does so at every arrival. That would reset what an actor keeps in the class or in
its methods' globals, and cut a class that returns to its origin off from its module. Here only the
process that defined a class makes new versions of it, and a copy is replaced only by a newer one.
"""

import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from monarch._runtime.serialization import tensors

_defined: weakref.WeakKeyDictionary[type, tuple[int, bytes]] = weakref.WeakKeyDictionary()
_received: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def with_version(cls: type, reduced: Any) -> Any:
    """Adds the class's version to what cloudpickle's `reducer_override` has returned for it."""
    if not _is_by_value(reduced):
        return reduced
    make, arguments, state, _, _, fill = reduced
    return make, arguments, (_received.get(cls) or _version(cls), fill, state), None, None, _fill


def _is_by_value(reduced: Any) -> bool:
    return reduced is not NotImplemented and len(reduced) == 6


def _version(cls: type) -> int:
    version, known = _defined.get(cls, (0, b""))
    digest = _Digester().digest(cls)
    if digest != known:
        version += 1
    _defined[cls] = version, digest
    return version


def _fill(cls: type, filling: tuple[int, Callable[[type, object], object], object]) -> None:
    version, fill, state = filling
    if cls not in _defined and version > _received.get(cls, 0):
        _received[cls] = version
        fill(cls, state)


class _Digester(cloudpickle.Pickler):  # type: ignore[misc]
    """This pickler computes the digest of a class's pickle, without keeping the pickle."""

    def __init__(self) -> None:
        import hashlib  # it loads OpenSSL, which most procs never need

        hashed = hashlib.sha256()
        self._hash = hashed
        file = types.SimpleNamespace(write=hashed.update)
        super().__init__(file, 5, lambda buffer: hashed.update(buffer.raw()))

    def digest(self, cls: type) -> bytes:
        self.dump(cls)
        return self._hash.digest()

    def reducer_override(self, value: Any) -> Any:
        reduced = tensors.reduce(value, []) or super().reducer_override(value)
        if isinstance(value, type) and _is_by_value(reduced):
            reduced[2][0].pop("__slotnames__", None)  # a cache that pickling an instance adds
        return reduced
