"""One scope of a board, as a store for torch."""

from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import Store


def _encoded(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


class ActorStore(Store):
    """`board(method, *arguments)` calls a `Board`. Waits end when the scope is closed."""

    host = "127.0.0.1"  # it favours no network

    def __init__(self, board: Callable[..., Any], scope: int) -> None:
        super().__init__()
        self._call, self._scope = board, scope

    def _board(self, method: str, *arguments: Any) -> Any:
        return self._call(method, self._scope, *arguments)

    def set(self, key: str, value: str | bytes) -> None:
        self._board("set", key, _encoded(value))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return list(self._board("get", keys))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        self._board("get", keys)

    def add(self, key: str, value: int) -> int:
        return int(self._board("add", key, value))

    def compare_set(self, key: str, expected: str | bytes, wanted: str | bytes) -> bytes:
        return bytes(self._board("compare_set", key, _encoded(expected), _encoded(wanted)))

    def check(self, keys: list[str]) -> bool:
        return bool(self._board("has", keys))

    def delete_key(self, key: str) -> bool:
        return bool(self._board("delete", key))
