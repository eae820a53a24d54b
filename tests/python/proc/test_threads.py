"""The procs of a mesh share their host's cores, unless the user has set a number of threads."""

import os

import pytest
from hosts import Probe, run_on

CORES = sorted(os.sched_getaffinity(0))


@pytest.fixture(autouse=True)
def no_number(monkeypatch):
    for name in "OMP_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)


def setting(procs):
    return run_on(procs.spawn("probes", Probe), os.getenv, "OMP_NUM_THREADS")


def share(count):
    return max(len(CORES) // count, 1)


@pytest.mark.slow
@pytest.mark.parametrize("preload", [[], ["torch"]])
def test_torch_uses_the_procs_share(spawn_procs, preload):
    probes = spawn_procs({"gpus": 2}, preload=preload).spawn("probes", Probe)
    assert run_on(probes, lambda: __import__("torch").get_num_threads()) == [share(2)] * 2


def test_a_proc_that_is_alone_is_left_as_it_is(spawn_procs):
    for preload in [], ["json"]:
        assert setting(spawn_procs({"gpus": 3}, preload=preload)) == [str(share(3))] * 3
        assert setting(spawn_procs(preload=preload)) == [None]


def test_the_users_number_wins(spawn_procs, monkeypatch):
    procs = spawn_procs({"gpus": 2}, lambda: os.environ.update(OMP_NUM_THREADS="5"))
    assert setting(procs) == ["5", "5"]
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert setting(spawn_procs({"gpus": 2}, preload=["json"])) == ["7", "7"]


@pytest.mark.skipif(len(CORES) < 2, reason="it needs two cores")
def test_bound_procs_share_only_with_those_on_the_same_cores(spawn_procs):
    both, one = {"cpus": f"{CORES[0]},{CORES[1]}"}, {"cpus": str(CORES[0])}
    assert setting(spawn_procs({"gpus": 3}, proc_bind=[both, one, both])) == ["1", None, "1"]


def test_a_worker_shares_its_own_cores_and_a_share_is_not_inherited(cluster):
    def in_a_child():
        from monarch.actor import this_host

        child = this_host().spawn_procs().spawn("child", Probe)
        return os.getenv("OMP_NUM_THREADS"), run_on(child, os.getenv, "OMP_NUM_THREADS")

    worker = cluster.worker(preexec_fn=lambda: os.sched_setaffinity(0, CORES[:2]))
    assert run_on(cluster.probes([worker], {"gpus": 2}), in_a_child) == [("1", [None])] * 2
