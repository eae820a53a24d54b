"""Every route of a one-sided transfer keeps the same promises."""

import ctypes
import logging
import os
import signal
import sys
import time
import warnings

import cloudpickle
import pytest
from hosts import PATIENCE_S, SLACK_S, listeners, peers, status, wait_for_file
from transfers import noise, spawn_end, spawn_pair

from monarch import rdma
from monarch.actor import ActorError, Restart
from monarch.config import configure
from monarch.rdma import RDMAAction, RDMABuffer

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20
ROUTES = ["copy", "process_vm", "shared_memory", "tls", "relay", "ucx over tcp", "ucx over cma"]
every_route = pytest.mark.parametrize("route", ROUTES)
between_procs = pytest.mark.parametrize("route", ROUTES[1:])


@pytest.fixture(scope="module")
def workers(shared_cluster):
    return shared_cluster.workers(2)


@pytest.fixture
def hosts(shared_cluster, workers):
    hosts = shared_cluster.attach(workers)
    yield hosts
    hosts.stop().get(timeout=PATIENCE_S)


def refused(words):
    return pytest.raises(ActorError, match=f"RDMATransferError: .*{words}")


def freeze(pid, wait_until):
    os.kill(pid, signal.SIGSTOP)
    wait_until(
        lambda: all(status(task, "State") == "T" for task in os.listdir(f"/proc/{pid}/task"))
    )


def start_logging(own, level=logging.DEBUG):
    own.lines = []
    handler = logging.Handler()
    handler.emit = lambda record: own.lines.append(record.getMessage())
    logging.getLogger("monarch.rdma").addHandler(handler)
    logging.getLogger("monarch.rdma").setLevel(level)


@pytest.mark.slow
@every_route
def test_reads_and_writes_move_the_right_bytes_by_the_route_that_is_reported(hosts, route):
    owner, user = spawn_pair(hosts, route)
    user(start_logging)
    moved = 0
    for size in (1, 4099, 37 * MIB + 1):
        buffer = owner.expose(size)
        assert user.read(buffer) == noise(size)
        user.write(buffer, noise(size, 1))
        assert owner.data == noise(size, 1)
        moved += 2 * size
    assert user.stats.bytes_by_route == {route.split()[0]: moved}
    if route.startswith("ucx"):
        assert f"{route.split()[-1]}/" in user(lambda own: own.lines[-1])
    elif route != "tls":
        assert listeners(user.pid) == [] and (route == "relay" or listeners(owner.pid) == [])


@pytest.mark.slow
@every_route
def test_offsets_reach_a_part_and_leave_the_rest(hosts, route):
    owner, user = spawn_pair(hosts, route)
    buffer, wanted = owner.expose(MIB), noise(MIB)
    assert user.read(buffer, 1001, offset=77) == wanted[77:1078]
    assert user.read(buffer, 0, offset=MIB) == b""
    assert user.read(buffer, MIB + 3) == wanted + bytes(3)
    user.write(buffer, b"head")
    user.write(buffer, b"tail", offset=MIB - 4)
    assert owner.data == b"head" + wanted[4:-4] + b"tail"


@pytest.mark.slow
@every_route
def test_an_action_moves_many_buffers_and_can_be_submitted_again(hosts, route):
    def expose(own):
        own.data = [noise(1 + 7 * n, n) for n in range(600)]
        return [RDMABuffer(each) for each in own.data]

    def shift(own, buffers):
        if not hasattr(own, "action"):
            own.copies, own.action = [bytearray(each.size()) for each in buffers], RDMAAction()
            for copy, buffer in zip(own.copies[::2], buffers[::2], strict=True):
                own.action.read_remote(copy, buffer)
            for copy, buffer in zip(own.copies[1::2], buffers[1::2], strict=True):
                own.action.write_remote(buffer, copy)
        own.action.submit().get()
        return own.copies

    owner, user = spawn_pair(hosts, route)
    buffers = owner(expose)
    wanted = [bytes(1 + 7 * n) if n % 2 else noise(1 + 7 * n, n) for n in range(600)]
    assert user(shift, buffers) == wanted == owner.data
    owner(lambda own: own.data[0].__setitem__(0, 42))
    assert user(shift, buffers)[0] == bytes([42])


@pytest.mark.slow
@between_procs
def test_a_transfer_completes_while_the_owner_holds_the_gil(hosts, route, tmp_path):
    def hold_the_gil(_, fifo):
        libc = ctypes.PyDLL(None)
        libc.read(libc.open(bytes(fifo), os.O_RDONLY), ctypes.create_string_buffer(1), 1)

    owner, user = spawn_pair(hosts, route)
    buffer = owner.expose(5 * MIB)
    os.mkfifo(fifo := tmp_path / "fifo")
    holding = owner.start(hold_the_gil, fifo)
    with open(fifo, "w"):
        assert user.read(buffer) == noise(5 * MIB)
        user.write(buffer, b"written")
        assert not holding.done()
    assert owner.data.startswith(b"written")


@pytest.mark.slow
@every_route
def test_a_dropped_buffer_gives_errors_and_is_never_touched_again(hosts, route):
    owner, user = spawn_pair(hosts, route)
    buffer = owner.expose(MIB)
    user.read(buffer)
    buffer.drop().get(timeout=PATIENCE_S)
    assert owner.stats.registered_bytes == 0
    again = owner(lambda own: RDMABuffer(own.data))
    with refused("dropped"):
        user.read(buffer)
    with refused("dropped"):
        user.write(buffer, bytes(MIB))
    assert user.read(again) == noise(MIB)
    buffer.drop().get(timeout=PATIENCE_S)


@pytest.mark.slow
@between_procs
def test_nothing_is_written_once_a_drop_is_done(hosts, route):
    def write_until_refused(_, buffer):
        ones = b"\1" * buffer.size()
        while True:
            buffer.write_from(ones).get()

    def drop_and_clear(own, buffer):
        while own.data[:8] != b"\1" * 8:
            time.sleep(0.001)
        buffer.drop().get()
        own.data[:] = bytes(len(own.data))

    owner, user = spawn_pair(hosts, route)
    buffer = owner.expose(40 * MIB)
    writing = user.start(write_until_refused, buffer)
    owner(drop_and_clear, buffer)
    with refused("dropped"):
        writing.get(timeout=PATIENCE_S)
    assert owner(lambda own: own.data.count(0)) == 40 * MIB


@pytest.mark.slow
@between_procs
def test_an_owner_that_dies_in_a_transfer_gives_an_error_at_once(hosts, route, tmp_path, faults):
    def read_until_refused(_, buffer):
        data = bytearray(buffer.size())
        while True:
            buffer.read_into(data).get()
            (tmp_path / "reading").touch()

    owner, user = spawn_pair(hosts, route)
    buffer = owner.expose(20 * MIB)
    reading = user.start(read_until_refused, buffer)
    wait_for_file(tmp_path / "reading")
    os.kill(owner.pid, signal.SIGKILL)
    with refused("owner is gone(.|\n)*SIGKILL"):
        reading.get(timeout=1 + SLACK_S)
    with refused("owner is gone"):
        user.read(buffer)
    faults.get(timeout=PATIENCE_S)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["process_vm", "tls"])
def test_a_local_tensor_that_moves_while_it_waits_is_an_error(hosts, route, wait_until):
    def move(own, buffer):
        import torch

        own.future = buffer.read_into(data := torch.zeros(buffer.size(), dtype=torch.uint8))
        data.resize_(4 * len(data))

    owner, user = spawn_pair(hosts, route)
    buffer = owner.expose(40 * MIB)
    user.read(buffer, 1, offset=0)
    freeze(owner.pid, wait_until)
    try:
        user(move, buffer)
    finally:
        os.kill(owner.pid, signal.SIGCONT)
    with refused("the local tensor's storage was resized or moved"):
        user(lambda own: own.future.get())


@pytest.mark.slow
@between_procs
def test_after_a_time_out_nothing_more_is_written_at_either_end(hosts, route, wait_until):
    def time_out(own, buffer):
        own.data = bytearray(MIB)
        futures = [
            buffer.read_into(own.data, timeout=1),
            buffer.write_from(bytes(buffer.size()), timeout=1),
        ]
        return [str(future.exception()) for future in futures]

    owner, user = spawn_pair(hosts, route)
    buffer = owner.expose(MIB)
    user.read(buffer)
    freeze(owner.pid, wait_until)
    try:
        errors = user.start(time_out, buffer).get(timeout=1 + SLACK_S)
    finally:
        os.kill(owner.pid, signal.SIGCONT)
    assert all("timed out after 1 s" in error for error in errors), errors
    assert user.read(buffer) == noise(MIB)
    assert user.data == bytes(MIB)


def test_a_restarted_owner_refuses_the_handles_of_its_predecessor(hosts, wait_until):
    owner, user = spawn_end(hosts, restart=Restart()), spawn_end(hosts)
    buffer = owner.expose(MIB)
    user.read(buffer)
    os.kill(owner.pid, signal.SIGKILL)
    wait_until(lambda: owner.start(lambda _: None).exception(timeout=PATIENCE_S) is None)
    with refused(""):
        user.read(buffer)
    fresh = owner.expose(MIB, seed=1)
    with refused("restarted|gone"):
        user.read(buffer)
    assert user.read(fresh) == noise(MIB, 1)


def test_a_user_that_dies_in_a_transfer_does_not_keep_the_buffer(hosts, faults):
    def read_and_die(_, buffer):
        buffer.read_into(bytearray(buffer.size()))
        time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)

    owner, user = spawn_pair(hosts, "tls")
    buffer = owner.expose(100 * MIB)
    user.start(read_and_die, buffer).exception(timeout=PATIENCE_S)
    buffer.drop().get(timeout=SLACK_S)
    assert owner.stats.registered_bytes == 0
    faults.get(timeout=PATIENCE_S)


@pytest.mark.slow
@pytest.mark.parametrize("route", ["process_vm", "tls"])
def test_a_buffer_may_be_larger_than_4_gib(hosts, route):
    size, marks = (4 << 30) + 5, [0, (2 << 30) - 1, 2 << 30, 4 << 30]

    def expose(own):
        import mmap

        own.data = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        for number, mark in enumerate(marks, 1):
            own.data[mark] = number
        return RDMABuffer(own.data)

    def read_marks(_, buffer):
        import mmap

        start = marks[1]
        data = mmap.mmap(-1, size - start, mmap.MAP_PRIVATE)
        buffer.read_into(data, offset=start).get()
        return [data[mark - start] for mark in marks[1:]]

    owner, user = spawn_pair(hosts, route)
    assert user(read_marks, owner(expose)) == [2, 3, 4]


@pytest.mark.slow
def test_bulk_data_takes_the_data_address_and_the_log_says_so(cluster):
    first = cluster.worker("tcp://127.0.0.2:0", "--data-address", "127.0.0.3")
    second = cluster.worker("tcp://127.0.0.4:0", "--data-address", "127.0.0.5")
    owner, user = spawn_pair(cluster.attach([first, second]), "tls")
    user(start_logging, logging.INFO)
    assert user.read(owner.expose(64_000_000)) == noise(64_000_000)
    user.read(owner.expose(2 * MIB))  # which is no news
    [(address, port)] = listeners(owner.pid)
    assert address == "127.0.0.3"
    assert len(peers(user.pid)) > 1 and set(peers(user.pid)) == {(address, port)}
    assert {host for host, _ in peers(owner.pid)} == {"127.0.0.5"}
    [line] = user(lambda own: own.lines)
    assert f"read 64000000 bytes by tls (tcp://{address}:{port}) at " in line
    assert float(line.split()[-2]) > 0 and line.endswith(" GB/s")


def test_a_data_address_that_the_host_lacks_is_named(hosts):
    owner, user = spawn_pair(hosts, "tls")
    owner(lambda _: configure(data_address="no-such-nic"))
    with refused("no-such-nic"):
        user.read(owner.expose(1))


@pytest.fixture(params=["no device", "a device that fails"])
def hardware(request, tmp_path):
    """The environment of a host that has it."""
    devices = tmp_path / "sys/class/infiniband"
    devices.mkdir(parents=True)
    if request.param != "no device":
        (devices / "mlx5_0").mkdir()
    return {"SYSFS_PATH": str(tmp_path / "sys"), "UCX_NET_DEVICES": "lo"}


@pytest.mark.slow
def test_without_rdma_every_pair_falls_back_with_one_notice(cluster, hardware):
    def expose_twice(own):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            own.data = noise(MIB)
            buffers = [RDMABuffer(own.data) for _ in range(2)]
        return buffers[0], [(each.category, str(each.message)) for each in caught]

    hosts = cluster.attach(cluster.workers(2, env=hardware))
    owner = spawn_end(hosts)
    buffer, [(category, notice)] = owner(expose_twice)
    has_device = bool(os.listdir(f"{hardware['SYSFS_PATH']}/class/infiniband"))
    assert category is rdma.RDMATcpFallbackWarning and "fall back to TLS over TCP" in notice
    assert ("cannot be used" if has_device else "no RDMA device") in notice
    assert owner(lambda _: (rdma.is_ibverbs_available(), buffer.backend)) == (has_device, "tcp")
    for seed, user in enumerate([owner, spawn_end(hosts), spawn_end(hosts, 1)]):
        assert user.read(buffer) == noise(MIB, seed)
        user.write(buffer, noise(MIB, seed + 1))
    buffer.read_into(seen := bytearray(MIB)).get(timeout=PATIENCE_S)
    buffer.write_from(noise(MIB, 9)).get(timeout=PATIENCE_S)
    assert seen == noise(MIB, 3) and owner.data == noise(MIB, 9)


def test_a_fallback_that_is_forbidden_is_an_immediate_error(cluster, hardware):
    hosts = cluster.attach(cluster.workers(2, env=hardware))
    owner, user = spawn_pair(hosts, "tls")
    buffer = owner.expose(1)
    user(lambda _: configure(rdma_allow_tcp_fallback=False))
    assert user(lambda _: rdma.get_rdma_backend()) == "none"
    for attempt in (lambda _: RDMABuffer(bytearray(1)), lambda _: buffer.read_into(bytearray(1))):
        with pytest.raises(ActorError, match=r"RuntimeError: .*rdma_allow_tcp_fallback is off"):
            user(attempt)


@pytest.mark.slow
@pytest.mark.parametrize("awaited", [True, False])
def test_publishing_and_dropping_weights_leaks_nothing(hosts, awaited, wait_until):
    def publish(_):
        return RDMABuffer(bytearray(b"\1") * 16_000_000)

    def fetch(own, buffer):
        buffer.read_into(own.data).get()
        dropping = buffer.drop()
        if awaited:
            dropping.get()

    def resident_kib_after(updates):
        for _ in range(updates):
            user(fetch, owner(publish))
        wait_until(lambda: owner.stats.registered_bytes == 0)
        return [int(status(end.pid, "VmRSS")) for end in (owner, user)]

    owner, user = spawn_pair(hosts, "process_vm")
    user(lambda own: setattr(own, "data", bytearray(16_000_000)))
    kept = owner(publish)
    assert (owner.stats.registered_buffers, owner.stats.registered_bytes) == (1, 16_000_000)
    user(fetch, kept)
    for before, after in zip(resident_kib_after(10), resident_kib_after(290), strict=True):
        assert after - before < 3 * 16_000
