import asyncio
import os
import socket
import sys
from contextlib import suppress

import cloudpickle
import pytest

from monarch.actor import Actor, endpoint
from monarch.spmd import _loopback, setup_torch_elastic_env, setup_torch_elastic_env_async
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


class Probe(Actor):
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


def read(probes, *names):
    environments = probes.environment.call().get().values()
    return [tuple(environment.get(name) for name in names) for environment in environments]


def test_ranks_follow_the_last_dimension(start):
    procs, probes = start(nodes=2, lanes=3)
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
    monkeypatch.setattr(_loopback, "identity", lambda: "the caller is elsewhere")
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
