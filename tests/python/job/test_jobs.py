"""These tests check what all jobs share, with the user's own jobs and with local workers."""

import asyncio
import os
import pickle
import re
import signal
import threading
import time
from pathlib import Path

import pytest
from hosts import PATIENCE_S, TESTS_PATH, Probe, descendants, is_alive, run_on

from monarch.actor import Restart, SupervisionError, this_host
from monarch.config import configured
from monarch.job import (
    DEFAULT_JOB_PATH,
    DamagedJobError,
    JobState,
    JobTrait,
    LocalJob,
    ProcessJob,
    SlurmJob,
    SSHJob,
    job_load,
    job_loads,
)
from monarch.tools.config import Workspace

STORED = Path(__file__).parents[1] / "stored"
SAVED = Path(DEFAULT_JOB_PATH)


class Noting(JobTrait):
    """It notes what is done to it in a file, as a scheduler would remember."""

    def __init__(self, size=1, error=None):
        super().__init__()
        self.size, self.error = size, error

    def note(self, what):
        with open("notes", "a") as file:
            print(f"{what}{self.size}", file=file)

    def _create(self, client_script):
        time.sleep(0.01)
        self.note("create")

    def _state(self):
        if self.error:
            raise self.error
        return JobState({"hosts": this_host()})

    def can_run(self, spec):
        return isinstance(spec, Noting) and spec.size == self.size

    def _kill(self):
        self.note("kill")


def notes():
    return Path("notes").read_text().split()


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def process_job():
    jobs = []

    def make(*arguments, **options):
        options["env"] = {"PYTHONPATH": TESTS_PATH} | options.get("env", {})
        jobs.append(ProcessJob(*arguments, **options))
        return jobs[-1]

    yield make
    for job in jobs:
        job.kill()


def workers_of(job):
    return [process.pid for process in (job._adopted or job)._identities()]


def test_a_saved_job_is_adopted_and_its_kill_forgets_it():
    first, second = Noting(), Noting()
    assert not first.active and first.apply_id is None
    assert first.state().hosts == second.state().hosts == this_host()
    assert second.active and second.apply_id == first.apply_id
    assert SAVED.stat().st_mode & 0o777 == 0o600
    second.kill()
    assert not second.active and not SAVED.exists()
    second.state()
    assert notes() == ["create1", "kill1", "create1"] and second.apply_id != first.apply_id
    with pytest.raises(AttributeError, match=r"'other' .* \['hosts'\]"):
        _ = second.state().other


def test_without_a_path_nothing_is_read_or_written():
    Noting().state()
    before = SAVED.read_bytes()
    Noting().state(cached_path=None)
    assert notes() == ["create1", "create1"] and SAVED.read_bytes() == before


def test_a_job_that_does_not_fit_is_left_running_and_found_again(capsys):
    Noting(1).state()
    Noting(2).state()
    file = re.search("left running: end it with `monarch kill (.*)`", capsys.readouterr().err)[1]
    assert (job_load(file).size, job_load().size) == (1, 2)
    Noting(1).state()
    assert notes() == ["create1", "create2"] and job_load().size == 1
    job_load(re.search("kill (.*)`", capsys.readouterr().err)[1]).kill()
    assert notes()[2:] == ["kill2"] and [*SAVED.parent.glob("job*")] == [SAVED]


def test_scripts_that_start_at_once_share_one_allocation():
    threads = [threading.Thread(target=Noting().state) for _ in range(6)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    assert notes() == ["create1"]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), RuntimeError("no nodes")])
def test_a_start_that_fails_is_undone_but_a_reattachment_is_not(error):
    with pytest.raises(type(error)):
        Noting(error=error).state()
    assert notes() == ["create1", "kill1"] and not SAVED.exists()
    (job := Noting()).state()
    job.error = error
    with pytest.raises(type(error)):
        job.state()
    assert notes()[2:] == ["create1"] and SAVED.exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is cut short"),
        (lambda data: data[:-9], "is cut short"),
        (lambda data: data.replace(b"size", b"sise"), "has changed"),
        (lambda data: data.replace(b"monarch-job 1", b"monarch-job 2"), "needs a newer"),
    ],
)
def test_a_damaged_file_is_an_error_and_is_kept(damage, cause):
    Noting().state()
    SAVED.write_bytes(data := damage(SAVED.read_bytes()))
    with pytest.raises(DamagedJobError, match=f"job_state.pkl .*{cause}"):
        Noting().state()
    assert notes() == ["create1"] and SAVED.read_bytes() == data


def test_a_file_that_others_can_change_is_not_loaded():
    Noting().state()
    SAVED.chmod(0o666)
    with pytest.raises(PermissionError, match="others can change it"):
        job_load()


def test_a_job_is_a_pickle_and_is_written_through_a_link():
    (job := Noting(3)).apply()
    Path("link").symlink_to("folder/file")
    job.dump("link")
    copies = job_load("folder/file"), job_loads(job.dumps()), pickle.loads(job.dumps())
    assert {(copy.size, copy.apply_id) for copy in copies} == {(3, job.apply_id)}


def test_jobs_in_format_1_open():
    slurm, ssh, process, local = (
        job_loads((STORED / f"job-format-1-{name}.pkl").read_bytes())
        for name in ("slurm", "ssh", "process", "local")
    )
    assert all(job.active for job in (slurm, ssh, process, local))
    assert slurm.job_id == "7" and slurm._settings() == SlurmJob({"a": 2}, mem="1G")._settings()
    (spec := SSHJob()).add_mesh("a", ["node1"])
    assert ssh._settings() == spec._settings() and not ssh.can_run(spec)
    assert process._settings() == ProcessJob({"a": 1})._settings()
    assert len({job._key().fingerprint for job in (slurm, ssh, process)}) == 3
    assert local.state(None).hosts == this_host()


def test_a_class_in_the_main_script_is_adopted_there_and_can_be_killed_elsewhere(run_script):
    source = """
        from monarch.job import JobState, JobTrait
        class Mine(JobTrait):
            def _create(self, client_script): print("created")
            def _state(self): return JobState({})
            def can_run(self, spec): return isinstance(spec, Mine)
            def _kill(self): print("killed")
        Mine().state()
    """
    assert [run_script(source).stdout for _ in range(2)] == ["created\n", ""]
    assert run_script("import monarch.job; monarch.job.job_load().kill()").stdout == "killed\n"


def test_a_local_batch_job_runs_its_script_detached():
    Path("my client.py").write_text(
        "import os, monarch.job as j\n"
        "print(os.environ['MONARCH_BATCH_JOB'], j.ProcessJob({'a': 1}).state(),"
        "      j.job_load().apply_id)"
    )
    job = LocalJob(["a"])
    with pytest.raises(ValueError, match="no process"):
        _ = job.process
    with pytest.raises(FileNotFoundError, match=r"absent\.py"):
        job.apply("absent.py")
    job.apply("my client.py")
    assert job.process.wait(PATIENCE_S) == 0
    [log] = Path(".monarch/logs").glob("*/stdout.log")
    assert log.read_text() == f"1 {JobState({'a': this_host()})} {job.apply_id}\n"


def test_workers_outlive_their_script_with_a_key_of_their_own(run_script, process_job, key_file):
    env = {"PYTHONPATH": TESTS_PATH, "COLOUR": "red"}
    source = f"import monarch.job as j; j.ProcessJob({{'a': 2, 'b': 1}}, {env}).state()"
    assert run_script(source).returncode == 0
    job, saved = process_job({"a": 2, "b": 1}, env=env), job_load()
    state = job.state()
    assert job.apply_id == saved.apply_id and (state.a.sizes, len(state.b)) == ({"hosts": 2}, 1)
    probes = state.a.spawn_procs().spawn("probes", Probe)
    assert run_on(probes, os.getenv, "COLOUR") == ["red", "red"]
    processes = [each for pid in workers_of(job) for each in (pid, *descendants(pid))]
    for pid in processes:
        for part in "cmdline", "environ":
            assert saved._key_text not in Path(f"/proc/{pid}/{part}").read_bytes()
    job.kill()
    assert not any(map(is_alive, processes))


def test_a_frozen_worker_is_killed_and_a_dead_one_is_an_error(process_job, wait_until):
    (job := process_job({"a": 2})).apply()
    dead, frozen = workers_of(job)
    os.kill(dead, signal.SIGKILL)
    os.kill(frozen, signal.SIGSTOP)
    wait_until(lambda: not is_alive(dead))
    with pytest.raises(RuntimeError, match=r"a\[0\] .* has ended"):
        job.state()
    assert not is_alive(frozen)
    with pytest.raises(RuntimeError, match="cannot run a client script"):
        job.apply(__file__)


def test_a_lost_host_is_replaced_only_for_procs_that_restart(process_job, faults, wait_until):
    job = process_job({"plain": 1, "kept": 2})
    state = job.state()
    plain = state.plain.spawn_procs().spawn("plain", Probe)
    kept = state.kept.spawn_procs(restart=Restart(1)).spawn("kept", Probe)
    once = state.kept.spawn_procs().spawn("once", Probe)
    before, _, _ = (run_on(probes, os.getpid) for probes in (kept, plain, once))
    workers = workers_of(job)
    for pid in workers[0], workers[2]:
        os.kill(pid, signal.SIGTERM)
    assert {faults.get(timeout=PATIENCE_S).mesh_name for _ in range(2)} == {"plain", "once"}
    after = run_on(kept, os.getpid)
    assert after[0] == before[0] and after[1] != before[1]
    with pytest.raises(SupervisionError):
        state.plain.initialized.get()
    now = workers_of(job_load())
    assert now[:2] == workers[:2] and is_alive(now[2])


def test_a_job_that_another_script_kills_gets_no_new_workers(process_job, run_script, faults):
    job = process_job({"a": 2})
    run_on(job.state().a.spawn_procs(restart=Restart(1)).spawn("kept", Probe), os.getpid)
    assert run_script("import monarch.job; monarch.job.job_load().kill()").returncode == 0
    for _ in range(2):
        assert "the job has been killed" in faults.get(timeout=PATIENCE_S).report()
    assert not any(map(is_alive, workers_of(job)))


def test_every_mesh_of_a_job_runs_the_code_that_was_last_synced(process_job, tmp_path):
    def version():
        import synced_module

        return synced_module.VERSION

    job = process_job({"a": 1, "b": 1}, env={"WORKSPACE_DIR": str(tmp_path / "root")})
    state, probes = job.state(), []
    Path("code/data").mkdir(parents=True)
    Path("code/data/secret").touch()
    for number, pattern in enumerate(["./data", "code/data", "/data"]):
        Path("code/synced_module.py").write_text(f"VERSION = {number}")
        for hosts in state.a, state.b:
            asyncio.run(hosts.sync_workspace(Workspace(["code"], exclude=[pattern]), False, True))
        probes += (hosts.spawn_procs().spawn("p", Probe) for hosts in (state.b, job.state().a))
        assert [run_on(each, version) for each in probes] == [[number]] * len(probes)
        assert not [*tmp_path.glob("root/**/secret")]


def lose_a_host(cluster, replace, restart=None):
    workers = cluster.workers(2)
    probes = cluster.probes(workers, restart=restart or Restart(1), replace=replace)
    workers[1].process.terminate()
    return probes


def test_calls_wait_for_the_worker_that_replace_gives(cluster):
    heard, may_answer = threading.Event(), threading.Event()

    def replace(index):
        assert index == 1 and may_answer.wait(PATIENCE_S)
        return cluster.worker().address

    restart = Restart(1, together=True, on_restart=lambda failure: heard.set())
    probes = lose_a_host(cluster, replace, restart)
    assert heard.wait(PATIENCE_S)
    call = probes.run.call(os.getcwd)
    assert not call.done()
    may_answer.set()
    assert [Path(each).name for each in call.get(PATIENCE_S).values()] == ["worker0", "worker2"]


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda index: 1 / 0, "division by zero"),
        (lambda index: "nowhere", "bad address"),
        (lambda index: time.sleep(5), "host_replacement_timeout"),
    ],
)
def test_a_host_that_cannot_be_replaced_is_a_failure(cluster, faults, replace, cause):
    with configured(host_replacement_timeout="300ms"):
        probes = lose_a_host(cluster, replace)
        assert re.search(f"could not be replaced: .*{cause}", faults.get(timeout=30).report())
    with pytest.raises(SupervisionError):
        probes.numbers.call().get(PATIENCE_S)


def test_hosts_stop_at_once_while_one_is_being_replaced(cluster):
    asked = threading.Event()
    lose_a_host(cluster, lambda index: (asked.set(), time.sleep(30)))
    assert asked.wait(PATIENCE_S)
    assert cluster._meshes[0].stop().get(timeout=8) is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"meshes": {"a": 0}}, "whole number"),
        ({"meshes": {}}, "no nodes"),
        ({"job_name": "a\n#SBATCH --nodes=9"}, "line break"),
        ({"slurm_args": ["--comment=a\ntouch x"]}, "line break"),
        ({"slurm_args": ["gpu"]}, "must begin with an option"),
    ],
)
def test_slurm_options_are_checked_before_anything_is_submitted(options, cause):
    with pytest.raises(ValueError, match=cause):
        SlurmJob(**{"meshes": {"a": 1}} | options).apply()
