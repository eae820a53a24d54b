"""Procs on workers restart, and those of a lost host move to a spare."""

import os
import queue
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
from hosts import Probe, homes, is_alive, port_of, run_on

from monarch import testing
from monarch._torchrun import loopback
from monarch.actor import Restart, SupervisionError, current_rank, this_host
from monarch.spmd import _elastic, setup_torch_elastic_env


@pytest.fixture
def restarts():
    return queue.Queue()


def seen(probes):
    return probes.numbers.call().get(timeout=20).values()


def seen_by(probe):
    return lambda: probe.numbers.call_one().get(timeout=20)


def test_a_remote_proc_restarts_in_place_and_other_hosts_follow(cluster, restarts):
    workers = cluster.workers(2)
    probes = cluster.probes(workers, restart=Restart(on_restart=restarts.put))
    near, far = probes.slice(hosts=0), probes.slice(hosts=1)
    probes.note.call(1).get()
    assert run_on(near, seen_by(far)) == [[1]]
    with pytest.raises(SupervisionError, match="status 7"):
        far.run.call_one(os._exit, 7).get()
    assert seen(probes) == [[1], []] and homes(probes, workers) == [0, 1]
    assert restarts.get(timeout=20).crashed_ranks == [1]
    assert run_on(near, seen_by(far)) == [[]]


def test_one_death_restarts_a_mesh_together_across_hosts(cluster, restarts):
    workers = cluster.workers(2)
    restart = Restart(together=True, on_restart=restarts.put)
    probes = cluster.probes(workers, {"gpus": 2}, restart)
    for rank in (3, 0):
        probes.note.call(1).get()
        pids = run_on(probes, os.getpid)
        testing.kill(probes.flatten("rank").slice(rank=rank))
        assert restarts.get(timeout=20).crashed_ranks == [rank]
        assert seen(probes) == [[]] * 4 and not any(map(is_alive, pids))
    assert homes(probes, workers) == [0, 0, 1, 1] and restarts.empty()


@pytest.mark.slow
def test_a_lost_hosts_procs_move_to_each_spare_in_turn_and_then_stay_dead(
    cluster, restarts, faults
):
    workers = [cluster.worker(env={"NODE": str(index)}) for index in range(4)]
    restart = Restart(max_restarts=1, on_restart=restarts.put)
    hosts = cluster.attach(workers[:2], spares=workers[2:], liveness_s=3)
    assert hosts.initialized.get() and hosts.sizes == {"hosts": 2}
    probes = hosts.spawn_procs(restart=restart).spawn("probes", Probe)
    near, far = probes.slice(hosts=0), probes.slice(hosts=1)
    probes.note.call(1).get()
    assert run_on(near, seen_by(far)) == [[1]]
    for lost in (1, 2):
        workers[lost].kill()
        failure = restarts.get(timeout=20)
        assert failure.crashed_ranks == [1] and workers[lost].address in failure.report()
        assert seen(probes) == [[1], []] and homes(probes, workers) == [0, lost + 1]
        assert run_on(probes, lambda: (current_rank().rank, os.environ["NODE"])) == [
            (0, "0"),
            (1, str(lost + 1)),
        ]
        assert run_on(far, this_host) == [hosts.slice(hosts=1)]
        assert run_on(near, seen_by(far)) == [[]] and run_on(far, seen_by(near)) == [[1]]
        far.note.call(2).get()
    assert homes(hosts.spawn_procs().spawn("later", Probe), workers) == [0, 3]
    testing.kill(far)
    assert restarts.get(timeout=20).signal == 9 and seen(far) == [[]] and faults.empty()

    workers[3].kill()
    assert {faults.get(timeout=20).mesh_name for _ in range(2)} == {"probes", "later"}
    assert workers[3].address in str(probes.numbers.call().exception(timeout=20))
    assert seen(near) == [[1]]


@pytest.mark.slow
def test_a_cut_off_hosts_mesh_restarts_together_after_its_procs_have_gone(cluster, restarts):
    workers = cluster.workers(3)
    link = cluster.relay(workers[0])
    restart = Restart(together=True, on_restart=restarts.put)
    probes = cluster.probes(
        [link, workers[1]], {"gpus": 2}, restart, spares=workers[2:], liveness_s=2
    )
    probes.note.call(1).get()
    pids = run_on(probes, os.getpid)
    link.cut()
    restarts.get(timeout=20)
    assert not any(map(is_alive, pids[:2]))
    link.heal()
    assert seen(probes) == [[]] * 4 and homes(probes, workers) == [2, 2, 1, 1]
    assert not any(map(is_alive, pids))


@pytest.mark.slow
def test_procs_without_a_restart_stay_dead_though_a_spare_is_there(cluster, faults):
    workers = cluster.workers(2)
    hosts = cluster.attach(workers[:1], spares=workers[1:], liveness_s=3)
    probe = hosts.spawn_procs().spawn("probe", Probe)
    assert hosts.initialized.get() and homes(probe, workers) == [0]
    workers[0].kill()
    assert faults.get(timeout=20).mesh_name == "probe"
    assert homes(hosts.spawn_procs().spawn("later", Probe), workers) == [1]
    assert isinstance(probe.numbers.call().exception(timeout=20), SupervisionError)
    hosts.shutdown().get()
    assert workers[1].wait() == 0


@pytest.mark.slow
def test_a_spare_that_has_died_is_passed_over(cluster, restarts):
    workers = cluster.workers(3)
    restart = Restart(on_restart=restarts.put)
    probe = cluster.probes(workers[:1], restart=restart, spares=workers[1:], liveness_s=3)
    workers[1].kill()
    workers[0].kill()
    assert restarts.get(timeout=20).crashed_ranks == [0]
    while probe.numbers.call().exception(timeout=20):  # it may have been sent to the dead spare
        restarts.get(timeout=20)
    assert homes(probe, workers) == [2]


@pytest.mark.slow
def test_a_tunnel_that_is_down_for_a_while_costs_no_host(cluster, restarts):
    workers = cluster.workers(2)
    tunnel = cluster.relay(workers[0])
    restart = Restart(on_restart=restarts.put)
    probe = cluster.probes([tunnel], restart=restart, spares=workers[1:], liveness_s=6)
    tunnel.close()  # its port now refuses connections
    noted = probe.note.call_one(1)
    with pytest.raises(TimeoutError):
        noted.get(timeout=2)
    cluster.relay(workers[0], port=port_of(tunnel.address))
    noted.get(timeout=20)
    assert seen(probe) == [[1]] and homes(probe, workers) == [0] and restarts.empty()


def hold_a_socket(path):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        threading.Event().wait()


def fail_when_it_closes(path):
    with socket.socket(socket.AF_UNIX) as peer:
        while peer.connect_ex(path) != 0:
            time.sleep(0.01)
        Path(path + ".joined").touch()
        peer.recv(1)
    raise ConnectionError("the peer has gone")


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_ranks_that_fail_because_a_host_is_lost_restart_with_it(
    cluster, restarts, faults, wait_until, tmp_path, ending
):
    workers = cluster.workers(3)
    restart = Restart(together=True, on_restart=restarts.put)
    probes = cluster.probes(workers[:2], restart=restart, spares=workers[2:], liveness_s=4)
    path = str(tmp_path / "s")
    probes.slice(hosts=0).run.broadcast(hold_a_socket, path)
    probes.slice(hosts=1).run.broadcast(fail_when_it_closes, path)
    wait_until(Path(path + ".joined").exists)
    waiting = probes.numbers.call()
    workers[0].process.send_signal(ending)
    assert workers[0].address in str(waiting.exception(timeout=20))
    assert restarts.get(timeout=20).crashed_ranks == [0]
    assert seen(probes) == [[], []] and homes(probes, workers) == [2, 1] and faults.empty()


@pytest.mark.slow
def test_replacements_find_a_rank_0_that_has_moved(cluster, restarts):
    workers = cluster.workers(3)
    hosts = cluster.attach(workers[:2], spares=workers[2:], liveness_s=2)

    def take_an_address_of_its_own():
        number = int(Path.cwd().name.removeprefix("worker"))
        _elastic.master_address = lambda *_, **__: f"127.0.1.{number + 1}"
        loopback.interface_id = lambda: str(number)

    restart = Restart(together=True, on_restart=restarts.put)
    procs = hosts.spawn_procs(bootstrap=take_an_address_of_its_own, restart=restart)
    setup_torch_elastic_env(procs)
    probes = procs.spawn("probes", Probe)
    assert run_on(probes, os.getenv, "MASTER_ADDR") == ["127.0.1.1"] * 2
    workers[0].kill()
    restarts.get(timeout=20)
    assert run_on(probes, os.getenv, "MASTER_ADDR") == ["127.0.1.3"] * 2
