"""What a store has to send while a group forms grows only as fast as the group."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import PrefixStore

from monarch._groups.store_actor import StoreActor
from monarch._groups.store_client import ActorStore
from monarch.actor import Channel, endpoint, this_proc
from monarch.distributed import ProcessGroupMonarch

LARGE = bytes(range(256)) * 1024


class CountingStore(StoreActor):
    def __init__(self):
        super().__init__("rank")
        self.keys_read = 0

    async def _wait_for_values(self, scope, keys):
        self.keys_read += len(keys)
        return await super()._wait_for_values(scope, keys)

    @endpoint
    async def reads(self):
        return self.keys_read


@pytest.fixture
def server():
    actor = this_proc().spawn("store", CountingStore)
    yield actor
    actor.stop().get()


def wait_for_readers(server, count):
    while server.reads.call_one().get() < count:
        time.sleep(0.01)


def test_a_group_reads_two_keys_for_each_rank(server):
    size = 12
    stores = [ActorStore(server, 0) for _ in range(size)]

    def form(rank):
        return ProcessGroupMonarch(PrefixStore("group", stores[rank]), rank, size)

    with ThreadPoolExecutor(size) as pool:
        groups = list(pool.map(form, range(size)))
        list(pool.map(ProcessGroupMonarch.shutdown, groups))
    assert server.reads.call_one().get() == 2 * size - 1


def test_a_large_value_leaves_the_store_once_and_its_readers_pass_it_on(server, monkeypatch):
    monkeypatch.setattr("monarch._groups.store_client._SHARING_TIMEOUT_S", 100)
    readers = 20
    with ThreadPoolExecutor(readers) as pool:
        first = pool.submit(ActorStore(server, 0).get, "key")
        wait_for_readers(server, 1)
        port, receiver = Channel.open()
        passive = server.get_shared.call_one(0, "key", port)
        wait_for_readers(server, 2)
        others = [pool.submit(ActorStore(server, 0).get, "key") for _ in range(readers - 1)]
        wait_for_readers(server, 1 + readers)
        ActorStore(server, 0).set("key", LARGE)
        assert passive.get() is None
        value, rest = receiver.recv().get()
        assert value == LARGE and len(rest) == 2
        for each in rest:
            each.send((value, []))
        assert all(each.result() == LARGE for each in [first, *others])
    assert server.reads.call_one().get() == 1 + readers


def test_a_reader_gets_the_value_though_the_one_before_it_has_died(server):
    port, _ = Channel.open()
    server.get_shared.call_one(0, "key", port)
    wait_for_readers(server, 1)
    with ThreadPoolExecutor(1) as pool:
        value = pool.submit(ActorStore(server, 0).get, "key")
        wait_for_readers(server, 2)
        ActorStore(server, 0).set("key", LARGE)
        assert value.result() == LARGE
