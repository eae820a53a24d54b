"""Scripts that were written for torchrun run in procs, and torchrun's nodes become hosts."""

import json
import signal
import subprocess
import sys
import textwrap
import types

import pytest
from hosts import PATIENCE_S, free_port, is_alive

from monarch.actor import ActorError, SupervisionError, this_proc
from monarch.config import configured
from monarch.job.spmd import serve
from monarch.spmd import SPMDActor, host_mesh_from_store

MASTER = "127.0.0.1", 29500  # for scripts that form no group


@pytest.fixture
def script(tmp_path):
    def write(source):
        (file := tmp_path / "train.py").write_text(
            f"import os, signal, sys, time\nos.chdir({str(tmp_path)!r})\n{textwrap.dedent(source)}"
        )
        return str(file)

    return write


def test_a_script_runs_as_main_on_the_main_thread(spawn_procs, script, tmp_path):
    (tmp_path / "beside.py").touch()
    file = script("""
        import beside, json, threading
        is_main = threading.current_thread() is threading.main_thread()
        with open(os.environ["RANK"], "w") as out:
            json.dump([__name__, is_main, sys.argv, dict(os.environ)], out)
    """)
    ranks = spawn_procs({"nodes": 2, "gpus": 2}).spawn("ranks", SPMDActor)
    for arguments in [file, "a b"], ["-m", "train", "a b"]:
        assert ranks.main.call(*MASTER, arguments).get(PATIENCE_S).values() == [True] * 4
        *facts, variables = json.loads((tmp_path / "2").read_text())
        assert facts == ["__main__", True, [file, "a b"]]
        names = ["LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"]
        assert [variables[name] for name in names] == ["0", "1", "4", "2", "29500"]


def test_exit_statuses_and_errors_reach_the_caller(spawn_procs, script):
    rank = spawn_procs({"gpus": 1}).spawn("rank", SPMDActor)
    file = script("sys.exit(eval(sys.argv[1]))")

    def outcome(*arguments):
        error = rank.main.call_one(*MASTER, list(arguments)).exception(PATIENCE_S)
        return error and getattr(error.exception, "returncode", type(error.exception))

    codes = "0", "None", "3", "'text'", "1 / 0"
    assert [outcome(file, code) for code in codes] == [None, None, 3, 1, ZeroDivisionError]
    assert (outcome(), outcome("missing.py")) == (ValueError, FileNotFoundError)


def test_a_mesh_without_a_dimension_is_refused(faults):
    with pytest.raises(SupervisionError, match="needs a mesh with a dimension"):
        this_proc().spawn("rank", SPMDActor).setup_env.call_one(*MASTER).get(PATIENCE_S)
    faults.get(timeout=PATIENCE_S)


def test_a_script_without_a_guard_can_use_multiprocessing(spawn_procs, script):
    file = script("""
        import multiprocessing
        class Row: pass
        def load(_): return Row()
        with multiprocessing.Pool(1) as pool:
            assert type(pool.apply_async(load, [0]).get(20)) is Row
    """)
    rank = spawn_procs({"gpus": 1}).spawn("rank", SPMDActor)
    assert rank.main.call_one(*MASTER, [file]).get(PATIENCE_S)


def test_procs_stop_around_a_running_script(spawn_procs, script, tmp_path, wait_until):
    file = script(
        "import atexit; atexit.register(os.mkdir, 'end'); os.mkdir('up'); time.sleep(600)"
    )
    with configured(stop_actor_timeout="100ms"):
        procs = spawn_procs({"gpus": 1})
        procs.spawn("rank", SPMDActor).main.call(*MASTER, [file])
        wait_until((tmp_path / "up").exists)
        procs.stop().get(PATIENCE_S)
    assert (tmp_path / "end").exists()


@pytest.fixture
def preempt(cluster, script, tmp_path, wait_until):
    """Signals the worker of two ranks, once they have run `setup`. Returns the call."""

    def preempt(number, setup, grace="20s", env=None):
        file = script(
            textwrap.dedent(setup)
            + textwrap.dedent("""
                try:
                    with open(f"pid{os.getpid()}", "w"):
                        time.sleep(600)
                finally:
                    open("unwound", "w")
            """)
        )
        worker = cluster.worker(env=env)
        with configured(preemption_grace=grace):
            ranks = cluster.attach([worker]).spawn_procs({"gpus": 2}).spawn("ranks", SPMDActor)
        call = ranks.main.call(*MASTER, [file])
        wait_until(lambda: len(list(tmp_path.glob("pid*"))) == 2)
        worker.process.send_signal(number)
        call.exception(PATIENCE_S)
        worker.wait()
        return call

    return preempt


@pytest.mark.slow
@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGTERM, 2.5), (signal.SIGUSR1, 0)])
def test_a_scripts_handler_has_the_grace_to_save(preempt, tmp_path, faults, number, seconds):
    setup = f"""
        def save(number, frame):
            signal.signal(number, signal.SIG_DFL)
            time.sleep({seconds})
            open("saved" + os.environ["RANK"], "w")
            sys.exit()
        signal.signal({int(number)}, save)
    """
    assert preempt(number, setup).get().values() == [True, True]
    assert sorted(file.name for file in tmp_path.glob("saved*")) == ["saved0", "saved1"]
    faults.get(timeout=PATIENCE_S)


@pytest.mark.parametrize("env", [{}, {"SLURM_JOB_ID": "1"}])
def test_a_script_without_a_handler_dies_of_the_signal(preempt, tmp_path, faults, env):
    assert isinstance(preempt(signal.SIGTERM, "", "10m", env).exception(), SupervisionError)
    assert not (tmp_path / "unwound").exists()
    faults.get(timeout=PATIENCE_S)


def test_a_handler_that_overruns_is_killed_and_named(preempt, faults, capsys):
    call = preempt(signal.SIGTERM, "signal.signal(15, lambda *_: time.sleep(600))", "300ms")
    assert isinstance(call.exception(), SupervisionError)
    assert "not done 0.3 s after SIGTERM" in capsys.readouterr().err + str(call.exception())
    faults.get(timeout=PATIENCE_S)


@pytest.mark.slow
def test_a_group_forms_and_a_failed_rank_does_not_leave_it_waiting(spawn_procs, script):
    file = script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
        if sys.argv[1:] == [os.environ["RANK"]]:
            sys.exit(5)
        dist.barrier()
        dist.destroy_process_group()
    """)
    ranks = spawn_procs({"gpus": 2}).spawn("ranks", SPMDActor)
    _, port = ranks.slice(gpus=0).get_host_port.call_one(None).get(PATIENCE_S)
    assert ranks.main.call("127.0.0.1", port, [file]).get(PATIENCE_S).values() == [True, True]
    with pytest.raises(ActorError, match="exit status 5"):
        ranks.main.call("127.0.0.1", port, [file, "0"]).get(PATIENCE_S)


def test_serve_runs_a_torchrun_command(script, capsys):
    file = script("print(os.environ['RANK'], os.environ['MASTER_ADDR'], *sys.argv[1:])")
    job = serve(
        ["torchrun", "--standalone", "--nproc_per_node=2", file, "-m", "--lr", "1"], "local"
    )
    assert job.active and len(job.state(None).workers) == 1
    job.run_spmd()
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"[spmd {rank}] {rank} 127.0.0.1 -m --lr 1" for rank in (0, 1)]


@pytest.mark.parametrize(
    ("ending", "error", "cause"),
    [("sys.exit(3)", ActorError, "exit status 3"), ("os._exit(4)", SupervisionError, "4")],
)
def test_serve_ends_the_others_when_a_rank_fails(script, ending, error, cause):
    file = script(f"{ending} if os.environ['RANK'] == '1' else time.sleep(600)")
    with configured(stop_actor_timeout="10m"), pytest.raises(error, match=cause):
        serve(["--nproc-per-node", "2", file]).run_spmd()


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ([["--nnodes=2", "a.py"]], ValueError, "one node"),
        ([["--tee=3", "a.py"]], ValueError, "--tee"),
        ([["torchrun"]], ValueError, "no script"),
        ([["a.py"], "slurm"], NotImplementedError, "only local"),
        ([types.SimpleNamespace(roles=[])], NotImplementedError, "TorchX"),
    ],
)
def test_serve_refuses_what_it_cannot_do(arguments, error, cause):
    with pytest.raises(error, match=cause):
        serve(*arguments)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"local_rank": None}, RuntimeError, "LOCAL_RANK is not set"),
        ({"local_world_size": 3}, ValueError, "divisible"),
        ({"transport": "smoke"}, ValueError, "unsupported transport"),
        ({"transport": "tcp"}, ValueError, "monarch_port must be an explicit"),
    ],
)
def test_host_mesh_from_store_checks_its_numbers(options, error, cause):
    numbers = {"rank": 0, "local_rank": 0, "world_size": 4, "local_world_size": 2}
    with pytest.raises(error, match=cause):
        host_mesh_from_store(None, **numbers | options)


@pytest.mark.slow
def test_the_nodes_of_a_real_torchrun_become_hosts(script, tmp_path, wait_until):
    file = script("""
        import torch.distributed as dist
        from monarch.actor import Actor, endpoint
        from monarch.spmd import host_mesh_from_store, setup_torch_elastic_env

        class Probe(Actor):
            @endpoint
            def run(self, function):
                return function()

        store, rank, _ = next(dist.rendezvous("env://"))
        near = host_mesh_from_store(store)
        port = int(sys.argv[1])
        far = host_mesh_from_store(store, name="far", transport="tcp", monarch_port=port)
        if rank == 0:
            for hosts in near, far:
                probes = (procs := hosts.spawn_procs()).spawn("probes", Probe)
                print(*probes.run.call(lambda: os.environ["GROUP_RANK"]).get().values())
            setup_torch_elastic_env(procs)
            name = "TORCHELASTIC_USE_AGENT_STORE"
            assert not any(probes.run.call(lambda: os.getenv(name)).get().values())
            print(*near.spawn_procs().spawn("probes", Probe).run.call(os.getppid).get().values())
            far.shutdown().get()
            near.stop().get()
            store.set("done", "")
        else:
            assert near is far is None
            store.get("done")
    """)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    command += "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    nodes = [
        subprocess.Popen(
            [*command, f"--node-rank={n}", file, str(free_port())], stdout=subprocess.PIPE
        )
        for n in range(2)
    ]
    try:
        *groups, agents = nodes[0].communicate(timeout=PATIENCE_S)[0].decode().splitlines()
        assert [node.wait(PATIENCE_S) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
            node.stdout.close()
    assert groups == ["0 1", "0 1"]
    wait_until(lambda: not any(is_alive(int(pid)) for pid in agents.split()))
