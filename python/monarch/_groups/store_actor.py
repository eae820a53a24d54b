"""This module has the server of the key-value store through which ranks form process groups.

It is an actor, so unlike a `TCPStore` it needs no port. It does not import torch, which the process
that serves it may do without. `ActorStore` is its client.
"""

import asyncio
from typing import Any, TypeVar

from monarch.actor import Actor, Future, Port, SupervisionError, concurrent_endpoint, endpoint

_T = TypeVar("_T")

#: Ends the message of every `ScopeClosed`, and so identifies one whose type torch's C++ has erased.
SCOPE_CLOSED_MARKER = "that was needed has gone"
# If a value's waiting readers would together take more than this, they pass it on among themselves.
_SHARED_BYTES_MIN = 256 << 10

#: A value, and the readers to whom its receiver must pass it on.
SharedValue = tuple[bytes, list[Port[Any]]]


class ScopeClosed(RuntimeError):
    """The keys that a rank needs will never come, because their scope was closed."""


class StoreActor(Actor):
    """This actor keeps values by key, in numbered scopes that are independent of each other.

    Closing a scope ends every wait in it, which frees the ranks that wait for one that has failed.
    The endpoints then return `ScopeClosed` and do not raise it, because an exception under
    `broadcast` would fail the actor. An async actor may inherit from this class to be a store too.

    `member` says in that error what has gone, such as "replica".
    """

    def __init__(self, member: str) -> None:
        self._closed_message = f"a {member} {SCOPE_CLOSED_MARKER}"
        self._scopes: dict[int, dict[str, Any]] = {}
        self._key_waiters: dict[int, dict[str, asyncio.Event]] = {}
        self._readers: dict[tuple[int, str], list[Port[SharedValue]]] = {}
        self._closed_scopes: set[int] = set()

    @endpoint
    async def set_key(self, scope: int, key: str, value: Any) -> ScopeClosed | None:
        if scope in self._closed_scopes:
            return ScopeClosed(self._closed_message)
        self._set_key(scope, key, value)
        return None

    @concurrent_endpoint
    async def get_keys(self, scope: int, keys: list[str]) -> list[Any] | ScopeClosed:
        """Waits until all of the keys are set, and returns their values."""
        return await self._wait_for_values(scope, keys)

    @concurrent_endpoint
    async def get_shared(
        self, scope: int, key: str, port: Port[SharedValue]
    ) -> SharedValue | ScopeClosed | None:
        """Waits for bytes that many may read. With None, another reader sends them to `port`.

        So a value that grows with the number of its readers leaves this actor only once.
        """
        readers = self._readers.setdefault((scope, key), [])
        readers.append(port)
        values = await self._wait_for_values(scope, [key])
        if self._readers.get((scope, key)) is readers:
            del self._readers[scope, key]
        if isinstance(values, ScopeClosed):
            return values
        if len(values[0]) * len(readers) < _SHARED_BYTES_MIN:
            return values[0], []
        return (values[0], readers[1:]) if port is readers[0] else None

    async def _wait_for_values(self, scope: int, keys: list[str]) -> list[Any] | ScopeClosed:
        values = []
        for key in keys:
            while key not in self._scopes.get(scope, ()):
                if scope in self._closed_scopes:
                    return ScopeClosed(self._closed_message)
                waiters = self._key_waiters.setdefault(scope, {})
                await waiters.setdefault(key, asyncio.Event()).wait()
            values.append(self._scopes[scope][key])
        return values

    @endpoint
    async def add_to_key(self, scope: int, key: str, amount: int) -> int | ScopeClosed:
        """Adds to a counter that starts at 0, and returns the sum."""
        if scope in self._closed_scopes:
            return ScopeClosed(self._closed_message)
        total = int(self._scopes.get(scope, {}).get(key, 0)) + amount
        self._set_key(scope, key, b"%d" % total)
        return total

    @endpoint
    async def compare_set_key(
        self, scope: int, key: str, expected: bytes, wanted: bytes
    ) -> bytes | ScopeClosed:
        """Does what torch's `Store.compare_set` does, for which a missing key is empty."""
        if scope in self._closed_scopes:
            return ScopeClosed(self._closed_message)
        values: dict[str, bytes] = self._scopes.setdefault(scope, {})
        if values.get(key, b"") == expected:
            self._set_key(scope, key, wanted)
        return values.get(key, expected)

    @endpoint
    async def has_keys(self, scope: int, keys: list[str]) -> bool:
        return all(key in self._scopes.get(scope, ()) for key in keys)

    @endpoint
    async def delete_key(self, scope: int, key: str) -> bool:
        """Returns whether the key was set."""
        return self._scopes.get(scope, {}).pop(key, None) is not None

    @endpoint
    async def close_scope(self, scope: int) -> None:
        self._close_scope(scope)

    def _close_scope(self, scope: int) -> None:
        self._closed_scopes.add(scope)
        self._scopes.pop(scope, None)
        for waiter in self._key_waiters.pop(scope, {}).values():
            waiter.set()

    def _set_key(self, scope: int, key: str, value: Any) -> None:
        self._scopes.setdefault(scope, {})[key] = value
        if waiter := self._key_waiters.get(scope, {}).pop(key, None):
            waiter.set()


def store_answer(call: Future[_T | ScopeClosed]) -> _T:
    """Waits for a call of a `StoreActor`. Raises `ScopeClosed`, also if the actor has gone."""
    try:
        answer = call.get()
    except SupervisionError as error:
        raise ScopeClosed(f"a store {SCOPE_CLOSED_MARKER}") from error
    if isinstance(answer, ScopeClosed):
        raise answer
    return answer
