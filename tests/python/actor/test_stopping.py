"""A stop is graceful, and runs `__cleanup__`."""

import asyncio
import pickle
import threading
import time

import pytest

from monarch.actor import (
    Actor,
    Channel,
    SupervisionError,
    concurrent_endpoint,
    context,
    endpoint,
    this_host,
    this_proc,
)
from monarch.config import configured


class Log:
    """Lines in a file, which outlasts the processes that write it."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, line):
        with self.path.open("a") as file:
            print(line, file=file)

    def lines(self):
        return self.path.read_text().splitlines()


class Tidy(Actor):
    def __init__(self, log, name="tidy", last_words=None):
        self.log, self.name, self.last_words = log, name, last_words

    @endpoint
    def note(self, line):
        self.log.add(line)

    @endpoint
    def run(self, function):
        return function()

    def __cleanup__(self, exc):
        if self.last_words:
            self.last_words()
        self.log.add(f"{self.name} cleanup: {exc}")


class Busy(Actor):
    def __init__(self, log):
        self.log = log
        self.child = this_proc().spawn("child", Tidy, log, "child")
        self.task = asyncio.create_task(self._linger("task"))

    async def _linger(self, name):
        try:
            await asyncio.Event().wait()
        finally:
            self.log.add(f"{name} cancelled")

    @concurrent_endpoint
    async def linger(self):
        await self.child.note.call_one("started")
        self.log.add("lingering")
        await self._linger("endpoint")

    async def __cleanup__(self, exc):
        await asyncio.sleep(0)
        self.log.add(f"busy cleanup: {exc}")


class Stuck(Actor):
    def __init__(self, started):
        started.send(None)
        threading.Event().wait()

    @endpoint
    def ping(self):
        pass


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.mark.parametrize("stopped", ["actor", "procs"])
def test_stop_drains_the_queue_then_cleans_up_then_refuses_calls(spawn_procs, log, stopped):
    procs = spawn_procs()
    actor = procs.spawn("tidy", Tidy, log)
    actor.run.call(int).get()
    actor.run.broadcast(lambda: time.sleep(0.1))  # so that the calls queue up
    replies = [actor.note.call_one(number) for number in range(50)]
    (actor if stopped == "actor" else procs).stop().get()
    assert log.lines() == [*map(str, range(50)), "tidy cleanup: None"]
    assert [reply.get() for reply in replies] == [None] * 50
    with pytest.raises(SupervisionError):
        actor.note.call_one("late").get()


def test_stopping_actors_twice_cleans_up_once_and_spares_their_procs(spawn_procs, log):
    procs = spawn_procs({"gpus": 2})
    actors, others = procs.spawn("tidy", Tidy, log), procs.spawn("others", Tidy, log)
    actors.run.call(int).get()
    actors.stop("enough").get()
    actors.stop().get()
    others.note.call("alive").get()
    assert log.lines() == ["tidy cleanup: None"] * 2 + ["alive"] * 2


def test_stop_starts_without_being_awaited(spawn_procs, log, wait_until):
    actor = spawn_procs().spawn("tidy", Tidy, log)
    actor.run.call(int).get()
    actor.stop()
    assert wait_until(log.lines) == ["tidy cleanup: None"]


def test_a_reference_cannot_stop_actors(spawn_procs, log):
    actors = spawn_procs({"gpus": 1}).spawn("tidy", Tidy, log)
    for reference in (actors.slice(gpus=0), pickle.loads(pickle.dumps(actors))):
        with pytest.raises(NotImplementedError):
            reference.stop().get()
    actors.note.call("alive").get()


def test_stop_ends_children_then_endpoints_then_the_actor_then_tasks(spawn_procs, log, wait_until):
    busy = spawn_procs().spawn("busy", Busy, log)
    reply = busy.linger.call_one()
    wait_until(lambda: "lingering" in log.lines())
    busy.stop().get()
    wait_until(lambda: "task cancelled" in log.lines())
    assert log.lines()[2:] == [
        "child cleanup: None",
        "endpoint cancelled",
        "busy cleanup: None",
        "task cancelled",
    ]
    with pytest.raises(SupervisionError):
        reply.get()


def test_an_owner_stops_its_actors_wherever_they_live(spawn_procs, log):
    borrowed = spawn_procs()

    def spawn_children():
        homes = (borrowed, this_host().spawn_procs())
        children = [procs.spawn("child", Tidy, log, "child") for procs in homes]
        for child in children:
            child.run.call_one(int).get()
        return children

    parent = spawn_procs().spawn("parent", Tidy, log, "parent")
    children = parent.run.call_one(spawn_children).get()
    parent.stop().get()
    assert log.lines() == ["child cleanup: None"] * 2 + ["parent cleanup: None"]
    for child in children:
        with pytest.raises(SupervisionError):
            child.note.call_one("late").get()
    borrowed.spawn("lodger", Tidy, log).note.call_one("alive").get()


def test_cleanup_can_call_actors_that_it_does_not_own(spawn_procs, log):
    peer = spawn_procs().spawn("peer", Tidy, log)
    actor = spawn_procs().spawn("tidy", Tidy, log, "tidy", lambda: peer.note.call("bye").get())
    actor.run.call(int).get()
    actor.stop().get()
    assert log.lines() == ["bye", "tidy cleanup: None"]


def test_an_actor_can_stop_itself_alone(spawn_procs, log, wait_until):
    actors = spawn_procs({"gpus": 2}).spawn("tidy", Tidy, log)
    actors.slice(gpus=0).run.call_one(lambda: context().actor_instance.stop("done")).get()
    assert wait_until(log.lines) == ["tidy cleanup: None"]
    actors.slice(gpus=1).note.call_one("alive").get()
    with pytest.raises(SupervisionError):
        actors.slice(gpus=0).note.call_one("late").get()


def test_cleanup_is_told_of_a_failure(spawn_procs, log, faults, wait_until):
    spawn_procs().spawn("tidy", Tidy, log).run.broadcast(lambda: 1 / 0)
    faults.get(timeout=60)
    wait_until(lambda: "division by zero" in "".join(log.lines()))


def test_cleanup_is_skipped_when_init_failed(spawn_procs, log, faults):
    class Unfinished(Tidy):
        def __init__(self):
            super().__init__(log)
            raise KeyError("shard")

    procs = spawn_procs()
    procs.spawn("unfinished", Unfinished)
    faults.get(timeout=60)
    procs.stop().get()
    assert log.lines() == []


def test_an_exception_in_cleanup_is_a_failure(spawn_procs, log, faults):
    actor = spawn_procs().spawn("tidy", Tidy, log, last_words=lambda: 1 / 0)
    actor.run.broadcast(lambda: context().actor_instance.stop())
    assert "division by zero" in faults.get(timeout=60).report()


def test_stop_completes_when_cleanup_raises(spawn_procs, log, faults):
    actor = spawn_procs().spawn("tidy", Tidy, log, last_words=lambda: 1 / 0)
    actor.run.call(int).get()
    assert actor.stop().exception() is None


def test_stop_completes_for_an_actor_stuck_in_init(spawn_procs, faults):
    started, receiver = Channel.open()
    with configured(stop_actor_timeout="200ms", process_exit_timeout="200ms"):
        procs = spawn_procs()
        stuck = procs.spawn("stuck", Stuck, started)
        receiver.recv().get()
        stuck.stop().get()
        procs.stop().get()


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pass", "shutdown_context().get(); shutdown_context().get()"])
def test_the_end_of_the_script_waits_for_queued_messages_and_cleanup(run_script, log, ending):
    result = run_script(f"""
        import pathlib, time
        from monarch.actor import Actor, endpoint, shutdown_context, this_host

        class Slow(Actor):
            @endpoint
            def keep(self, text):
                self.text = text

            def __cleanup__(self, exc):
                time.sleep(1.2)  # longer than Monarch allows at exit
                pathlib.Path("{log.path}").write_text(self.text)

        this_host().spawn_procs().spawn("slow", Slow).keep.broadcast("saved")
        {ending}
    """)
    assert (result.returncode, log.lines()) == (0, ["saved"]), result.stderr


class SlowToFree(Actor):
    def __init__(self, path):
        self.path = path

    def __del__(self):
        time.sleep(0.1)
        self.path.touch()


def test_a_proc_exits_only_when_its_actors_have_been_freed(tmp_path):
    procs = this_host().spawn_procs()
    procs.spawn("slow", SlowToFree, tmp_path / "freed").initialized.get()
    procs.stop().get()
    assert (tmp_path / "freed").exists()
