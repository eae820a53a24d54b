"""`setup_torch_elastic_env` gives procs torchrun's variables, and a port for torch's store."""

import asyncio
import errno
import multiprocessing
import os
import pickle
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta

import cloudpickle
import pytest

from monarch._torchrun import loopback
from monarch.actor import Actor, Restart, endpoint, this_host
from monarch.spmd import setup_torch_elastic_env, setup_torch_elastic_env_async
from monarch.tools.network import AddrType, own_address

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def listening_addresses():
    addresses = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as copy:
                    listens = copy.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if listens and copy.family != socket.AF_UNIX:
                        addresses.append(copy.getsockname()[0])
    return addresses


def sum_in_a_group(number, init_method="env://"):
    import torch
    import torch.distributed as dist

    dist.init_process_group(
        "gloo",
        init_method.format(**os.environ),
        timeout=timedelta(seconds=30),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    total = torch.tensor(number)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item()


def open_store(**options):
    from torch.distributed import TCPStore

    return TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), **options)


class Probe(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def environment(self):
        return dict(os.environ)

    @endpoint
    def set_variable(self, name, value):
        os.environ[name] = value

    @endpoint
    def import_torch(self):
        __import__("torch")

    @endpoint
    def has_torch(self):
        return "torch" in sys.modules

    @endpoint
    def sum_ranks(self):
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total)
        addresses = listening_addresses()
        dist.destroy_process_group()
        return total.item(), addresses


@pytest.fixture
def start(spawn_procs):
    def start(**sizes):
        procs = spawn_procs(sizes)
        return procs, procs.spawn("probe", Probe)

    return start


@pytest.fixture(scope="module")
def with_torch():
    """Three pairs of procs and their probes, shared because torch takes seconds to import."""
    pytest.importorskip("torch")
    procs = this_host().spawn_procs({"pairs": 3, "gpus": 2}, preload=["torch"])
    yield procs, procs.spawn("probe", Probe)
    procs.stop().get()


@pytest.fixture
def new_world(with_torch):
    def new_world(size):
        procs, probes = (mesh.slice(pairs=0, gpus=slice(size)) for mesh in with_torch)
        setup_torch_elastic_env(procs)
        return probes

    return new_world


def read(probes, *names):
    environments = probes.environment.call().get().values()
    return [tuple(environment.get(name) for name in names) for environment in environments]


def port_of(probes):
    [(port,)] = set(read(probes, "MASTER_PORT"))
    return int(port)


def can_take(port):
    """Binds without SO_REUSEADDR. With it, one can bind beside the reservation, as torch does."""
    with socket.socket() as rival:
        try:
            rival.bind(("127.0.0.1", port))
            rival.listen()
        except OSError as error:
            assert error.errno == errno.EADDRINUSE
            return False
    return True


def is_given_out_as_free(port):
    """Asks for free ports as servers do, often enough to be given each of the kernel's."""
    for _ in range(60_000):
        with socket.socket() as rival:
            rival.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            rival.bind(("127.0.0.1", 0))
            if rival.getsockname()[1] == port:
                return True
    return False


@contextmanager
def never_taken(port):
    done = threading.Event()

    def keep_trying():
        while not done.is_set():
            assert not can_take(port)

    with ThreadPoolExecutor() as pool:
        trying = pool.submit(keep_trying)
        try:
            yield
        finally:
            done.set()
            trying.result()


def test_ranks_follow_the_last_dimension(start):
    procs, probes = start(nodes=2, gpus=3)
    setup_torch_elastic_env(procs, "head", 1234)
    ranks = read(probes, "RANK", "ROLE_RANK", "GROUP_RANK", "LOCAL_RANK")
    assert ["".join(each) for each in ranks] == ["0000", "1101", "2202", "3310", "4411", "5512"]
    sizes = read(probes, "WORLD_SIZE", "ROLE_WORLD_SIZE", "GROUP_WORLD_SIZE", "LOCAL_WORLD_SIZE")
    assert set(sizes) == {("6", "6", "2", "3")}
    assert set(read(probes, "ROLE_NAME", "MASTER_ADDR", "MASTER_PORT")) == {
        ("rank", "head", "1234")
    }


def test_a_slice_is_a_world_of_its_own(start):
    procs, probes = start(gpus=3)
    asyncio.run(setup_torch_elastic_env_async(procs.slice(gpus=slice(1, 3))))
    setup_torch_elastic_env(procs.slice(gpus=0))
    assert read(probes, "RANK", "WORLD_SIZE") == [("0", "1"), ("0", "2"), ("1", "2")]
    assert len(set(read(probes, "MASTER_ADDR", "MASTER_PORT")[1:])) == 1


@pytest.mark.slow
@pytest.mark.parametrize("torch_first", [False, True])
def test_a_local_group_listens_only_on_loopback_and_can_be_made_again(start, torch_first):
    pytest.importorskip("torch")
    procs, probes = start(gpus=2)
    if torch_first:
        probes.import_torch.call().get()
    setup_torch_elastic_env(procs)
    assert probes.has_torch.call().get().values() == [torch_first] * 2
    for _ in range(2):
        for total, addresses in probes.sum_ranks.call().get().values():
            assert total == 3
            assert addresses and set(addresses) <= {"127.0.0.1", "::1"}


def test_the_users_interface_stays_and_ours_goes_with_a_remote_master(start):
    procs, probes = start(gpus=1)
    probes.set_variable.call("NCCL_SOCKET_IFNAME", "mine").get()
    [(before,)] = read(probes, "GLOO_SOCKET_IFNAME")
    setup_torch_elastic_env(procs)
    assert read(probes, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") == [(before or "lo", "mine")]
    setup_torch_elastic_env(procs, "head", 1234)
    assert read(probes, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") == [(before, "mine")]


def test_procs_on_another_machine_meet_at_a_host_name(start, monkeypatch):
    procs, probes = start(gpus=1)
    monkeypatch.setattr(loopback, "interface_id", lambda: "the caller is elsewhere")
    setup_torch_elastic_env(procs)
    assert read(probes, "MASTER_ADDR") == [(socket.gethostname(),)]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"master_addr": "head"}, AssertionError),
        ({"master_port": 1234}, AssertionError),
        ({"master_addr": "", "master_port": 1234}, ValueError),
        ({"master_addr": "head", "master_port": 65536}, ValueError),
        ({"use_ipaddr": True}, TypeError),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_spawned(arguments, error):
    with pytest.raises(error, match=r"master_|use_ipaddr"):
        setup_torch_elastic_env(None, **arguments)
    with pytest.raises(error, match=r"master_|use_ipaddr"):
        asyncio.run(setup_torch_elastic_env_async(None, **arguments))


def test_an_address_must_be_of_the_right_kind_and_not_link_local(monkeypatch):
    known = {socket.AF_INET6: ["fe80::1"], socket.AF_INET: ["169.254.0.1", "127.0.0.1"]}

    def resolve(name, port, family, kind):
        return [(family, kind, 0, "", (address, 0)) for address in known[family]]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    monkeypatch.setattr("monarch.tools.network.free_port", lambda address: 1234)
    assert own_address(AddrType.Default) == "127.0.0.1"
    with pytest.raises(RuntimeError, match="no usable IPv6 address"):
        own_address(AddrType.IPv6)
    known[socket.AF_INET6].append("::1")
    assert own_address(AddrType.Default) == "::1"
    assert own_address(AddrType.IPv4) == "127.0.0.1"


@pytest.mark.slow
def test_groups_that_start_at_once_each_form_with_their_own_members(with_torch):
    meshes, groups = ([mesh.slice(pairs=n) for n in range(3)] for mesh in with_torch)

    async def set_up():
        await asyncio.gather(*map(setup_torch_elastic_env_async, meshes))

    for round_ in range(20):
        asyncio.run(set_up())
        ports = set(map(port_of, groups))
        assert len(ports) == 3
        if round_ % 2:
            assert not any(map(can_take, ports))
        sums = [group.run.call(sum_in_a_group, 10**n) for n, group in enumerate(groups)]
        assert [each.get().values() for each in sums] == [[2, 2], [20, 20], [200, 200]]


@pytest.mark.parametrize("url", ["env://", "tcp://{MASTER_ADDR}:{MASTER_PORT}?use_libuv=0"])
def test_the_port_is_never_free_before_during_or_between_groups(new_world, url):
    probes = new_world(2)
    with never_taken(port_of(probes)):
        for number in range(3):
            assert probes.run.call(sum_in_a_group, number, url).get().values() == [2 * number] * 2


def test_the_port_is_held_without_torch_and_through_its_import(start):
    pytest.importorskip("torch")
    procs, probes = start(gpus=1)
    setup_torch_elastic_env(procs)
    assert not can_take(port_of(probes)) and not probes.has_torch.call_one().get()
    assert probes.run.call_one(listening_addresses).get() == []
    assert probes.run.call_one(sum_in_a_group, 1).get() == 1
    assert not can_take(port_of(probes))


def test_the_kernel_gives_the_port_to_nobody_who_asks_for_a_free_one(start):
    procs, probes = start(gpus=1)
    setup_torch_elastic_env(procs)
    assert not is_given_out_as_free(port_of(probes))


def test_the_ways_to_start_a_child_are_left_as_they_are(start):
    def wrapped():
        starters = subprocess.Popen.__init__, os.system, os.posix_spawn, os.posix_spawnp
        return [each.__name__ for each in starters if hasattr(each, "__wrapped__")]

    procs, probes = start(gpus=1)
    setup_torch_elastic_env(procs)
    assert probes.run.call_one(wrapped).get() == []


def test_a_store_on_a_port_of_its_own_listens_only_on_loopback(new_world):
    def use_store():
        from torch.distributed import TCPStore

        store = TCPStore("127.0.0.1", 0, 1, True)
        store.set("key", "value")
        return TCPStore("127.0.0.1", store.port).get("key"), listening_addresses()

    assert new_world(1).run.call_one(use_store).get() == (b"value", ["127.0.0.1"])


def test_the_users_own_stores_get_the_port_and_no_stale_keys(new_world):
    def use_stores():
        with pytest.raises(TypeError):
            open_store(is_master=True, timeout="soon")
        store = open_store(is_master=True, multi_tenant=True)
        stale = store.check(["key"])
        store.set("key", "value")
        with pytest.raises(RuntimeError, match="EADDRINUSE"):
            open_store(is_master=True)
        tenant = open_store(is_master=True, multi_tenant=True)
        return stale, tenant.get("key"), open_store().get("key"), listening_addresses()

    probes = new_world(1)
    with never_taken(port_of(probes)):
        for _ in range(2):
            seen = probes.run.call_one(use_stores).get()
            assert seen == (False, b"value", b"value", ["127.0.0.1"])


def test_a_store_under_another_name_is_reached_by_that_name_and_at_master_addr(new_world):
    def use_store():
        from torch.distributed import TCPStore

        store = TCPStore("localhost", int(os.environ["MASTER_PORT"]), 1, True)
        store.set("key", "value")
        return open_store().get("key")

    probes = new_world(1)
    with never_taken(port_of(probes)):
        assert probes.run.call_one(use_store).get() == b"value"


# Binds as torch's store does, without the seconds that importing torch takes.
LISTEN = "import os, socket; socket.create_server(('127.0.0.1', int(os.environ['MASTER_PORT'])))"
HOST = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
dist.destroy_process_group()
"""


def exit_code_of_process(method, source):
    child = multiprocessing.get_context(method).Process(target=exec, args=(source, {}))
    child.start()
    child.join()
    return child.exitcode


def exit_code_of_fork(source):
    if (pid := os.fork()) == 0:
        try:
            exec(source, {})
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1]


def exit_code_of_posix_spawn(source):
    pid = os.posix_spawn(sys.executable, [sys.executable, "-c", source], os.environ)
    return os.waitpid(pid, 0)[1]


CHILDREN = {
    "subprocess": lambda: subprocess.call([sys.executable, "-c", HOST]),
    "fork": lambda: exit_code_of_fork(HOST),
    "spawn": lambda: exit_code_of_process("spawn", LISTEN),
    "forkserver": lambda: exit_code_of_process("forkserver", LISTEN),
    "system": lambda: pickle.loads(pickle.dumps(os.system))(f'"{sys.executable}" -c "{LISTEN}"'),
    "posix_spawn": lambda: exit_code_of_posix_spawn(LISTEN),
}


@pytest.mark.slow
@pytest.mark.parametrize("child", CHILDREN)
def test_a_child_of_rank_0_can_host_the_store(new_world, child):
    probes = new_world(1)
    assert probes.run.call_one(CHILDREN[child]).get() == 0
    assert probes.run.call_one(sum_in_a_group, 1).get() == 1


def test_the_port_stays_bound_after_a_child_has_started(start):
    procs, probes = start(gpus=1)
    setup_torch_elastic_env(procs)
    assert probes.run.call_one(subprocess.call, ["true"]).get() == 0
    assert not can_take(port_of(probes))


def test_only_the_last_port_is_held_and_never_the_users(start):
    procs, probes = start(gpus=2)
    setup_torch_elastic_env(procs.slice(gpus=1))
    first = port_of(probes.slice(gpus=1))
    setup_torch_elastic_env(procs)
    second = port_of(probes)
    assert can_take(first) and not can_take(second)
    setup_torch_elastic_env(procs)
    third = port_of(probes)
    assert can_take(second) and not can_take(third)
    setup_torch_elastic_env(procs, "127.0.0.1", third)
    assert can_take(third)


@pytest.mark.slow
def test_the_replacement_of_rank_0_holds_the_port_again(spawn_procs):
    pytest.importorskip("torch")
    restarts = queue.Queue()
    restart = Restart(on_restart=restarts.put)
    procs = spawn_procs({"gpus": 1}, preload=["torch"], restart=restart)
    setup_torch_elastic_env(procs)
    probes = procs.spawn("probe", Probe)
    port = port_of(probes)
    assert probes.run.call(sum_in_a_group, 1).get().values() == [1]
    probes.run.broadcast(os._exit, 7)
    assert restarts.get(timeout=20).crashed_ranks == [0]
    assert port_of(probes) == port and not can_take(port)
    assert probes.run.call(sum_in_a_group, 2).get().values() == [2]
