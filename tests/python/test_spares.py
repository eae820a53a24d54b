"""Procs on workers restart, and those of a lost host move to a spare."""

import os
import queue

import pytest
from hosts import Probe, homes, is_alive, run_on

from monarch import testing
from monarch.actor import Restart, SupervisionError, current_rank, this_host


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
