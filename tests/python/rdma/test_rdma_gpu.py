"""GPU memory in transfers, on fakes of both drivers. tests/gpu does this on real hardware."""

import sys

import cloudpickle
import fake_gpu
import fake_torch
import pytest
from fake_torch import Tensor
from hosts import PATIENCE_S
from transfers import noise, spawn_pair

from monarch.rdma import RDMABuffer, RDMATransferError

pytestmark = pytest.mark.slow

cloudpickle.register_pickle_by_value(sys.modules[__name__])

SIZE = (9 << 20) + 1  # a few pieces of staging


@pytest.fixture(scope="module")
def workers(shared_cluster):
    return shared_cluster.workers(2)


@pytest.fixture(scope="module", params=fake_gpu.VENDORS)
def driver(request, tmp_path_factory):
    return request.param, fake_gpu.build(request.param, tmp_path_factory.mktemp("driver"))


@pytest.fixture
def pair(shared_cluster, workers, driver):
    def spawn(route):
        ends = spawn_pair(hosts, route)
        for end in ends:
            end(lambda _: fake_torch.install(*driver))
        return ends

    hosts = shared_cluster.attach(workers)
    yield spawn
    hosts.stop().get(timeout=PATIENCE_S)


def make(own, on_gpu, seed, options=()):
    own.data = Tensor(noise(SIZE, seed), **dict(options)) if on_gpu else noise(SIZE, seed)


def contents(own):
    return own.data.read() if isinstance(own.data, Tensor) else own.data


def expose(own):
    return RDMABuffer(own.data)


def read_and_write(owner, user, owner_on_gpu=True, user_on_gpu=True, **options):
    """The routes that it took."""

    def swap(own, buffer):
        kept = vars(own).get("data")
        make(own, user_on_gpu, 1, {"gpu": 1})
        buffer.read_into(own.data).get()
        seen = contents(own)
        make(own, user_on_gpu, 2)
        buffer.write_from(own.data).get()
        own.data = kept
        return seen

    before = user.stats.bytes_by_route
    owner(make, owner_on_gpu, 0, options)
    assert user(swap, owner(expose)) == noise(SIZE)
    assert owner(contents) == noise(SIZE, 2)
    return [route for route, size in user.stats.bytes_by_route.items() if size != before.get(route)]


@pytest.mark.parametrize("route", ["copy", "tls", "relay", "ucx over tcp"])
def test_gpu_and_cpu_memory_mix_freely(pair, route):
    owner, user = pair(route)
    for places in [(True, True), (True, False), (False, True)]:
        assert read_and_write(owner, user, *places) == route.split()[:1]


def test_gpus_of_one_host_use_ipc_where_it_works_and_staging_where_not(pair):
    owner, user = pair("process_vm")
    assert read_and_write(owner, user) == ["gpu_ipc"]
    counters = user(lambda _: fake_torch.driver.counters())
    assert counters["ipc_opens"] == counters["ipc_closes"] > 0 == counters["pinned_bytes"]
    assert read_and_write(owner, user, shareable=False) == ["shared_memory"]
    assert read_and_write(owner, user, True, False) == ["shared_memory"]
    assert read_and_write(owner, user, False, True) == ["shared_memory"]
    user(lambda _: fake_torch.driver.set_isolated(True))
    assert read_and_write(owner, user) == ["shared_memory"]


def queue_a_write(own):
    make(own, True, 0)
    fake_torch.cuda.cuda_stream = stream = fake_torch.driver.new_stream()
    fake_torch.driver.hold(stream)
    fake_torch.driver.queue_write(own.data.data_ptr(), b"late", stream)


def finish_the_write(_):
    fake_torch.driver.release(fake_torch.cuda.cuda_stream)


def is_held_up(own):
    try:
        own.transfer.get(timeout=0.2)
    except TimeoutError:
        return True


@pytest.mark.parametrize("route", ["process_vm", "tls"])
def test_a_transfer_comes_after_what_either_end_has_queued_on_its_stream(pair, route):
    owner, user = pair(route)
    owner(queue_a_write)
    buffer = owner(expose)
    user(make, True, 1)
    user(lambda own: setattr(own, "transfer", buffer.read_into(own.data)))
    assert user(is_held_up)
    owner(finish_the_write)
    user(lambda own: own.transfer.get())
    assert user(contents).startswith(b"late")

    owner(make, True, 1)
    buffer = owner(expose)
    user(queue_a_write)
    user(lambda own: setattr(own, "transfer", buffer.write_from(own.data)))
    assert user(is_held_up)
    user(finish_the_write)
    user(lambda own: own.transfer.get())
    assert owner(contents).startswith(b"late")


@pytest.mark.parametrize("route", ["process_vm", "tls"])
def test_a_gpu_that_is_stuck_or_has_faulted_gives_an_error(pair, route):
    def read(_):
        return buffer.read_into(bytearray(SIZE), timeout=1).exception()

    owner, user = pair(route)
    owner(queue_a_write)
    buffer = owner(expose)
    assert "timed out" in str(user(read))
    owner(finish_the_write)
    owner(lambda _: fake_torch.driver.set_faulted(True))
    error = user(read)
    assert isinstance(error, RDMATransferError) and "illegal" in str(error).lower()
