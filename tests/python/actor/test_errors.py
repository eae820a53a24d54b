"""Each kind of error decides what the caller sees, which actor dies and who is told."""

import asyncio
import os
import pickle
import re
import signal
import sys
import threading

import pytest

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    MeshFailure,
    SupervisionError,
    concurrent_endpoint,
    context,
    current_rank,
    endpoint,
    send,
    this_proc,
)


class Fragile(Actor):
    def __init__(self, on_init=int):
        on_init()
        self.calls = 0

    @endpoint
    def run(self, function):
        self.calls += 1
        return function()

    @endpoint
    def count(self):
        return self.calls

    @endpoint(explicit_response_port=True)
    def run_with_port(self, port, function):
        function()


class Concurrent(Actor):
    @concurrent_endpoint
    async def run(self, function):
        return function()

    @concurrent_endpoint(explicit_response_port=True)
    async def run_with_port(self, port, function):
        function()


class Owner(Actor):
    def __init__(self, procs, decide):
        self.child = procs.spawn("child", Fragile)
        self.decide = decide
        self.reports = asyncio.Queue()

    @endpoint
    async def break_child(self):
        self.child.run.broadcast(jam)
        return await self.reports.get()

    def __supervise__(self, failure):
        verdict = self.decide()
        if verdict:
            self.reports.put_nowait(failure.report())
        return verdict


class AsyncOwner(Owner):
    async def __supervise__(self, failure):
        await asyncio.sleep(0)
        return super().__supervise__(failure)


class Unloadable:
    def __reduce__(self):
        return jam, ()


def jam():
    raise ValueError("paper jam")


def next_report(faults):
    return faults.get(timeout=60).report()


@pytest.fixture
def fragile(spawn_procs):
    return spawn_procs().spawn("printer", Fragile)


def test_an_actor_error_carries_the_exception_and_its_traceback(fragile):
    def chained():
        try:
            jam()
        except ValueError as cause:
            raise KeyError("tray") from cause

    error = fragile.run.call_one(chained).exception()
    assert isinstance(error, ActorError) and not isinstance(error, KeyError)
    assert (type(error.exception), error.exception.args) == (KeyError, ("tray",))
    assert "printer.run" in error.message and error.message in str(error)
    for fact in ("in chained", "in jam", "ValueError: paper jam", "KeyError: 'tray'"):
        assert fact in error.exception_formatted and fact in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_an_actor_error_can_be_made_by_hand():
    error = ActorError(KeyError("tray"), "printing failed")
    assert isinstance(error.exception, KeyError) and "printing failed" in str(error)
    assert issubclass(SupervisionError, RuntimeError)


def test_errors_nest_along_a_chain_of_calls(fragile, spawn_procs):
    front = spawn_procs().spawn("front", Fragile)
    error = front.run.call_one(lambda: fragile.run.call_one(jam).get()).exception()
    assert isinstance(error.exception, ActorError)
    assert isinstance(error.exception.exception, ValueError)
    assert all(fact in str(error) for fact in ("front.run", "printer.run", "paper jam"))


def test_an_exception_with_a_reply_route_leaves_the_actor_intact(fragile):
    run = fragile.run
    for future in (run.call(jam), run.call_one(jam), run.choose(jam), *run.stream(jam)):
        with pytest.raises(ActorError, match="paper jam"):
            future.get()
    assert fragile.count.call_one().get() == 4


def test_call_raises_the_lowest_ranks_error_and_stream_raises_each(spawn_procs):
    def fail_above_zero():
        if current_rank().rank:
            raise KeyError(current_rank().rank)

    actors = spawn_procs({"gpus": 3}).spawn("actors", Fragile)
    assert actors.run.call(fail_above_zero).exception().exception.args == (1,)
    errors = [future.exception() for future in actors.run.stream(fail_above_zero)]
    assert sorted(error.exception.args[0] if error else 0 for error in errors) == [0, 1, 2]


@pytest.mark.parametrize("argument", [Unloadable(), threading.Lock])
def test_an_argument_or_result_that_cannot_travel_fails_only_its_call(fragile, argument):
    with pytest.raises(ActorError):
        fragile.run.call_one(argument).get()
    assert fragile.run.call_one(int).get() == 0


def test_an_exception_that_cannot_be_pickled_still_ends_its_call(fragile, faults):
    def fail():
        raise ValueError("paper" + " jam", threading.Lock())

    with pytest.raises((ActorError, SupervisionError), match="paper jam"):
        fragile.run.call_one(fail).get()


def test_an_exception_in_a_concurrent_endpoint_reaches_the_caller(spawn_procs):
    actor = spawn_procs().spawn("printer", Concurrent)
    assert isinstance(actor.run.call_one(jam).exception().exception, ValueError)
    assert actor.run.call_one(int).get() == 0


@pytest.mark.parametrize("kind", [Fragile, Concurrent])
@pytest.mark.parametrize("adverb", ["broadcast", "send"])
def test_an_exception_with_no_reply_route_fails_the_actor(spawn_procs, faults, kind, adverb):
    actor = spawn_procs().spawn("printer", kind)
    if adverb == "send":
        send(actor.run, (jam,), {})
    else:
        actor.run.broadcast(jam)
    failure = faults.get(timeout=60)
    assert isinstance(failure, MeshFailure) and not isinstance(failure, BaseException)
    assert "printer" in failure.mesh_name and "paper jam" in str(failure)
    assert all(fact in failure.report() for fact in (f"{kind.__name__} printer", "in jam"))
    with pytest.raises(SupervisionError, match=r"(?s)printer\.run.*paper jam"):
        actor.run.call_one(int).get()


@pytest.mark.parametrize("kind", [Fragile, Concurrent])
def test_an_exception_that_escapes_an_explicit_port_fails_the_actor(spawn_procs, faults, kind):
    actor = spawn_procs().spawn("printer", kind)
    with pytest.raises(SupervisionError):
        actor.run_with_port.call_one(jam).get()
    assert "paper jam" in next_report(faults)


@pytest.mark.parametrize("kind", [Fragile, Concurrent])
def test_system_exit_fails_the_actor(spawn_procs, faults, kind):
    actor = spawn_procs().spawn("printer", kind)
    with pytest.raises(SupervisionError):
        actor.run.call_one(lambda: sys.exit("out of ink")).get()
    assert "out of ink" in next_report(faults)


def test_a_failed_init_is_reported_for_each_rank_without_a_call(spawn_procs, faults):
    actors = spawn_procs({"gpus": 2}).spawn("printers", Fragile, jam)
    failures = [faults.get(timeout=60) for _ in range(2)]
    assert all("paper jam" in failure.report() for failure in failures)
    with pytest.raises(SupervisionError, match="paper jam"):
        actors.count.call().get()
    assert sorted(list(failure.crashed_ranks) for failure in failures) == [[0], [1]]


@pytest.mark.parametrize("method", ["abort", "kill"])
def test_an_actor_can_fail_itself_with_a_reason(fragile, faults, method):
    reply = fragile.run.call_one(lambda: getattr(context().actor_instance, method)("out of ink"))
    assert isinstance(reply.exception(), SupervisionError | None)
    assert "out of ink" in next_report(faults)
    with pytest.raises(SupervisionError):
        fragile.count.call_one().get()


@pytest.mark.parametrize(
    ("die", "cause"),
    [
        (lambda: os._exit(87), r"\b87\b"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), r"KILL|\b9\b"),
    ],
    ids=["exit", "signal"],
)
def test_a_dead_proc_ends_the_calls_of_every_actor_in_it(spawn_procs, faults, die, cause):
    procs = spawn_procs()
    bystander, culprit = procs.spawn("bystander", Fragile), procs.spawn("culprit", Fragile)
    unanswered = bystander.run_with_port.call_one(int)
    bystander.count.call_one().get()
    for future in (culprit.run.call_one(die), culprit.count.call(), unanswered):
        with pytest.raises(SupervisionError):
            future.get()
    assert re.search(cause, next_report(faults))
    procs.stop().get()
    assert spawn_procs().spawn("successor", Fragile).count.call_one().get() == 0


def test_a_failure_ends_a_call_that_other_ranks_have_not_answered(spawn_procs, faults):
    actors = spawn_procs({"gpus": 2}).spawn("printers", Fragile)
    reply = actors.run_with_port.call(lambda: current_rank().rank and jam())
    with pytest.raises(SupervisionError):
        reply.get()
    assert "paper jam" in next_report(faults)


def test_only_views_with_the_failed_rank_stop_working(spawn_procs, faults):
    procs = spawn_procs({"gpus": 3})
    actors, neighbours = procs.spawn("printers", Fragile), procs.spawn("neighbours", Fragile)
    actors.slice(gpus=1).run.broadcast(jam)
    assert "{'gpus': 1/3}" in next_report(faults)
    for view in (actors, actors.slice(gpus=1), actors.slice(gpus=slice(1, 3))):
        with pytest.raises(SupervisionError):
            view.count.call().get()
    assert actors.slice(gpus=slice(0, 3, 2)).count.call().get().values() == [0, 0]
    assert neighbours.count.call().get().values() == [0, 0, 0]


def test_a_call_to_a_dead_mesh_raises_and_harms_nobody(fragile, spawn_procs, faults):
    holder = spawn_procs().spawn("holder", Fragile)
    fragile.run.broadcast(jam)
    next_report(faults)
    error = holder.run.call_one(lambda: fragile.count.call_one().get()).exception()
    assert isinstance(error.exception, SupervisionError)
    assert holder.count.call_one().get() == 1
    assert faults.empty()


def test_a_failed_actor_does_not_block_new_spawns_in_its_proc(spawn_procs, faults):
    procs = spawn_procs()
    procs.spawn("printer", Fragile, jam)
    next_report(faults)
    assert procs.spawn("printer", Fragile).count.call_one().get() == 0


def test_a_failed_actor_takes_down_what_it_owns(fragile, faults, wait_until):
    child = fragile.run.call_one(lambda: this_proc().spawn("child", Fragile)).get()
    fragile.run.broadcast(jam)
    next_report(faults)
    assert isinstance(wait_until(lambda: child.count.call_one().exception()), SupervisionError)


def test_a_reply_sent_before_a_death_is_delivered(fragile, faults):
    port, receiver = Channel.open()
    reply = fragile.count.call_one()
    fragile.run.broadcast(lambda: (port.send("last words"), os._exit(1)))
    next_report(faults)
    assert (reply.get(), receiver.recv().get(timeout=10)) == (0, "last words")


@pytest.mark.parametrize("kind", [Owner, AsyncOwner])
def test_supervise_handles_a_failure_while_an_endpoint_is_suspended(spawn_procs, kind):
    owner = spawn_procs().spawn("owner", kind, spawn_procs(), lambda: True)
    assert "paper jam" in owner.break_child.call_one().get()


@pytest.mark.parametrize(
    ("decide", "also"),
    [(lambda: False, ""), (lambda: None, ""), (lambda: 1 / 0, "division by zero")],
    ids=["false", "none", "raises"],
)
def test_an_unhandled_failure_climbs_with_its_first_cause(spawn_procs, faults, decide, also):
    owner = spawn_procs().spawn("owner", Owner, spawn_procs(), decide)
    with pytest.raises(SupervisionError):
        owner.break_child.call_one().get()
    report = next_report(faults)
    assert all(fact in report for fact in ("Fragile child", "paper jam", also))


def test_an_owner_without_supervise_fails_with_its_child(fragile, faults):
    fragile.run.broadcast(lambda: this_proc().spawn("child", Fragile, jam))
    assert "paper jam" in next_report(faults)
    with pytest.raises(SupervisionError):
        fragile.count.call_one().get()


@pytest.mark.parametrize("hook", ["pass", "monarch.actor.unhandled_fault_hook = lambda _: 1 / 0"])
def test_a_failure_that_the_controller_does_not_handle_ends_it_in_good_order(run_script, hook):
    result = run_script(f"""
        import atexit
        import monarch.actor
        from monarch.actor import Actor, Channel, endpoint, this_host

        class Printer(Actor):
            @endpoint
            def jam(self):
                raise ValueError("paper" + " jam")

        {hook}
        atexit.register(print, "atexit ran")
        port, receiver = Channel.open()
        try:
            this_host().spawn_procs().spawn("printer", Printer).jam.broadcast()
            receiver.recv().get()
        finally:
            print("finally ran")
    """)
    assert "finally ran" in result.stdout and "atexit ran" in result.stdout
    assert "paper jam" in result.stderr
    assert result.returncode == 1
    assert "KeyboardInterrupt" not in result.stderr
