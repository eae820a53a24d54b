"""A dead proc is replaced, and every handle to it goes on working."""

import os
import pickle
import queue
import time

import numpy as np
import pytest

from monarch import testing
from monarch.actor import (
    Actor,
    Restart,
    SupervisionError,
    context,
    current_rank,
    endpoint,
    this_host,
)
from monarch.config import configured
from monarch.spmd import setup_torch_elastic_env


class Counter(Actor):
    def __init__(self, start=0):
        self.count = start

    @endpoint
    def add(self):
        self.count += 1
        return int(np.sum(self.count))

    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def die_after_noting(self, path):
        with open(path, "a") as file:
            file.write("ran\n")
        os._exit(7)


class Supervisor(Actor):
    def __init__(self):
        self.heard = []
        restart = Restart(max_restarts=1, on_restart=self.note)
        self.procs = this_host().spawn_procs(restart=restart)
        self.counter = self.procs.spawn("counter", Counter)

    async def note(self, failure):
        self.heard.append("restart")

    def __supervise__(self, failure):
        self.heard.append("failure")
        return True

    @endpoint
    async def kill(self):
        with pytest.raises(SupervisionError):
            await self.counter.run.call_one(os._exit, 1)

    @endpoint
    async def history(self):
        return self.heard


def die(counter):
    with pytest.raises(SupervisionError, match="status 7"):
        counter.run.call_one(os._exit, 7).get()


def test_a_replacement_starts_afresh_and_the_other_ranks_keep_their_state(spawn_procs, tmp_path):
    def bootstrap():
        with open(tmp_path / "started", "a") as file:
            file.write(str(current_rank().rank))

    restarts = queue.Queue()
    procs = spawn_procs({"gpus": 2}, bootstrap, "pool", restart=Restart(on_restart=restarts.put))
    counters = procs.spawn("counters", Counter, np.zeros(1) + 10)
    copy, last = pickle.loads(pickle.dumps(counters)), counters.slice(gpus=1)
    pid = last.run.call_one(os.getpid).get()
    assert counters.add.call().get().values() == [11, 11]
    die(last)
    assert counters.add.call().get().values() == [12, 11]
    assert copy.add.call().get().values() == [13, 12]
    assert last.run.call_one(lambda: context().actor_instance.rank.rank).get() == 1
    assert sorted((tmp_path / "started").read_text()) == ["0", "1", "1"]
    failure = restarts.get()
    assert (failure.mesh_name, failure.crashed_ranks) == ("pool", [1])
    assert (failure.pid, failure.exit_code) == (pid, 7)


def test_large_arguments_are_the_originals_after_every_restart(spawn_procs):
    counter = spawn_procs(restart=Restart()).spawn("counter", Counter, np.zeros(100_000))
    for _ in range(3):
        assert counter.add.call_one().get() == 100_000
        die(counter)


def test_what_was_sent_to_the_dead_proc_is_never_sent_again(spawn_procs, tmp_path, capsys):
    procs = spawn_procs(restart=Restart())
    counter = procs.spawn("counter", Counter)
    counter.add.call_one().get()
    testing.freeze(procs)
    fatal = counter.die_after_noting.call_one(tmp_path / "notes")
    behind = counter.add.call_one()
    counter.add.broadcast()
    testing.resume(procs)
    assert all(isinstance(call.exception(), SupervisionError) for call in (fatal, behind))
    assert counter.add.call_one().get() == 1
    assert (tmp_path / "notes").read_text() == "ran\n"
    procs.stop().get()
    log = capsys.readouterr().err
    assert "restarting" in log and "up to 1 broadcasts" in log


def test_other_holders_and_other_owners_follow_the_restart(spawn_procs):
    procs = spawn_procs(restart=Restart())
    other = spawn_procs().spawn("other", Counter)
    theirs = other.run.call_one(lambda: procs.spawn("theirs", Counter, 5)).get()
    assert other.run.call_one(lambda: theirs.add.call_one().get()).get() == 6
    other.run.call_one(die, theirs).get()
    assert other.run.call_one(lambda: theirs.add.call_one().get()).get() == 6
    assert theirs.add.call_one().get() == 7


def test_restarts_count_for_each_rank_and_the_death_after_the_last_fails(spawn_procs, faults):
    counters = spawn_procs({"gpus": 2}, restart=Restart(max_restarts=2)).spawn("counters", Counter)
    for rank in (0, 1, 0, 1):
        die(counters.slice(gpus=rank))
    assert counters.add.call().get().values() == [1, 1]
    assert faults.empty()
    die(counters.slice(gpus=1))
    failure = faults.get()
    assert failure.crashed_ranks == [1] and "2 restarts" in failure.report()
    assert isinstance(counters.add.call().exception(), SupervisionError)
    assert counters.slice(gpus=0).add.call_one().get() == 2


def test_old_restarts_stop_counting(spawn_procs):
    counter = spawn_procs(restart=Restart(1, within=1e-6)).spawn("counter", Counter)
    for _ in range(4):
        die(counter)
    assert counter.add.call_one().get() == 1


def test_a_back_off_delays_the_replacement_but_not_a_stop(spawn_procs):
    counter = spawn_procs(restart=Restart(backoff=0.2)).spawn("counter", Counter)
    for delay in (0.2, 0.4):
        counter.add.call_one().get()
        start = time.monotonic()
        die(counter)
        counter.add.call_one().get()
        assert time.monotonic() - start >= delay

    procs = spawn_procs(restart=Restart(backoff=3600))
    counter = procs.spawn("counter", Counter)
    die(counter)
    waiting = counter.add.call_one()
    procs.stop().get(timeout=5)
    assert isinstance(waiting.exception(), SupervisionError)


def test_failed_and_stopped_actors_are_not_rebuilt(spawn_procs, faults):
    procs = spawn_procs({"gpus": 2}, restart=Restart())
    failed, stopped, kept = (procs.spawn(name, Counter) for name in ("failed", "stopped", "kept"))
    pids = kept.run.call(os.getpid).get().values()
    failed.slice(gpus=0).run.broadcast(int, "not a number")
    assert faults.get().mesh_name == "failed"
    stopped.stop().get()
    assert kept.run.call(os.getpid).get().values() == pids  # a failed actor restarts nothing
    die(kept.slice(gpus=0))
    assert kept.add.call().get().values() == [1, 1]
    for gone in (failed, stopped):
        assert isinstance(gone.slice(gpus=0).add.call_one().exception(timeout=5), SupervisionError)
    assert faults.empty()


def test_the_meshes_of_a_dead_actor_are_stopped(spawn_procs, wait_until):
    shared = spawn_procs()
    counter = spawn_procs(restart=Restart()).spawn("counter", Counter)

    def spawn_both():
        return [procs.spawn("child", Counter) for procs in (this_host().spawn_procs(), shared)]

    own, borrowed = counter.run.call_one(spawn_both).get()
    pid = own.run.call_one(os.getpid).get()
    die(counter)
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
    wait_until(lambda: borrowed.add.call_one().exception())
    assert shared.spawn("new", Counter).add.call_one().get() == 1


@pytest.mark.slow
def test_ranks_that_share_a_process_group_restart_together(spawn_procs):
    class Rank(Actor):
        def __init__(self):
            import torch.distributed

            torch.distributed.init_process_group("gloo")

        @endpoint
        def reduce(self, dying_rank=None):
            import torch

            torch.distributed.barrier()
            if current_rank().rank == dying_rank:
                os._exit(7)
            total = torch.ones(1)
            torch.distributed.all_reduce(total)
            return os.getpid(), total.item()

    restarts = queue.Queue()
    restart = Restart(together=True, on_restart=restarts.put)
    procs = spawn_procs({"gpus": 3}, preload=["torch"], restart=restart)
    setup_torch_elastic_env(procs)
    ranks = procs.spawn("ranks", Rank)
    pids = set()
    for round_ in range(3):
        results = ranks.reduce.call().get().values()
        assert [total for _, total in results] == [3, 3, 3]
        pids |= {pid for pid, _ in results}
        if round_ == 0:
            assert isinstance(ranks.reduce.call(1).exception(), SupervisionError)
        else:
            ranks.reduce.broadcast(1)  # here the survivors' own errors would fail their actors
        assert restarts.get().crashed_ranks == [1]
    assert len(pids) == 9 and restarts.empty()
    with configured(stop_actor_timeout="200ms"):
        procs.stop().get()


def test_torchs_variables_come_back_before_actors_that_were_spawned_before_them(spawn_procs):
    restarts = queue.Queue()

    async def note(failure):
        restarts.put(failure)

    procs = spawn_procs({"gpus": 1}, restart=Restart(on_restart=note))
    counter = procs.spawn("counter", Counter)
    setup_torch_elastic_env(procs)
    die(counter)
    assert counter.run.call_one(os.getenv, "WORLD_SIZE").get() == "1"
    assert restarts.get().exit_code == 7


def test_an_actor_hears_of_its_restarts_and_then_of_the_failure(spawn_procs, wait_until):
    supervisor = spawn_procs().spawn("supervisor", Supervisor)
    supervisor.kill.call_one().get()
    supervisor.kill.call_one().get()
    wait_until(lambda: supervisor.history.call_one().get() == ["restart", "failure"])


@pytest.mark.parametrize(
    "options", [{"max_restarts": -1}, {"max_restarts": 1.5}, {"within": 0}, {"backoff": "1s"}]
)
def test_a_bad_policy_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Restart(**options)
