"""These tests cover how endpoints are defined and called, and the order in which they run."""

import asyncio
import logging
import os
import pickle
import random
import threading

import pytest

from monarch.actor import (
    Actor,
    ActorMesh,
    Channel,
    as_endpoint,
    concurrent_endpoint,
    current_rank,
    endpoint,
    send,
    this_proc,
)


class Journal(Actor):
    def __init__(self):
        self.entries = []
        self.thread = threading.get_ident()

    @endpoint
    def add(self, entry):
        self.entries.append(entry)
        return current_rank().rank

    @endpoint(instrument=False)
    def read(self):
        return self.entries

    @endpoint
    def run(self, function, *args):
        return function(self, *args)

    @endpoint(explicit_response_port=True)
    def with_port(self, port, function):
        function(port)
        return "ignored"

    def count(self, start=0):
        return start + len(self.entries)


class Gate(Actor):
    def __init__(self):
        self.events = []
        self.opened = asyncio.Event()
        self.doorman = asyncio.create_task(self.opened.wait())

    @endpoint
    async def step(self, name):
        self.events.append(f"start {name}")
        for _ in range(100):
            await asyncio.sleep(0)
        self.events.append(f"end {name}")
        return self.events

    @concurrent_endpoint
    async def wait(self, name):
        self.events.append(name)
        await self.opened.wait()
        return self.events

    @concurrent_endpoint(explicit_response_port=True)
    async def wait_with_port(self, port):
        await self.opened.wait()
        port.send("through")

    @endpoint
    async def open(self):
        self.opened.set()
        return await self.doorman

    @endpoint(explicit_response_port=True)
    async def reply_early(self, port):
        port.send("early")
        await asyncio.sleep(0.05)
        self.events.append("returned")


def plain(self):
    return "plain"


async def coroutine(self):
    pass


def actor_class(**members):
    return type("Made", (Actor,), members)


def open_channel(self):
    """Opens a channel in an actor and returns its port. `block` waits for a message on it."""
    port, self.receiver = Channel.open()
    return port


def block(self):
    return self.receiver.recv().get()


@pytest.fixture
def journal(spawn_procs):
    return spawn_procs().spawn("journal", Journal)


@pytest.fixture
def journals(spawn_procs):
    return spawn_procs({"gpus": 3}).spawn("journals", Journal)


@pytest.fixture
def gate(spawn_procs):
    return spawn_procs().spawn("gate", Gate)


@pytest.mark.parametrize(
    "members",
    [
        {"a": endpoint(plain), "b": endpoint(coroutine)},
        {"a": endpoint(plain), "__cleanup__": coroutine},
        {"a": endpoint(coroutine), "__cleanup__": plain},
        *({name: endpoint(plain)} for name in ["slice", "size", "stop", "initialized", "extent"]),
    ],
    ids="+".join,
)
def test_spawn_refuses_mixed_kinds_and_reserved_names(members):
    with pytest.raises(ValueError):
        this_proc().spawn("made", actor_class(**members))


@pytest.mark.parametrize("name", ["send", "get", "name", "list", "print"])
def test_everyday_names_can_be_endpoints(name):
    def method(self):
        return name

    method.__name__ = name
    actor = this_proc().spawn("made", actor_class(**{name: endpoint(method)}))
    assert getattr(actor, name).call_one().get() == name


@pytest.mark.parametrize("method", [plain, endpoint(coroutine)])
def test_only_a_bare_coroutine_can_be_concurrent(method):
    with pytest.raises(ValueError):
        concurrent_endpoint(method)


def test_endpoints_are_inherited_and_can_be_overridden(spawn_procs):
    class Reversed(Journal):
        @endpoint
        def read(self):
            return self.entries[::-1]

    journal = spawn_procs().spawn("journal", Reversed)
    journal.add.broadcast(1)
    journal.add.broadcast(entry=2)
    assert journal.read.call_one().get() == [2, 1]


def test_an_actor_has_a_logger_that_it_can_replace(journal):
    def look(self):
        original, self.logger = self.logger, "mine"
        return original.name, original.level, self.logger

    assert journal.run.call_one(look).get() == ("Journal", logging.DEBUG, "mine")


def test_an_endpoint_is_not_callable_inside_its_actor(journal):
    error = journal.run.call_one(lambda self: self.read()).exception()
    assert isinstance(error.exception, TypeError)


def test_other_methods_need_as_endpoint(journal):
    assert isinstance(journal, ActorMesh)
    with pytest.raises(AttributeError):
        _ = journal.missing
    with pytest.raises(RuntimeError):
        journal.count()
    with pytest.raises(ValueError):
        as_endpoint(journal.add)
    assert as_endpoint(journal.count).call_one(start=5).get() == 5


@pytest.mark.parametrize("adverb", ["call", "call_one", "broadcast", "choose", "stream"])
def test_every_adverb_checks_snapshots_and_sends_at_once(journal, adverb):
    add = getattr(journal.add, adverb)
    with pytest.raises(TypeError):
        add()
    with pytest.raises(TypeError):
        add(1, colour="teal")
    with pytest.raises(TypeError):
        add(threading.Lock())
    entry = ["before"]
    add(entry)
    entry[0] = "after"
    assert journal.read.call_one().get() == [["before"]]


def test_call_gathers_a_value_from_each_member_of_the_view(journals):
    ranks = journals.slice(gpus=slice(0, 3, 2)).add.call("x").get()
    assert (ranks.sizes, ranks.values()) == ({"gpus": 2}, [0, 1])
    assert journals.add.broadcast("y") is None
    assert journals.read.call().get().values() == [["x", "y"], ["y"], ["x", "y"]]


def test_call_one_needs_exactly_one_member(journals):
    with pytest.raises(ValueError):
        journals.read.call_one()
    assert journals.slice(gpus=slice(1, 2)).read.call_one().get() == []


def test_choose_delivers_to_one_member_of_the_view(journals):
    ranks = [journals.slice(gpus=slice(1, 3)).add.choose(n).get() for n in range(20)]
    expected = [[n for n in range(20) if ranks[n] == rank] for rank in range(2)]
    assert journals.read.call().get().values() == [[], *expected]


def test_choose_avoids_members_with_calls_outstanding(journals):
    ports = journals.run.call(open_channel).get().values()
    blocked = [journals.run.choose(block) for _ in range(2)]
    try:
        assert len({journals.add.choose(n).get(timeout=10) for n in range(20)}) == 1
    finally:
        for port in ports * 2:
            port.send("go")
    assert [future.get() for future in blocked] == ["go", "go"]


def test_stream_yields_replies_as_they_arrive(journals):
    ports = journals.run.call(open_channel).get().values()
    for rank, future in zip([2, 0, 1], journals.run.stream(block), strict=True):
        ports[rank].send(rank)
        assert future.get() == rank


def test_values_are_copied_even_within_a_process():
    journal, entry = this_proc().spawn("journal", Journal), []
    journal.add.call_one(entry).get()
    journal.run.call_one(lambda self: self.entries[0].append("actor's")).get()
    journal.read.call_one().get().append("caller's")
    assert (entry, journal.read.call_one().get()) == ([], [["actor's"]])


def test_classes_of_the_main_script_travel_by_value(run_script):
    result = run_script("""
        from dataclasses import dataclass
        from monarch.actor import Actor, endpoint, this_host

        @dataclass
        class Batch:
            size: int

        class Doubler(Actor):
            @endpoint
            def double(self, batch):
                assert isinstance(batch, Batch)
                return Batch(batch.size * 2)

        doublers = this_host().spawn_procs({"gpus": 2}).spawn("doublers", Doubler)
        for size in range(3):
            assert doublers.double.call(Batch(size)).get().values() == [Batch(size * 2)] * 2
    """)
    assert result.returncode == 0, result.stderr


def test_handles_travel_anywhere_in_a_message_even_before_they_are_ready(spawn_procs, journals):
    def write_to_partner(self, nested):
        partner = nested["peers"][0].slice(**current_rank())
        partner.add.call_one(current_rank().rank).get()
        return partner

    peers = spawn_procs({"gpus": 3}).spawn("peers", Journal)
    partners = journals.run.call(write_to_partner, {"peers": [peers]}).get()
    assert peers.read.call().get().values() == [[0], [1], [2]]
    assert partners.item(gpus=2).read.call_one().get() == [2]
    relayed = journals.run.choose(lambda _, mesh: mesh.item(gpus=1).read.call_one().get(), partners)
    assert relayed.get() == [1]


def test_a_handle_survives_plain_pickling(journals):
    copy = pickle.loads(pickle.dumps(journals.slice(gpus=slice(1, 3))))
    copy.add.call("x").get()
    assert journals.read.call().get().values() == [[], ["x"], ["x"]]


def test_an_actor_keeps_one_thread_and_a_sync_endpoint_sees_no_loop(journal):
    assert journal.run.call_one(lambda self: self.thread == threading.get_ident()).get()
    error = journal.run.call_one(lambda _: asyncio.get_running_loop()).exception()
    assert isinstance(error.exception, RuntimeError)


def test_a_blocked_actor_does_not_stall_others_in_its_proc(spawn_procs):
    procs = spawn_procs()
    stuck, free = procs.spawn("stuck", Journal), procs.spawn("free", Journal)
    port = stuck.run.call_one(open_channel).get()
    blocked = stuck.run.call_one(block)
    free.run.call_one(lambda _: port.send("go")).get()
    assert blocked.get() == "go"


def test_one_senders_messages_keep_their_order_across_adverbs_and_slices(journals):
    rng, expected = random.Random(0), [[], [], []]
    for number in range(500):
        start = rng.randrange(3)
        chosen = slice(start, rng.randint(start + 1, 3), rng.randint(1, 2))
        add, reached = journals.slice(gpus=chosen).add, expected[chosen]
        adverbs = [add.call, add.broadcast, add.stream, lambda n, add=add: send(add, (n,), {})]
        rng.choice(adverbs + [add.call_one, add.choose] * (len(reached) == 1))(number)
        for entries in reached:
            entries.append(number)
    assert journals.read.call().get().values() == expected


def test_messages_between_actors_arrive_once_and_in_each_senders_order(journals, spawn_procs):
    def write(_):
        for number in range(100):
            view = journals if number % 3 else journals.slice(gpus=0)
            view.add.broadcast((os.getpid(), number))
        journals.read.call().get()
        return os.getpid()

    pids = spawn_procs({"gpus": 2}).spawn("writers", Journal).run.call(write).get().values()
    entries = journals.read.call().get().item(gpus=0)
    for pid in pids:
        assert [number for writer, number in entries if writer == pid] == list(range(100))


def test_async_endpoints_run_one_at_a_time(gate):
    gate.step.broadcast("a")
    assert gate.step.call_one("b").get() == ["start a", "end a", "start b", "end b"]


def test_a_task_made_in_init_lives_on(gate):
    assert gate.open.call_one().get() is True


def test_concurrent_endpoints_start_in_order_and_overlap(gate):
    waiters = [gate.wait.call_one(number) for number in range(20)]
    ported = gate.wait_with_port.call_one()
    gate.open.broadcast()
    events = [waiter.get() for waiter in waiters][-1]
    assert (events, ported.get()) == (list(range(20)), "through")


def test_an_early_reply_does_not_free_the_actor(gate):
    assert gate.reply_early.call_one().get() == "early"
    assert gate.step.call_one("next").get()[0] == "returned"


def test_an_explicit_port_answers_from_any_thread(journals):
    def reply_from_a_thread(port):
        threading.Thread(target=port.send, args=[current_rank().rank]).start()

    assert journals.with_port.call(reply_from_a_thread).get().values() == [0, 1, 2]


def test_another_actor_can_answer_later_through_the_port(journal, spawn_procs):
    delegate = spawn_procs().spawn("delegate", Journal)
    handed_over, receiver = Channel.open()
    reply = journal.with_port.call_one(handed_over.send)
    port = receiver.recv().get()
    with pytest.raises(TimeoutError):
        reply.get(timeout=0.01)
    delegate.run.broadcast(lambda _: port.send("delegated"))
    assert reply.get() == "delegated"


def test_an_exception_sent_to_the_port_is_raised_unwrapped(journal):
    reply = journal.with_port.call_one(lambda port: port.exception(KeyError("shard")))
    with pytest.raises(KeyError, match="shard"):
        reply.get()


def test_under_broadcast_the_port_drops_values_and_raises_exceptions(journal):
    report, reports = Channel.open()

    def use(port):
        port.send("dropped")
        try:
            port.exception(KeyError("shard"))
        except Exception as error:
            report.send(error)

    journal.with_port.broadcast(use)
    assert isinstance(reports.recv().get(), KeyError)
