"""What `monarch.rdma` accepts, refuses and keeps alive."""

import array
import asyncio
import gc
import os
import pickle
import signal
import weakref

import numpy as np
import pytest
import torch
from hosts import PATIENCE_S, PREAMBLE
from transfers import End, Holder, noise

from monarch import rdma
from monarch.actor import Actor, endpoint
from monarch.rdma import RDMAAction, RDMABuffer, RDMATransferError

pytestmark = pytest.mark.filterwarnings("ignore::monarch.rdma.RDMATcpFallbackWarning")


@pytest.fixture
def other(spawn_procs):
    return End(spawn_procs().spawn("holder", Holder))


@pytest.fixture
def expose():
    buffers = []
    yield lambda data: buffers.append(RDMABuffer(data)) or buffers[-1]
    for buffer in buffers:
        buffer.drop().get(timeout=PATIENCE_S)


def raw(data):
    if isinstance(data, torch.Tensor):
        data = data.detach().reshape(-1).view(torch.uint8).numpy()
    return bytes(data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.rand(3, 4, 5),
        lambda: torch.rand(10).bfloat16()[3:7],
        lambda: torch.tensor(1.5),
        lambda: torch.nn.Parameter(torch.rand(4)),
        lambda: np.random.rand(3, 4),
        lambda: np.zeros(3, [("Offset", "i4"), ("b", "f8")]),
        lambda: memoryview(noise(100))[10:20],
        lambda: array.array("i", range(5)),
    ],
)
def test_any_contiguous_memory_is_shared_without_a_copy(make, expose, other):
    buffer = expose(data := make())
    assert buffer.size() == len(raw(data))
    assert other.read(buffer) == raw(data)
    other.write(buffer, noise(buffer.size(), 5))
    assert raw(data) == noise(buffer.size(), 5)
    other.expose(buffer.size(), 6).read_into(data).get(timeout=PATIENCE_S)
    assert raw(data) == noise(buffer.size(), 6)


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(4, 4).T, "contiguous"),
        (lambda: torch.ones(4)[::2], "contiguous"),
        (lambda: torch.ones(4).to_sparse(), "dense"),
        (lambda: torch.ones(4, device="meta"), "not on meta"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(0), "empty"),
        (freed, "freed"),
        (lambda: np.ones((4, 4)).T, "contiguous"),
        (lambda: np.array([None]), "Python objects"),
        (lambda: [1, 2], "not list"),
    ],
)
def test_what_is_not_a_run_of_bytes_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        RDMABuffer(make())


def test_sizes_offsets_and_time_outs_are_checked_at_once(expose):
    buffer = expose(data := noise(10))
    for attempt in (
        lambda: buffer.read_into(bytearray(9)),
        lambda: buffer.read_into(bytearray(5), offset=6),
        lambda: buffer.read_into(bytearray(5), offset=-1),
        lambda: buffer.read_into(bytes(10)),
        lambda: buffer.write_from(bytes(11)),
        lambda: buffer.write_from(bytes(1), offset=10),
        lambda: expose(bytes(10)).write_from(bytes(1)),
        lambda: RDMAAction().read_remote(bytearray(9), buffer),
        lambda: RDMAAction().write_remote(buffer, bytes(11)),
    ):
        with pytest.raises(ValueError):
            attempt()
    with pytest.raises(TypeError):
        buffer.write_from(b"x", timeout=1.5)
    with pytest.raises(OverflowError):
        buffer.write_from(b"x", timeout=-1)
    with pytest.raises(TypeError):
        RDMAAction().read_remote(buffer, bytearray(10))
    assert data == noise(10)


def test_the_owner_checks_a_handle_that_claims_more_than_was_registered(expose, other):
    buffer = expose(memoryview(data := noise(1000))[:77])
    forged = RDMABuffer.__new__(RDMABuffer)
    state = buffer.__getstate__()
    forged.__setstate__(state[: state.rindex(77)] + bytes([99]) + state[state.rindex(77) + 1 :])
    assert forged.size() == 99
    error = other(lambda _: forged.write_from(bytes(99)).exception())
    assert "outside the buffer of 77" in str(error) and data == noise(1000)


def test_a_buffer_keeps_its_memory_until_it_is_dropped_through_any_copy(other, wait_until):
    data = np.arange(1000)
    alive, before = weakref.ref(data), rdma.stats().registered_bytes
    handle = pickle.dumps(RDMABuffer(data))
    del data
    gc.collect()
    assert len(handle) < 200
    assert rdma.stats().registered_bytes == before + 8000
    assert other.read(pickle.loads(handle)) == np.arange(1000).tobytes()
    other(lambda _: pickle.loads(handle).drop().get())
    wait_until(lambda: alive() is None)
    assert rdma.stats().registered_bytes == before


@pytest.mark.parametrize(
    "move", [lambda t: t.untyped_storage().resize_(0), lambda t: t.share_memory_()]
)
def test_a_tensor_whose_storage_has_moved_gives_an_error_and_not_freed_memory(move, expose, other):
    buffer = expose(tensor := torch.ones(1 << 20))
    move(tensor)
    error = other(lambda _: buffer.read_into(bytearray(buffer.size())).exception())
    assert isinstance(error, RDMATransferError) and "resized or moved" in str(error)


def test_a_storage_may_be_freed_in_the_middle_of_a_transfer(other):
    def keep_writing(own, buffer):
        data = bytes(buffer.size())
        while not (error := buffer.write_from(data).exception()):
            pass
        return str(error)

    for _ in range(3):
        buffer = RDMABuffer(tensor := torch.ones(64 << 20, dtype=torch.uint8))
        writing = other.start(keep_writing, buffer)
        while tensor[0] and not writing.done():
            pass
        tensor.untyped_storage().resize_(0)
        successor = torch.ones(64 << 20, dtype=torch.uint8)  # which would get the same address
        assert "resized or moved" in writing.get(timeout=PATIENCE_S) and successor.all()
        buffer.drop().get(timeout=PATIENCE_S)


def test_a_transfer_within_a_proc_may_overlap_its_buffer(expose):
    data = noise(40 << 20)
    expose(data).write_from(memoryview(data)[:-1], offset=1).get(timeout=PATIENCE_S)
    assert data[1:] == noise(40 << 20)[:-1]


def test_an_action_fails_if_any_transfer_does_and_takes_none_while_it_runs(other):
    good, bad = other.expose(10), other.expose(10)
    assert RDMAAction().submit().get(timeout=PATIENCE_S) is None
    bad.drop().get(timeout=PATIENCE_S)
    action = RDMAAction().read_remote(bytearray(10), good).read_remote(bytearray(10), bad)
    os.kill(other.pid, signal.SIGSTOP)
    try:
        running = action.submit()
        with pytest.raises(RuntimeError):
            action.read_remote(bytearray(10), good)
    finally:
        os.kill(other.pid, signal.SIGCONT)
    with pytest.raises(RDMATransferError, match="dropped"):
        running.get(timeout=PATIENCE_S)
    with pytest.raises(NotImplementedError):
        action.fetch_add()
    with pytest.raises(NotImplementedError):
        action.compare_and_swap()


def test_buffers_work_in_constructors_and_async_endpoints(spawn_procs):
    class Mirror(Actor):
        def __init__(self):
            self.data = bytearray(4)
            self.buffer = RDMABuffer(self.data)

        @endpoint
        async def copy(self, source):
            await source.read_into(self.data)
            return self.buffer

    async def round_trip(mirrors):
        source = RDMABuffer(b"echo")
        copies = (await mirrors.copy.call(source)).values()
        await source.drop()
        seen = [bytearray(4) for _ in copies]
        await asyncio.gather(*map(RDMABuffer.read_into, copies, seen))
        return seen, len({source.owner, *(each.owner for each in copies)})

    mirrors = spawn_procs({"procs": 2}).spawn("mirrors", Mirror)
    assert asyncio.run(round_trip(mirrors)) == ([b"echo"] * 2, 3)


def test_the_old_name_for_the_hardware_check_warns():
    with pytest.deprecated_call():
        assert rdma.is_rdma_available() == rdma.is_ibverbs_available()


def test_memoryviews_need_no_torch_and_a_script_may_exit_in_mid_transfer(start_job):
    job = start_job(
        PREAMBLE
        + """
        from monarch.rdma import RDMABuffer

        probe = this_host().spawn_procs().spawn("probe", Probe)
        buffer = probe.run.call_one(lambda: RDMABuffer(bytearray(b"x" * (64 << 20)))).get()
        buffer.read_into(data := bytearray(1), offset=5).get()
        print(data, "torch" in sys.modules)
        for _ in range(20):
            buffer.read_into(bytearray(buffer.size()))
        """
    )
    assert job.wait() == 0, job.stderr
    assert job.stdout == "bytearray(b'x') False\n"
    assert "Traceback" not in job.stderr
