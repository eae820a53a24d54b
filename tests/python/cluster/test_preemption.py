"""A scheduler's signal reaches every rank in time to save."""

import asyncio
import os
import signal
import time

import pytest
from hosts import PATIENCE_S, PREAMBLE, TESTS_PATH, Probe, is_alive, run_on

from monarch.actor import Actor, current_rank, delay_preemption, endpoint
from monarch.config import configured

GRACE_S, SAVE_S = 5, 3.5  # a save takes longer than an ordinary stop allows


def saver_class():
    class Saver(Actor):
        def __init__(self, folder):
            self.file = folder / f"rank{current_rank().rank}"

        @endpoint
        def train(self):
            with delay_preemption() as notice:
                self.file.write_text("training")
                while not notice.done():
                    time.sleep(0.01)
                time.sleep(0.5)
                return notice.get().signal, notice.get().seconds_left

        def __cleanup__(self, error):
            time.sleep(SAVE_S - 0.5 if current_rank().rank < 2 else 60)
            self.file.write_text(f"saved after {error.signal.name}")

    return Saver


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_each_rank_saves_and_one_that_overruns_is_killed_and_named(
    cluster, tmp_path, faults, wait_until, capsys, number
):
    worker = cluster.worker()
    with configured(preemption_grace=f"{GRACE_S}s"):
        procs = cluster.attach([worker]).spawn_procs({"gpus": 3}, name="pool")
    training = procs.spawn("savers", saver_class(), tmp_path).train.call()
    wait_until(lambda: len([*tmp_path.glob("rank*")]) == 3)
    worker.process.send_signal(number)
    assert all(s == number and 0 < left < GRACE_S for s, left in training.get().values())
    assert worker.wait() == -number
    assert "its worker was told to exit" in faults.get(timeout=PATIENCE_S).report()
    files = [file.read_text() for file in sorted(tmp_path.glob("rank*"))]
    assert files == [f"saved after {number.name}"] * 2 + ["training"]
    [line] = [line for line in capsys.readouterr().err.splitlines() if "was killed" in line]
    assert "'gpus': 2/3" in line and f"not done {GRACE_S} s after {number.name}" in line


def test_an_async_cleanup_gets_the_grace_too(cluster, tmp_path, faults):
    class Saver(Actor):
        async def __cleanup__(self, error):
            await asyncio.sleep(0.6)
            (tmp_path / "saved").touch()

        @endpoint
        async def ready(self):
            pass

    worker = cluster.worker()
    with configured(cleanup_timeout="200ms"):
        cluster.attach([worker]).spawn_procs().spawn("savers", Saver).ready.call().get()
    worker.process.terminate()
    faults.get(timeout=PATIENCE_S)
    assert (tmp_path / "saved").exists()


def test_a_host_stays_for_the_controllers_block_and_no_longer(cluster, faults):
    workers = cluster.workers(2)
    probes = cluster.probes(workers)
    for index, worker in enumerate(workers):
        with delay_preemption() as notice:
            assert not notice.done()
            worker.process.terminate()
            assert notice.get(PATIENCE_S).signal == signal.SIGTERM
            assert run_on(probes.slice(hosts=index), time.sleep, 0.3) == [None]
        assert worker.process.wait(10) == -signal.SIGTERM
        assert faults.get(timeout=PATIENCE_S).crashed_ranks == [index]


@pytest.mark.slow
def test_a_handler_from_the_bootstrap_gets_the_signal(cluster, tmp_path, faults):
    def bootstrap():
        def save(number, frame):
            time.sleep(2.5)
            (tmp_path / "saved").touch()

        signal.signal(signal.SIGUSR1, save)

    source = "from monarch.actor import *; run_worker_loop_forever(address='tcp://127.0.0.1:0')"
    worker = cluster.worker(source=source)
    cluster.attach([worker]).spawn_procs(bootstrap=bootstrap).initialized.get()
    worker.process.send_signal(signal.SIGUSR1)
    assert worker.wait() == 128 + signal.SIGUSR1 and (tmp_path / "saved").exists()
    faults.get(timeout=PATIENCE_S)


def test_under_slurm_a_proc_survives_its_own_copy_of_the_signal(cluster, faults):
    worker = cluster.worker(env={"SLURM_JOB_ID": "1"})
    probes = cluster.attach([worker]).spawn_procs().spawn("probes", Probe)
    [pid] = run_on(probes, os.getpid)
    with delay_preemption() as notice:
        os.kill(pid, signal.SIGTERM)
        assert run_on(probes, time.sleep, 0.2) == [None]
        worker.process.terminate()
        notice.get(PATIENCE_S)
        assert run_on(probes, os.getpid) == [pid]
    faults.get(timeout=PATIENCE_S)
    assert not is_alive(pid)


def test_a_signalled_controller_finishes_its_block_and_exits(start_job, wait_until):
    job = start_job(
        PREAMBLE
        + """
        import time
        class Saver(Probe):
            def __cleanup__(self, error):
                print("cleaned up after", error.signal.name)

        savers = hosts_from_config("").spawn_procs().spawn("savers", Saver)
        savers.run.call(int).get()
        try:
            with delay_preemption() as notice:
                print("training")
                notice.get()
                savers.run.call(time.sleep, 0.2).get()
                print("saved")
            print("went on")
        finally:
            print("unwound")
        """
    )
    wait_until(lambda: "training" in job.stdout)
    job.process.terminate()
    assert job.wait() == 128 + signal.SIGTERM and job.stderr == ""
    lines = [line.split("] ")[-1] for line in job.stdout.splitlines()]
    assert lines == ["training", "saved", "unwound", *["cleaned up after SIGTERM"] * 2]


def test_outside_a_block_the_signal_ends_a_controller_as_ever(run_script):
    source = """
        with delay_preemption():
            pass
        os.kill(os.getpid(), 15)
        print("went on")
    """
    result = run_script(PREAMBLE + source)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, "")


@pytest.mark.slow
def test_training_saves_when_its_controller_is_signalled(start_job, wait_until):
    job = start_job(f"""
        import sys
        sys.path += {TESTS_PATH.split(":")!r}
        from replicas import OPTIONS, trainer
        from monarch import ft

        with ft.start(trainer(10**6), 2, checkpoint_dir="saved", **OPTIONS) as run:
            run.wait(5)
            print("training")
            run.result()
    """)
    wait_until(lambda: "training" in job.stdout)
    job.process.send_signal(signal.SIGUSR1)
    assert job.wait() == 128 + signal.SIGUSR1, job.stderr
    [saved] = job.folder.glob("saved/step*")
    assert int(saved.name.removeprefix("step").strip("-_")) >= 5
