"""A silent host is reported in time and stays out, and a busy one is never reported."""

import os
import signal
import subprocess
import sys
import time

import pytest
from hosts import PREAMBLE, SLACK_S, Probe, descendants, homes, is_alive, run_on

from monarch import testing
from monarch.actor import Actor, Channel, SupervisionError, endpoint


class Owner(Actor):
    def __init__(self, hosts, news):
        self.news = news
        self.children = hosts.spawn_procs().spawn("children", Probe)

    @endpoint
    def wait(self):
        self.children.numbers.call().get()

    def __supervise__(self, failure):
        self.news.send((failure.mesh_name, failure.crashed_ranks))
        return True


@pytest.mark.slow
def test_a_killed_worker_is_the_death_of_each_of_its_procs(cluster, faults, wait_until):
    workers = cluster.workers(2)
    probes = cluster.probes(workers, {"gpus": 2}, liveness_s=2)
    pids = run_on(probes, os.getpid)
    waiting = probes.slice(hosts=1).run.call(time.sleep, 600)
    begun = time.monotonic()
    workers[1].kill()
    error = waiting.exception(timeout=20)
    assert time.monotonic() - begun < 2 + SLACK_S
    assert isinstance(error, SupervisionError) and workers[1].address in str(error)
    assert sorted(faults.get(timeout=20).crashed_ranks for _ in range(2)) == [[2], [3]]
    wait_until(lambda: not any(map(is_alive, pids[2:])), timeout=SLACK_S)
    assert run_on(probes.slice(hosts=0), os.getpid) == pids[:2]
    assert isinstance(probes.numbers.call().exception(timeout=20), SupervisionError)


@pytest.mark.slow
def test_a_frozen_worker_is_reported_in_time_and_can_be_attached_again(cluster, faults, wait_until):
    worker = cluster.worker()
    probe = cluster.probes([worker], liveness_s=2)
    [pid] = run_on(probe, os.getpid)
    worker.freeze()
    begun = time.monotonic()
    report = faults.get(timeout=20).report()
    assert 1 < time.monotonic() - begun < 2 + SLACK_S
    assert worker.address in report and "liveness_timeout" in report
    worker.resume()
    wait_until(lambda: not is_alive(pid), timeout=10)
    assert isinstance(probe.numbers.call().exception(timeout=20), SupervisionError)
    assert homes(cluster.probes([worker]), [worker]) == [0]


@pytest.mark.slow
def test_the_procs_of_a_frozen_worker_are_gone_when_it_is_reported(cluster, faults):
    worker = cluster.worker()
    [pid] = run_on(cluster.probes([worker], liveness_s=2), os.getpid)
    worker.freeze()
    faults.get(timeout=20)
    assert not is_alive(pid)


@pytest.mark.slow
def test_a_host_that_is_cut_off_kills_its_procs_before_it_is_reported_and_cannot_return(
    cluster, faults, wait_until
):
    workers = cluster.workers(2)
    link = cluster.relay(workers[1])
    probes = cluster.probes([workers[0], link], liveness_s=3)
    near, far = probes.slice(hosts=0), probes.slice(hosts=1)
    [pid] = run_on(far, os.getpid)
    port, receiver = Channel.open()
    gate = workers[1].folder / "gate"

    def answer_too_late():
        port.send("started")
        while not gate.exists():
            time.sleep(0.005)
        port.send("stale")
        gate.unlink()
        time.sleep(600)

    call = far.run.call_one(answer_too_late)
    assert receiver.recv().get(timeout=20) == "started"
    link.cut()
    begun = time.monotonic()
    gate.touch()
    failure = faults.get(timeout=20)
    assert not is_alive(pid) and not gate.exists()
    assert time.monotonic() - begun < 3 + SLACK_S
    assert failure.crashed_ranks == [1] and link.address in failure.report()
    assert isinstance(call.exception(timeout=20), SupervisionError)

    link.heal()
    assert homes(cluster.probes([link]), workers) == [1]
    run_on(near, port.send, "fresh")
    assert receiver.recv().get(timeout=20) == "fresh"
    assert isinstance(far.numbers.call().exception(timeout=20), SupervisionError)
    wait_until(lambda: "ended the procs of a job" in workers[1].log, timeout=10)


@pytest.mark.slow
def test_an_outage_of_half_the_timeout_is_survived(cluster):
    link = cluster.relay(cluster.worker())
    probe = cluster.probes([link], liveness_s=3)
    for number, loses_the_connection in enumerate([False, True]):
        link.cut()
        call = probe.note.call_one(number)
        with pytest.raises(TimeoutError):
            call.get(timeout=1.4)
        if loses_the_connection:
            link.reset()
        link.heal()
        call.get(timeout=20)
    assert probe.numbers.call_one().get() == [0, 1]


def test_a_new_worker_at_the_same_address_does_not_pass_for_the_old_one(cluster, faults):
    old, new = cluster.workers(2)
    link = cluster.relay(old)
    probe = cluster.probes([link])
    link.redirect(new.address)
    old.kill()
    assert "restarted" in str(probe.numbers.call().exception(timeout=20))
    assert faults.get(timeout=20).crashed_ranks == [0]
    assert descendants(new.pid) == []


@pytest.mark.slow
def test_a_stop_completes_though_a_host_is_silent(cluster, faults):
    workers = cluster.workers(2)
    hosts = cluster.attach(workers, liveness_s=2)
    run_on(hosts.spawn_procs().spawn("probes", Probe), int)
    workers[1].freeze()
    hosts.shutdown().get(timeout=2 + 2 * SLACK_S)
    assert workers[0].wait() == 0


@pytest.mark.slow
def test_an_actor_is_told_of_its_lost_host_and_its_meshes_end_with_its_own(
    cluster, faults, wait_until
):
    workers = cluster.workers(3)
    hosts = cluster.attach(workers, liveness_s=3)
    port, news = Channel.open()
    others = hosts.slice(hosts=slice(1, 3))
    hosts.slice(hosts=0).spawn_procs().spawn("owner", Owner, others, port).wait.call().get()
    count = len(descendants(workers[1].pid))
    workers[2].kill()
    assert news.recv().get(timeout=20) == ("children", [1])
    assert faults.empty() and len(descendants(workers[1].pid)) == count
    workers[0].kill()
    assert faults.get(timeout=20).mesh_name == "owner"
    wait_until(lambda: len(descendants(workers[1].pid)) < count, timeout=20)


@pytest.mark.slow
def test_nobody_dies_of_load_or_a_held_gil_and_a_real_kill_is_seen_at_once(cluster, faults):
    workers = cluster.workers(3)
    probes = cluster.probes(workers, liveness_s=2)
    spin = [sys.executable, "-c", "import time\nwhile time.process_time() < 30: pass"]
    load = [subprocess.Popen(spin) for _ in range(2 * min(len(os.sched_getaffinity(0)), 4))]
    try:
        begun = time.monotonic()
        testing.hold_gil(probes.slice(hosts=0), 6)
        probes.numbers.call().get(timeout=30)
        assert time.monotonic() - begun >= 6 and faults.empty()
        testing.kill(probes.slice(hosts=1))
        assert faults.get(timeout=2).crashed_ranks == [1]
        workers[2].process.kill()
        assert faults.get(timeout=2).crashed_ranks == [2]
    finally:
        for process in load:
            process.kill()
            process.wait()


def script(address):
    return (
        PREAMBLE
        + f"""
        import time
        from monarch.config import configure

        configure(liveness_timeout="2s")
        hosts = attach_to_workers(workers=["{address}"])
        probe = hosts.spawn_procs().spawn("probe", Probe)
        print(probe.run.call_one(os.getpid).get())
        while not os.path.exists("go"):
            probe.run.call_one(time.sleep, 0.01).get()
        probe.run.call_one(int).get()
        """
    )


@pytest.mark.slow
def test_a_script_can_be_suspended_for_longer_than_the_timeout(cluster, start_job, wait_until):
    job = start_job(script(cluster.worker().address))
    pid = int(wait_until(lambda: job.stdout))
    os.killpg(job.process.pid, signal.SIGSTOP)  # an orphaned group would ignore SIGTSTP
    try:
        time.sleep(4)
        assert is_alive(pid)
    finally:
        os.killpg(job.process.pid, signal.SIGCONT)
        (job.folder / "go").touch()
    assert (job.wait(), job.stderr) == (0, "")


@pytest.mark.slow
def test_a_script_that_is_cut_off_loses_its_procs_and_fails(cluster, start_job, wait_until):
    worker = cluster.worker()
    link = cluster.relay(worker)
    job = start_job(script(link.address))
    wait_until(lambda: job.stdout)
    link.cut()
    wait_until(lambda: not descendants(worker.pid), timeout=2 + SLACK_S)
    assert job.wait() == 1 and link.address in job.stderr
