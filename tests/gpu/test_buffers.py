"""GPU memory in one-sided transfers. One GPU is enough."""

import sys

import cloudpickle
import pytest
import torch

from monarch import rdma
from monarch.actor import Actor, endpoint, hosts_from_config

cloudpickle.register_pickle_by_value(sys.modules[__name__])

PATIENCE_S = 100
COUNT = 10_000_001
HALF_A_SECOND = 1 << 30  # in cycles, roughly


class End(Actor):
    @endpoint
    def use_expandable_segments(self):
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")

    @endpoint
    def fill(self, device, first):
        """On a GPU, the values arrive late, and on a stream that is not the default."""
        self.data = torch.zeros(COUNT + 3, dtype=torch.int32, device=device)[3:]
        values = torch.arange(first, first + COUNT, dtype=torch.int32, device=device)
        if device != "cpu":
            torch.cuda.synchronize(device)
            torch.cuda.set_stream(torch.cuda.Stream(device))
            torch.cuda._sleep(HALF_A_SECOND)
        self.data.copy_(values)
        self.values = values
        return rdma.RDMABuffer(self.data)

    @endpoint
    def transfer(self, method, buffer):
        getattr(buffer, method)(self.data).get()
        return list(rdma.stats().bytes_by_route)

    @endpoint
    def holds(self, first):
        return torch.equal(self.data.cpu(), torch.arange(first, first + COUNT, dtype=torch.int32))


def ask(endpoint, *args):
    return endpoint.call_one(*args).get(timeout=PATIENCE_S)


@pytest.fixture(scope="module")
def hosts():
    hosts = hosts_from_config("local")
    yield hosts
    hosts.shutdown().get(timeout=PATIENCE_S)


@pytest.mark.parametrize(
    ("owner_device", "user_device", "user_host", "expandable", "route"),
    [
        ("first", "first", 0, False, "gpu_ipc"),
        ("first", "last", 0, False, None),
        ("first", "first", 0, True, "shared_memory"),
        ("first", "cpu", 0, False, "shared_memory"),
        ("cpu", "first", 0, False, "shared_memory"),
        ("first", "last", 1, False, None),
        ("first", "cpu", 1, True, None),
    ],
)
def test_transfers_are_right_and_in_order_with_streams(
    hosts, owner_device, user_device, user_host, expandable, route
):
    devices = {"cpu": "cpu", "first": "cuda:0", "last": f"cuda:{torch.cuda.device_count() - 1}"}
    procs = [hosts.slice(hosts=host).spawn_procs(preload=["torch"]) for host in (0, user_host)]
    owner, user = (each.spawn("end", End) for each in procs)
    if expandable:
        ask(owner.use_expandable_segments)
    ask(user.fill, devices[user_device], 1)
    buffer = ask(owner.fill, devices[owner_device], 2)
    ask(user.transfer, "read_into", buffer)
    assert ask(user.holds, 2)
    ask(user.fill, devices[user_device], 3)
    routes = ask(user.transfer, "write_from", buffer)
    assert ask(owner.holds, 3)
    assert route is None or routes == [route]
    for each in procs:
        each.stop().get(timeout=PATIENCE_S)
