"""32 real hosts in network namespaces keep their promises on a bad network.

The controllers are in `host_scenarios.py`. MONARCH_TEST_SEEDS="7 8" tries other seeds.
"""

import os
import pickle
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent
BENCHMARKS = HERE.parents[1] / "benchmarks"
pytestmark = pytest.mark.timeout(300)

HOSTS = 32
PORT = 26600
PATIENCE_S = 30
SEEDS = os.environ.get("MONARCH_TEST_SEEDS", "1 2").split()
PACKAGES = {
    "ip": "iproute2",
    "ss": "iproute2",
    "nft": "nftables",
    "nsenter": "util-linux",
    "unshare": "util-linux",
}


def wait_until(predicate):
    """Its last value, which is false if it took too long."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := predicate()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return value


class Cluster:
    """A worker on each host. Those that a test does not kill serve the next test too."""

    def __init__(self, network, folder):
        self.network, self.folder, self.workers = network, folder, {}
        self.environment = os.environ | {"MONARCH_KEY_FILE": str(folder / "key")}
        (folder / "network").write_bytes(pickle.dumps(network))

    def start_missing_workers(self):
        missing = [host for host in self.network.hosts if host not in self.living_workers()]
        for host in missing:
            command = [sys.executable, "-m", "monarch", "worker"]
            with open(self.folder / f"{host.name}.log", "a") as log:
                self.workers[host] = host.start(
                    command, self.folder, env=self.environment, stdout=log, stderr=log
                )
        for host in missing:
            assert wait_until(host.listening_ports) == {PORT}, f"see the logs in {self.folder}"

    def living_workers(self):
        return {host: worker.pid for host, worker in self.workers.items() if worker.poll() is None}

    def leftovers(self):
        """The namespace and pid of every process in the network that is not a worker."""
        workers, found = set(self.living_workers().values()), []
        for namespace in (self.network.controller, *self.network.hosts):
            found += [(namespace.name, pid) for pid in namespace.pids() if pid not in workers]
        return found

    def run(self, *arguments, **variables):
        """The output of Python with these arguments, on the controller's machine."""
        with open(self.folder / "output", "w+") as output:
            controller = self.network.controller.start(
                [sys.executable, "-u", *map(str, arguments)],
                self.folder,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            try:
                status = controller.wait()
            finally:
                controller.kill()
                print(text := (self.folder / "output").read_text())
        assert status == 0, f"the workers' logs are in {self.folder}"
        return text

    def play(self, scenario, *arguments):
        script, network = HERE / "host_scenarios.py", self.folder / "network"
        return self.run(script, network, scenario, *arguments, PYTHONPATH=str(BENCHMARKS))


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    if absent := {name for tool, name in PACKAGES.items() if not shutil.which(tool, path=path)}:
        pytest.fail(f"these tests need the packages {', '.join(sorted(absent))}", pytrace=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        import namespaces

    with namespaces.network(HOSTS) as network:
        cluster = Cluster(network, tmp_path_factory.mktemp("cluster"))
        yield cluster
    for worker in cluster.workers.values():
        worker.wait()


@pytest.fixture
def cluster(shared_cluster):
    """Whole and without loss. The test fails if it leaves anything but workers running."""
    network = shared_cluster.network
    shared_cluster.start_missing_workers()
    try:
        yield shared_cluster
        wait_until(lambda: not shared_cluster.leftovers())
        assert not shared_cluster.leftovers()
    finally:
        network.heal()
        network.set_loss(0)
        for name in {name for name, _ in shared_cluster.leftovers()}:
            next(
                namespace
                for namespace in (network.controller, *network.hosts)
                if namespace.name == name
            ).kill()


def test_spawns_calls_output_and_stops_use_only_the_links_of_the_tree(cluster):
    output = cluster.play("links")
    assert sorted(map(int, re.findall(r"hello from rank (\d+)", output))) == list(range(2 * HOSTS))


@pytest.mark.parametrize("seed", SEEDS)
def test_messages_arrive_once_and_in_order_at_every_survivor(cluster, seed):
    cluster.play("storm", seed)


def test_a_burst_under_packet_loss_has_no_error_and_no_death(cluster):
    cluster.play("lossy_burst")


def test_a_silent_subtree_ends_its_procs_and_is_then_reported_in_time(cluster):
    cluster.play("silent_subtree")
    assert len(cluster.living_workers()) == HOSTS


def test_a_controller_that_is_cut_off_loses_its_procs_in_time(cluster):
    cluster.play("silent_controller")
    assert len(cluster.living_workers()) == HOSTS


def test_spares_take_the_places_of_lost_hosts(cluster):
    cluster.play("spares")


def test_the_demo_trains_across_two_hosts(cluster):
    pytest.importorskip("torch")
    hosts, steps = cluster.network.hosts[:2], 60
    before = [host.bytes_sent() for host in hosts]
    workers = [f"--worker=tcp://{host.name}:{PORT}" for host in hosts]
    output = cluster.run("-m", "monarch", "demo", "--steps", steps, *workers)
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", output)]
    frequencies = float(re.search(r"against (\S+)", output)[1])
    assert losses[-1] < 0.85 * min(losses[0], frequencies)
    # A pipeline's cut is the least that any plan sends: one activation of the whole batch.
    activation_bytes = 4 * 32 * 64 * 96
    for host, sent in zip(hosts, before, strict=True):
        assert host.bytes_sent() - sent > steps * activation_bytes
    assert len(cluster.living_workers()) == HOSTS


def test_a_shutdown_leaves_nothing_running(cluster):
    cluster.play("shutdown")
    assert [worker.wait(PATIENCE_S) for worker in cluster.workers.values()] == [0] * HOSTS
