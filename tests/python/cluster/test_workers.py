"""These tests cover a host mesh on workers: what its procs get, who may use it, and its end."""

import asyncio
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import pytest
from hosts import PREAMBLE, Probe, descendants, homes, is_alive, run_on

from monarch import testing
from monarch.actor import (
    ActorError,
    SupervisionError,
    attach_to_workers,
    current_rank,
    default_bootstrap_cmd,
    get_or_spawn_controller,
    this_host,
    this_proc,
)
from monarch.config import configured, get_global_config

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def workers(shared_cluster):
    return [shared_cluster.worker(env={"NODE": str(index)}) for index in range(3)]


@pytest.fixture
def hosts(cluster, workers):
    return cluster.attach(workers)


def start(hosts, *args, **options):
    return hosts.spawn_procs(*args, **options).spawn("probes", Probe)


def start_child():
    return start(this_host())


def test_hosts_are_in_the_order_of_the_list_and_come_before_other_dimensions(cluster, workers):
    hosts = cluster.attach(workers[::-1])
    assert hosts.initialized.get() is True and hosts.sizes == {"hosts": 3}
    probes = start(hosts, {"gpus": 2})
    assert homes(probes, workers) == [2, 2, 1, 1, 0, 0]
    assert run_on(probes, lambda: dict(current_rank())) == [
        {"hosts": host, "gpus": gpu} for host in range(3) for gpu in range(2)
    ]
    with pytest.raises(ValueError):
        hosts.spawn_procs({"hosts": 2})


def test_a_slice_of_hosts_starts_procs_only_there(hosts, workers):
    assert hosts.slice(hosts=1).initialized.get() is True
    one, ends = start(hosts.slice(hosts=1), {"hosts": 2}), start(hosts.slice(hosts=slice(0, 3, 2)))
    assert homes(one, workers) == [1, 1]
    assert homes(ends, workers) == [0, 2]
    assert run_on(ends, lambda: current_rank()["hosts"]) == [0, 1]


def test_a_worker_that_is_listed_twice_is_refused(cluster, workers):
    with pytest.raises(ValueError, match="listed 2 times"):
        cluster.attach(workers[:2], spares=workers[:1])


def test_meshes_are_equal_if_their_hosts_and_views_are(cluster, hosts, workers):
    copy = pickle.loads(pickle.dumps(hosts))
    assert copy == hosts and hash(copy) == hash(hosts)
    assert hosts.slice(hosts=1) == copy.slice(hosts=1) != hosts.slice(hosts=2)
    assert hosts != cluster.attach(workers) and hosts.slice(hosts=0) != this_host()
    assert homes(start(copy.slice(hosts=2)), workers) == [2]


def test_this_host_in_an_actor_is_its_slice_of_the_mesh(hosts, workers):
    probes = start(hosts)
    own = run_on(probes, this_host)
    assert own == [hosts.slice(hosts=index) for index in range(3)]
    assert len({*own, hosts.slice(hosts=0)}) == 3
    children = run_on(probes, start_child)
    assert [homes(child, workers) for child in children] == [[0], [1], [2]]


def test_only_the_mesh_that_was_attached_can_end_the_hosts(hosts):
    for reference in (hosts.slice(hosts=0), pickle.loads(pickle.dumps(hosts)), this_host()):
        for end in (reference.stop, reference.shutdown):
            with pytest.raises(RuntimeError, match="only the mesh"):
                end()
    with pytest.raises(ActorError, match="only the controller"):
        run_on(start(hosts.slice(hosts=0)), lambda: attach_to_workers(workers=["ipc://@unused"]))


def test_a_stop_ends_this_meshs_procs_and_no_others(cluster, hosts, workers):
    ours, theirs = start(hosts), cluster.probes(workers[:1])
    pids = run_on(ours, os.getpid)
    hosts.stop().get()
    assert not any(map(is_alive, pids))
    assert isinstance(ours.numbers.call().exception(), SupervisionError)
    with pytest.raises(RuntimeError, match="stopped"):
        hosts.spawn_procs()
    assert homes(theirs, workers) == [0]
    assert homes(cluster.probes(workers[1:]), workers) == [1, 2]


def test_a_copy_of_a_stopped_mesh_fails_and_does_not_hang(hosts):
    copy = pickle.loads(pickle.dumps(hosts))
    hosts.initialized.get()
    hosts.stop().get()
    with pytest.raises(RuntimeError, match="stopped"):
        start(copy).numbers.call().get(timeout=20)


def test_a_shutdown_finishes_queued_work_and_makes_the_workers_exit(cluster):
    workers = cluster.workers(2)
    hosts = cluster.attach(workers)
    start(hosts).run.broadcast(lambda: Path("ran").touch())
    hosts.shutdown().get()
    assert all((worker.folder / "ran").exists() for worker in workers)
    assert [worker.wait() for worker in workers] == [0, 0]
    for use in (hosts.spawn_procs, hosts.shutdown, lambda: asyncio.run(hosts.__aenter__())):
        with pytest.raises(RuntimeError, match="shut down"):
            use()


def test_a_shutdown_completes_without_being_waited_for(cluster, wait_until):
    hosts = cluster.attach([cluster.worker()])
    hosts.initialized.get()
    wait_until(hosts.shutdown().done, timeout=10)


def test_a_shutdown_right_after_the_attach_reaches_workers_and_spares(cluster):
    workers = cluster.workers(2)
    cluster.attach(workers[:1], spares=workers[1:]).shutdown().get()
    assert [worker.process.wait(20) for worker in workers] == [0, 0]


def test_a_shutdown_is_a_failure_for_other_meshes_on_those_workers(cluster, faults):
    worker = cluster.worker()
    other = cluster.probes([worker], liveness_s=3)
    cluster.attach([worker]).shutdown().get()
    assert worker.wait() == 0
    assert worker.address in faults.get(timeout=20).report()
    assert isinstance(other.numbers.call().exception(), SupervisionError)


@pytest.mark.parametrize("shuts_down_inside", [False, True])
def test_async_with_shuts_down_once(cluster, shuts_down_inside):
    async def main():
        async with cluster.attach([worker]) as hosts:
            assert await start(hosts).run.call_one(abs, -7) == 7
            if shuts_down_inside:
                await hosts.shutdown()

    worker = cluster.worker()
    asyncio.run(asyncio.wait_for(main(), 20))
    assert worker.wait() == 0


def test_a_proc_has_its_workers_environment_and_folder_and_our_settings(
    hosts, workers, monkeypatch
):
    monkeypatch.setenv("ONLY_IN_THE_SCRIPT", "1")
    for index, worker in enumerate(workers):
        (worker.folder / "only_here.py").write_text(f"INDEX = {index}")
    with configured(cleanup_timeout="77s"):
        probes = start(hosts)
    assert run_on(probes, os.getenv, "NODE") == ["0", "1", "2"]
    assert run_on(probes, os.getenv, "ONLY_IN_THE_SCRIPT") == [None] * 3
    assert run_on(probes, Path.cwd) == [worker.folder for worker in workers]
    assert run_on(probes, lambda: __import__("only_here").INDEX) == [0, 1, 2]
    assert run_on(probes, lambda: get_global_config()["cleanup_timeout"]) == ["1m 17s"] * 3


def test_procs_that_an_actor_starts_have_the_environment_of_their_own_worker(hosts, workers):
    def look(target):
        child = target.spawn_procs().spawn("child", Probe)
        return run_on(child, lambda: (os.getenv("NODE"), Path.cwd(), __import__("nearby").INDEX))[0]

    for index, worker in enumerate(workers):
        (worker.folder / "nearby.py").write_text(f"INDEX = {index}")
    owner = start(hosts.slice(hosts=0))
    for index in (0, 1):
        found = run_on(owner, look, hosts.slice(hosts=index))
        assert found == [(str(index), workers[index].folder, index)]


def test_a_bootstrap_runs_in_each_proc_and_its_error_comes_back(hosts):
    probes = start(hosts, bootstrap=lambda: os.environ.update(READY=os.environ["NODE"]))
    assert run_on(probes, os.getenv, "READY") == ["0", "1", "2"]
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        hosts.spawn_procs(bootstrap=lambda: 1 / (current_rank().rank - 2)).initialized.get()


def test_each_rank_gets_its_own_bootstrap_command_and_binding(hosts):
    def command(point):
        return default_bootstrap_cmd().with_env({"PLACE": f"{point['hosts']}.{point['gpus']}"})

    cpus = [min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))]
    binding = [{"cpus": str(cpu)} for cpu in cpus]
    probes = start(
        hosts.slice(hosts=slice(1, 3)), {"gpus": 2}, bootstrap_command=command, proc_bind=binding
    )
    assert run_on(probes, os.getenv, "PLACE") == ["0.0", "0.1", "1.0", "1.1"]
    assert run_on(probes, os.getenv, "NODE") == ["1", "1", "2", "2"]
    assert run_on(probes, os.sched_getaffinity, 0) == [{cpu} for cpu in cpus] * 2


def test_another_interpreter_is_used_by_procs_and_by_their_own_procs(hosts, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nWRAPPED=1 exec {sys.executable} "$@"\n')
    python.chmod(0o755)
    first = hosts.slice(hosts=0)
    probe = start(first.with_python_executable(python))
    assert run_on(probe, os.getenv, "WRAPPED") == ["1"]
    assert run_on(run_on(probe, start_child)[0], os.getenv, "WRAPPED") == ["1"]
    assert run_on(start(first), os.getenv, "WRAPPED") == [None]


def test_an_interpreter_that_a_worker_lacks_is_named(hosts, tmp_path):
    procs = hosts.slice(hosts=0).with_python_executable(tmp_path / "absent").spawn_procs()
    assert str(tmp_path / "absent") in str(procs.initialized.exception())


def test_remote_actors_reach_the_controllers_own_process_and_procs(hosts, spawn_procs):
    inside, beside = this_proc().spawn("inside", Probe), spawn_procs().spawn("beside", Probe)
    probes = start(hosts)
    assert run_on(probes, run_on, inside, os.getpid) == [[os.getpid()]] * 3
    assert run_on(probes, run_on, beside, os.getpid) == [run_on(beside, os.getpid)] * 3
    shared = run_on(probes, lambda: get_or_spawn_controller("for_hosts", Probe).get())
    assert [run_on(each, os.getpid) for each in shared] == [[os.getpid()]] * 3
    inside.stop().get()


def test_an_actors_meshes_on_other_hosts_end_with_it(hosts, workers, wait_until, faults):
    others = hosts.slice(hosts=slice(1, 3))
    stopped, killed = (start(hosts.slice(hosts=0)) for _ in range(2))
    pids = []
    for owner in (stopped, killed):
        [children] = run_on(owner, lambda: others.spawn_procs().spawn("children", Probe))
        assert homes(children, workers) == [1, 2]
        pids.append(run_on(children, os.getpid))
    stopped.stop().get()
    assert not any(map(is_alive, pids[0])) and all(map(is_alive, pids[1]))
    testing.kill(killed)
    assert faults.get(timeout=20).signal == signal.SIGKILL
    wait_until(lambda: not any(map(is_alive, pids[1])), timeout=20)


def test_faults_can_be_injected_into_remote_procs(hosts, faults):
    probes = start(hosts)
    pids = run_on(probes, os.getpid)
    testing.freeze(probes.slice(hosts=1))
    with pytest.raises(TimeoutError, match=r"1 of 3 have not answered.*'hosts': 1/3.*frozen"):
        (waiting := probes.numbers.call()).get(timeout=0.5)
    testing.resume(probes.slice(hosts=1))
    waiting.get()
    begun = time.monotonic()
    testing.hold_gil(probes.slice(hosts=0), 0.5)
    probes.numbers.call().get()
    assert time.monotonic() - begun >= 0.5
    for rank, inject, number in [(2, testing.crash, 11), (1, testing.kill, 9)]:
        inject(probes.slice(hosts=rank))
        failure = faults.get(timeout=20)
        assert (failure.crashed_ranks, failure.signal, failure.pid) == ([rank], number, pids[rank])
    assert run_on(probes.slice(hosts=0), os.getpid) == pids[:1]


def client(worker):
    return (
        PREAMBLE
        + f"""
        import pickle, time

        hosts = attach_to_workers(workers=["{worker.address}"])
        probe = hosts.spawn_procs().spawn("probe", Probe)
        with open("handle", "wb") as file:
            pickle.dump(probe, file)
        print(probe.run.call_one(os.getpid).get())
        while not os.path.exists("go"):
            time.sleep(0.01)
        print(probe.run.call_one(os.getpid).get())
        """
    )


def test_a_worker_serves_clients_at_once_and_in_turn_and_keeps_nothing_of_them(
    cluster, start_job, wait_until
):
    worker = cluster.worker()
    leaving, killed, staying = jobs = [start_job(client(worker)) for _ in range(3)]
    pids = [int(wait_until(lambda job=job: job.stdout)) for job in jobs]
    (leaving.folder / "go").touch()
    assert leaving.wait() == 0 and not is_alive(pids[0])
    killed.process.kill()
    wait_until(lambda: not is_alive(pids[1]), timeout=5)
    for job in (staying, start_job(client(worker))):
        (job.folder / "go").touch()
        assert job.wait() == 0 and len(set(job.stdout.split())) == 1, job.stderr
    wait_until(lambda: not descendants(worker.pid), timeout=10)
    assert worker.process.poll() is None


def test_a_handle_works_in_an_unrelated_script_until_its_controller_ends(
    workers, start_job, wait_until
):
    owner = start_job(client(workers[0]))
    pid = int(wait_until(lambda: owner.stdout))
    try:
        guest = start_job(
            f"""
            import os, pickle
            from monarch.actor import SupervisionError

            with open("{owner.folder}/handle", "rb") as file:
                probe = pickle.load(file)
            print(probe.run.call_one(os.getpid).get(timeout=20))
            print(probe.run.call_one(lambda b: b * 2, bytes(1 << 20)).get(20) == bytes(2 << 20))
            open("{owner.folder}/go", "w").close()
            try:
                while True:
                    probe.run.call_one(int).get(timeout=20)
            except SupervisionError:
                print("ended")
            """
        )
        assert (guest.wait(), guest.stdout) == (0, f"{pid}\nTrue\nended\n"), guest.stderr
    finally:
        (owner.folder / "go").touch()
    assert owner.wait() == 0, owner.stderr


def test_remote_output_is_shown_before_the_reply_and_marked_with_its_rank(hosts, capsys):
    probes = start(hosts, name="pool")
    run_on(probes, int)
    shown = []
    for step in range(30):
        begun = time.monotonic()
        run_on(probes, print, step)
        shown += capsys.readouterr().out.splitlines()
        is_backed_up = time.monotonic() - begun > 0.1  # a reply waits no longer for its output
        assert is_backed_up or {f"[pool {rank}] {step}" for rank in range(3)} <= set(shown)
    hosts.stop().get()
    assert len(shown + capsys.readouterr().out.splitlines()) == 90


@pytest.mark.parametrize("ending", ["None", "os.abort()"])
def test_every_remote_line_arrives_once_and_in_order_though_the_script_exits_at_once(
    workers, run_script, ending
):
    done = run_script(
        PREAMBLE
        + f"""
        def write(is_last):
            for number in range(5000):
                print(number, flush=True)
                os.write(2, b"%d\\n" % number)
            return {ending} if is_last else None

        hosts = attach_to_workers(workers={[worker.address for worker in workers[:2]]})
        probes = hosts.spawn_procs(name="pool").spawn("probes", Probe)
        probes.slice(hosts=0).run.call_one(write, False).get()
        probes.slice(hosts=1).run.broadcast(write, True)
        """
    )
    for text in (done.stdout, done.stderr):
        for mark in ("[pool 0] ", "[pool 1] "):
            lines = [line.removeprefix(mark) for line in text.splitlines() if line.startswith(mark)]
            assert [int(line) for line in lines if line.isdecimal()] == list(range(5000))
    assert ("SIGABRT" in done.stderr) == (ending != "None")


def test_a_crash_report_quotes_the_remote_procs_last_output(hosts, faults):
    call = start(hosts.slice(hosts=1)).run.call_one(lambda: (print("shard 12"), os._exit(7)))
    assert "status 7" in str(call.exception())
    failure = faults.get(timeout=20)
    assert failure.exit_code == 7 and "shard 12" in failure.report()


def test_log_files_are_written_in_each_workers_folder(hosts, workers):
    with configured(enable_file_capture=True, log_dir="logs"):
        procs = hosts.spawn_procs(name="pool", bootstrap=lambda: print(os.environ["NODE"]))
    procs.initialized.get()
    procs.stop().get()
    for rank, worker in enumerate(workers):
        [file] = worker.folder.glob("logs/pool-*/*.stdout")
        assert (file.name, file.read_text()) == (f"{rank}.stdout", f"{rank}\n")
