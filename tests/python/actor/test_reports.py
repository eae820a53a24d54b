"""A failure ends the waits that depend on it, and is explained once, first cause first."""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import pytest

from monarch import testing
from monarch.actor import (
    Actor,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    current_rank,
    endpoint,
    this_host,
    this_proc,
)
from monarch.config import configured
from monarch.spmd import setup_torch_elastic_env

HEADER = """
import ctypes, os, sys, threading, time
from monarch.actor import *
from monarch.spmd import setup_torch_elastic_env
"""


def script(source):
    return "\n".join(f"        {line}" for line in HEADER.splitlines()) + source


class Rank(Actor):
    @endpoint
    def join_group(self):
        sys.modules["torch"].distributed.init_process_group("gloo")

    @endpoint
    def step(self, how, in_gloo=False):
        if current_rank().rank == 2:
            print("loading shard 12", file=sys.stderr)
            ctypes.string_at(0) if how == "SIGSEGV" else os.kill(os.getpid(), signal.SIGKILL)
        elif in_gloo:
            torch = sys.modules["torch"]
            torch.distributed.all_reduce(torch.ones(4))
        else:
            time.sleep(3600)

    @endpoint
    def pid(self):
        return os.getpid()


class Owner(Actor):
    def __init__(self):
        self.failures = []

    def __supervise__(self, failure):
        self.failures.append((failure.crashed_ranks, failure.signal))
        return True

    @endpoint
    def run(self, how, in_gloo):
        procs = this_host().spawn_procs({"gpus": 3}, preload=["torch"] if in_gloo else [])
        ranks = procs.spawn("ranks", Rank)
        if in_gloo:
            setup_torch_elastic_env(procs)
            ranks.join_group.call().get()
        return ranks.step.call(how, in_gloo).exception()

    @endpoint
    def heard(self):
        return self.failures


@pytest.mark.slow
@pytest.mark.parametrize("in_gloo", [False, True])
@pytest.mark.parametrize("how", ["SIGSEGV", "SIGKILL"])
def test_a_death_ends_a_call_whose_other_ranks_never_answer(how, in_gloo):
    with configured(stop_actor_timeout="200ms"):
        owner = this_proc().spawn("owner", Owner)
        error = owner.run.call_one(how, in_gloo).get()
        assert isinstance(error, SupervisionError)
        assert "'gpus': 2/3" in str(error) and how in str(error)
        assert owner.heard.call_one().get() == [([2], getattr(signal, how))]
        owner.stop().get()


def test_a_crash_is_reported_with_its_place_its_stack_and_its_last_words(spawn_procs, faults):
    ranks = spawn_procs({"gpus": 3}, name="pool").spawn("trainers", Rank)
    pid = ranks.pid.call().get().item(gpus=2)
    with configured(stop_actor_timeout="200ms"):
        ranks.step.broadcast("SIGSEGV")
        failure = faults.get()
        ranks.stop().get()
    facts = failure.mesh_name, failure.crashed_ranks, failure.host, failure.pid, failure.signal
    assert facts == ("trainers", [2], socket.gethostname(), pid, signal.SIGSEGV)
    assert (failure.exit_code, failure.last_output) == (None, "loading shard 12\n")
    headline, rest = failure.report().split("\n", 1)
    for fact in ("trainers{'gpus': 2/3}", f"pid {pid}", "SIGSEGV", "during trainers.step"):
        assert fact in headline
    assert re.search(r'test_reports.py", line \d+ in step', rest)
    assert "loading shard 12" in rest and "monarch/actor" not in rest


@contextlib.contextmanager
def memory_limit(limit):
    """Yields the file that puts a process under it."""
    for root, setting in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = Path("/sys/fs/cgroup", root, f"monarch-test-{os.getpid()}")
        with contextlib.suppress(OSError):
            group.mkdir()
            if (group / "cgroup.procs").exists() and (group / setting).exists():
                break
            group.rmdir()
    else:
        pytest.skip("needs the right to make a control group with a memory limit")
    try:
        (group / setting).write_text(str(limit))
        yield group / "cgroup.procs"
    finally:
        group.rmdir()


def test_an_out_of_memory_kill_is_called_one_and_a_later_kill_is_not(start_job):
    with memory_limit(300_000_000) as members:
        job = start_job(
            script(f"""
        open({str(members)!r}, "w").write("0")
        import monarch.actor, monarch.testing, queue
        faults = queue.Queue()
        monarch.actor.unhandled_fault_hook = faults.put

        class Hog(Actor):
            @endpoint
            def eat(self):
                return len([b"x" * 10_000_000 + bytes(n) for n in range(100)])

        procs = this_host().spawn_procs({{"gpus": 2}})
        hogs = procs.spawn("hogs", Hog)
        hogs.slice(gpus=0).eat.broadcast()
        print("out of memory" in faults.get().report())
        monarch.testing.kill(procs.slice(gpus=1))
        print("out of memory" in faults.get().report())
        """)
        )
        assert (job.wait(), job.stdout.split()) == (0, ["True", "False"]), job.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "wait",
    [
        "receiver.recv().get()",
        "time.sleep(3600)",
        "import asyncio; asyncio.run(asyncio.sleep(3600))",
        "threading.Thread(target=receiver.recv().exception).start()",
        "pass",
    ],
)
def test_an_unhandled_failure_ends_the_job_whatever_it_waits_for(start_job, wait):
    job = start_job(
        script(f"""
        import atexit
        atexit.register(print, "atexit ran")

        class Feeder(Actor):
            @endpoint
            def feed(self, port):
                if current_rank().rank == 0:
                    raise ValueError("no data" + " today")
                time.sleep(3600)

        port, receiver = Channel.open()
        feeders = this_host().spawn_procs({{"gpus": 2}}).spawn("feeders", Feeder)
        try:
            feeders.feed.broadcast(port)
            feeders.feed.broadcast(port)
            {wait}
        finally:
            print("finally ran")
        """)
    )
    # Far less than the ordinary time-outs, which the sleeping rank would use up.
    assert job.process.wait(9) == 1
    assert job.stdout == "finally ran\natexit ran\n"
    assert job.stderr.count("ValueError: no data today") == 1, job.stderr
    assert "KeyboardInterrupt" not in job.stderr


@pytest.mark.parametrize("then", ["workers.work.call().get()", "time.sleep(3600)"])
def test_a_constructors_error_is_the_first_thing_shown(start_job, then):
    job = start_job(
        script(f"""
        class Worker(Actor):
            def __init__(self):
                self.share = 1 / (current_rank().rank - 1)

            @endpoint
            def work(self): ...

        workers = this_host().spawn_procs({{"gpus": 3}}).spawn("workers", Worker)
        {then}
        """)
    )
    assert job.wait() == 1
    assert "Worker workers{'gpus': 1/3}" in job.stderr.splitlines()[0]
    assert "self.share = 1 / (current_rank().rank - 1)" in job.stderr
    assert job.stderr.count("ZeroDivisionError") == 1
    assert "monarch/actor" not in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("adverb", ["broadcast()", "call().get()"])
def test_a_crash_leads_the_report_of_the_ranks_that_it_took_down(start_job, adverb):
    job = start_job(
        script(f"""
        class Trainer(Actor):
            def __init__(self):
                sys.modules["torch"].distributed.init_process_group("gloo")

            @endpoint
            def step(self):
                import torch
                torch.distributed.barrier()
                if current_rank().rank == 2:
                    print("the marker", file=sys.stderr)
                    ctypes.string_at(0)
                torch.distributed.all_reduce(torch.ones(4))

        class Driver(Actor):
            @endpoint
            def run(self):
                procs = this_host().spawn_procs({{"gpus": 4}}, preload=["torch"])
                setup_torch_elastic_env(procs)
                procs.spawn("trainers", Trainer).step.{adverb}

        os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
        this_host().spawn_procs().spawn("driver", Driver).run.call_one().get()
        time.sleep(3600)
        """)
    )
    assert job.wait() == 1
    printed, report = job.stderr.split("Unhandled monarch error")
    assert printed == "[anon 2] the marker\n"
    assert len(report.splitlines()) < 40, report
    headline = report.splitlines()[0]
    for fact in ("trainers{'gpus': 2/4}", socket.gethostname(), "pid", "SIGSEGV"):
        assert fact in headline
    assert "the marker" in report and "other rank" in report
    if adverb == "broadcast()":
        assert re.search(r"other ranks? of trainers \([013, -]+\) then failed in step", report)


def test_many_ranks_with_one_error_make_one_entry(start_job):
    job = start_job(
        script("""
        class Loader(Actor):
            def __init__(self):
                raise FileNotFoundError(f"shard {current_rank().rank}")

            @endpoint
            def work(self): ...

        procs = this_host().spawn_procs({"gpus": 16})
        procs.initialized.get()
        procs.spawn("loaders", Loader)
        time.sleep(3600)
        """)
    )
    assert job.wait() == 1
    assert job.stderr.count("FileNotFoundError: shard") == 1
    assert re.search(r"\d+ other ranks of loaders \(.*\) failed in the same way", job.stderr)


class Shelf(Actor):
    def __init__(self):
        self.items = asyncio.Queue()

    @endpoint
    async def take(self):
        return await self.items.get()

    @concurrent_endpoint
    async def take_concurrently(self):
        return await self.items.get()

    @endpoint
    async def give(self, item):
        self.items.put_nowait(item)


def test_a_time_out_names_the_running_handler_and_the_message_behind_it(spawn_procs, wait_until):
    shelves = spawn_procs({"gpus": 2}).spawn("shelves", Shelf)
    taken = shelves.take_concurrently.call()
    shelves.give.broadcast(1)
    assert taken.get().values() == [1, 1]

    stuck = shelves.slice(gpus=1).take.call_one()
    given = shelves.give.call(2)

    def explanation():
        with pytest.raises(TimeoutError) as timeout:
            given.get(timeout=0.1)
        return re.search(
            r"1 of 2 .*1/2.* running take for [\d.]+ s; queued: give", str(timeout.value)
        )

    wait_until(explanation)
    stuck.cancel()
    given.get()


def test_a_frozen_proc_is_not_dead(spawn_procs, faults):
    procs = spawn_procs({"gpus": 2})
    ranks = procs.spawn("ranks", Rank)
    pids = ranks.pid.call().get().values()
    testing.freeze(ranks)
    first, second = (ranks.slice(gpus=rank).pid.call_one() for rank in range(2))
    with pytest.raises(TimeoutError, match="frozen"):
        first.get(timeout=0.3)
    testing.resume(procs.slice(gpus=0))
    assert first.get() == pids[0]
    assert not second.done()
    testing.kill(procs.slice(gpus=1))
    assert isinstance(second.exception(), SupervisionError)
    assert faults.get().crashed_ranks == [1]


def test_a_held_gil_is_not_death_and_hides_none(spawn_procs, faults):
    procs = spawn_procs({"gpus": 2})
    ranks = procs.spawn("ranks", Rank)
    pids = ranks.pid.call().get().values()
    testing.hold_gil(procs.slice(gpus=0), 1)
    testing.hold_gil(procs.slice(gpus=1), 3600)
    held, doomed = (ranks.slice(gpus=rank).pid.call_one() for rank in range(2))
    ranks.initialized.get()  # the runtime still answers
    testing.crash(procs.slice(gpus=1))
    assert "SIGSEGV" in str(doomed.exception())
    assert held.get() == pids[0]
    assert faults.get().crashed_ranks == [1]
    assert faults.empty()


class Sender(Actor):
    def __init__(self, returned):
        self.returned = returned

    @endpoint
    def tell(self, ranks):
        ranks.pid.broadcast()

    def _handle_undeliverable_message(self, envelope):
        if self.returned:
            self.returned.send((envelope.sender().actor_name, envelope.error_msg()))
        return bool(self.returned)


def test_a_message_to_a_stopped_actor_goes_back_to_its_sender(spawn_procs, faults):
    procs = spawn_procs()
    ranks = procs.spawn("ranks", Rank)
    ranks.stop("enough").get()
    port, returned = Channel.open()
    procs.spawn("careful", Sender, port).tell.broadcast(ranks)
    sender, reason = returned.recv().get()
    assert sender == "careful" and "enough" in reason

    procs.spawn("careless", Sender, None).tell.broadcast(ranks)
    failure = faults.get()
    assert failure.mesh_name == "careless" and "undeliverable message to" in failure.report()
    ranks.pid.broadcast()
    assert "undeliverable message to" in faults.get().report()


def test_an_unpicklable_global_is_named_at_spawn(run_script):
    done = run_script(
        script("""
        STATE = {"lock": threading.Lock()}

        def helper():
            return STATE

        class Worker(Actor):
            @endpoint
            def work(self):
                return helper()

        this_host().spawn_procs().spawn("workers", Worker)
        """)
    )
    assert re.search(r"TypeError: .*lock.* the global 'STATE', which helper uses", done.stderr)
