"""Values that ranks leave for each other with the supervisor. Unlike a TCPStore, it has no port."""

import asyncio
from typing import Any


class ScopeClosed(RuntimeError):
    """What was waited for will never come."""


class ScopedStore:
    def __init__(self) -> None:
        self._scopes: dict[int, dict[str, Any]] = {}
        self._waiters: dict[int, dict[str, asyncio.Event]] = {}
        self._closed: set[int] = set()

    def close(self, scope: int) -> None:
        self._closed.add(scope)
        self._scopes.pop(scope, None)
        for waiter in self._waiters.pop(scope, {}).values():
            waiter.set()

    async def set(self, scope: int, key: str, value: Any) -> None:
        self._values(scope)[key] = value
        if waiter := self._waiters.get(scope, {}).pop(key, None):
            waiter.set()

    async def get(self, scope: int, keys: list[str]) -> list[Any]:
        """Waits for all."""
        found = []
        for key in keys:
            while key not in self._values(scope):
                await self._waiters.setdefault(scope, {}).setdefault(key, asyncio.Event()).wait()
            found.append(self._values(scope)[key])
        return found

    async def add(self, scope: int, key: str, amount: int) -> int:
        total = int(self._values(scope).get(key, 0)) + amount
        await self.set(scope, key, b"%d" % total)
        return total

    async def compare_set(self, scope: int, key: str, expected: bytes, wanted: bytes) -> Any:
        if self._values(scope).get(key, b"") == expected:
            await self.set(scope, key, wanted)
        return self._values(scope).get(key, expected)

    async def has(self, scope: int, keys: list[str]) -> bool:
        return all(key in self._scopes.get(scope, ()) for key in keys)

    async def delete(self, scope: int, key: str) -> bool:
        return self._scopes.get(scope, {}).pop(key, None) is not None

    def _values(self, scope: int) -> dict[str, Any]:
        if scope in self._closed:
            raise ScopeClosed("a replica that was needed has gone")
        return self._scopes.setdefault(scope, {})
