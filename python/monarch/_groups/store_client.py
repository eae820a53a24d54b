"""This module has the client of a `StoreActor`, in the form of a store for `torch.distributed`."""

from torch.distributed.distributed_c10d import Store

from monarch._groups.store_actor import SharedValue, StoreActor, store_answer
from monarch.actor import Channel

# A reader passes a shared value on to at most so many others.
_FAN_OUT = 8
# If a shared value takes longer, a reader before this one may have died, and the store is asked.
_SHARING_TIMEOUT_S = 1


class ActorStore(Store):
    """An `ActorStore` is one scope of a `StoreActor`, with `prefix` before each key.

    Any thread may use it. Its waits have no time-out: they raise `ScopeClosed` when the scope is
    closed. Torch's C++, such as a `PrefixStore`, does not keep this object alive, so its user must.
    """

    #: Groups choose their network by the address of their store, and this one favours none.
    host = "127.0.0.1"
    #: Tells groups that a `wait` before a `get` would only move the value twice.
    has_timeouts = False

    def __init__(self, actor: StoreActor, scope: int, prefix: str = "") -> None:
        super().__init__()
        self._actor = actor
        self._scope = scope
        self._prefix = prefix

    def set(self, key: str, value: str | bytes) -> None:
        store_answer(self._actor.set_key.call_one(self._scope, self._prefix + key, _encoded(value)))

    def get(self, key: str) -> bytes:
        port, receiver = Channel[SharedValue].open(once=True)
        port.return_undeliverable = False
        shared = store_answer(
            self._actor.get_shared.call_one(self._scope, self._prefix + key, port)
        )
        try:
            value, readers = shared or receiver.recv().get(timeout=_SHARING_TIMEOUT_S)
        except TimeoutError:
            return self.multi_get([key])[0]
        for branch in range(min(_FAN_OUT, len(readers))):
            first, *rest = readers[branch::_FAN_OUT]
            first.send((value, rest))
        return value

    def multi_get(self, keys: list[str]) -> list[bytes]:
        return store_answer(self._actor.get_keys.call_one(self._scope, self._prefixed(keys)))

    def wait(self, keys: list[str], timeout: object = None) -> None:
        self.multi_get(keys)

    def add(self, key: str, value: int) -> int:
        return store_answer(self._actor.add_to_key.call_one(self._scope, self._prefix + key, value))

    def compare_set(self, key: str, expected: str | bytes, wanted: str | bytes) -> bytes:
        return store_answer(
            self._actor.compare_set_key.call_one(
                self._scope, self._prefix + key, _encoded(expected), _encoded(wanted)
            )
        )

    def check(self, keys: list[str]) -> bool:
        return store_answer(self._actor.has_keys.call_one(self._scope, self._prefixed(keys)))

    def delete_key(self, key: str) -> bool:
        return store_answer(self._actor.delete_key.call_one(self._scope, self._prefix + key))

    def _prefixed(self, keys: list[str]) -> list[str]:
        return [self._prefix + key for key in keys]


def _encoded(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
