"""Messages go down a tree of hosts, and arrive once and in order whatever happens to it."""

import asyncio
import os
import random
import sys
import time
from concurrent.futures import CancelledError

import cloudpickle
import numpy as np
import pytest
from hosts import SLACK_S, Probe, homes, peers, port_of, run_on, wait_for_file

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    MailboxFull,
    SupervisionError,
    current_rank,
    endpoint,
    send,
)
from monarch.config import configured

cloudpickle.register_pickle_by_value(sys.modules[__name__])

HOSTS = 10
PARENTS = {4: 3, 9: 8}  # the controller dials the other eight
RELAY, LEAF = 3, 4


class Tree:
    """Hosts that are each reached through a `Relay`."""

    def __init__(self, cluster, **options):
        self.workers = cluster.workers(HOSTS)
        self.links = [cluster.relay(worker) for worker in self.workers]
        self.hosts = cluster.attach(self.links, **options)
        self.procs = self.hosts.spawn_procs(name="pool")
        self.probes = self.procs.spawn("probes", Probe)
        assert homes(self.probes, self.workers) == list(range(HOSTS))
        ports = [port_of(link.address) for link in self.links]
        self.parents = {
            ports.index(port): index
            for index, worker in enumerate(self.workers)
            for _, port in peers(worker.pid)
            if port in ports
        }

    def traffic(self):
        return np.array([link.bytes_forwarded for link in self.links])


class Sleeper(Actor):
    def __init__(self):
        self.cancelled = False

    @endpoint
    async def sleep(self, started):
        started.send(None)
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            self.cancelled = True
            raise

    @endpoint
    async def was_cancelled(self):
        return self.cancelled


@pytest.fixture(scope="module")
def tree(shared_cluster):
    return Tree(shared_cluster)


@pytest.fixture
def probes(tree):
    probes = tree.procs.spawn("fresh", Probe)
    yield probes
    probes.stop().get()


def rank():
    return current_rank().rank


def scatter(probes, numbers, spared=None):
    """Sends each number to a random view. Returns what each host is to have seen."""
    expected, calls = [[] for _ in range(HOSTS)], []
    for number in numbers:
        choice = random.Random(number)
        first = choice.randrange(HOSTS)
        last = choice.choice([first, choice.randrange(first, HOSTS), HOSTS - 1])
        chosen = slice(first, last + 1, choice.choice([1, 1, 2, 3]))
        payload = bytes(choice.choices([0, 2000, 300_000], [30, 9, 1])[0])
        note = probes.slice(hosts=chosen).note
        if number % 3 or spared in range(HOSTS)[chosen]:
            note.broadcast(number, payload)
        else:
            calls.append(note.call(number, payload))
        for seen in expected[chosen]:
            seen.append(number)
    return expected, calls


def joined(batches):
    for _, calls in batches:
        for call in calls:
            call.get(timeout=30)
    return [[n for expected, _ in batches for n in expected[host]] for host in range(HOSTS)]


def test_the_controller_dials_eight_hosts_and_they_dial_the_rest(tree):
    assert tree.parents == PARENTS


def test_a_large_argument_crosses_each_link_of_the_tree_once(tree, probes):
    before = tree.traffic()
    assert run_on(probes, len, bytes(4 << 20)) == [4 << 20] * HOSTS
    assert list((tree.traffic() - before) >> 20) == [4] * HOSTS


def test_a_message_to_one_host_takes_only_the_links_above_it(tree, probes):
    before = tree.traffic()
    assert probes.slice(hosts=LEAF).run.call_one(len, bytes(1 << 20)).get() == 1 << 20
    assert list(np.flatnonzero((tree.traffic() - before) >> 20)) == [RELAY, LEAF]


def test_a_call_gives_each_rank_its_own_reply(probes):
    assert run_on(probes, rank) == list(range(HOSTS))
    assert run_on(probes, lambda: rank() // 4) == [host // 4 for host in range(HOSTS)]
    assert run_on(probes.slice(hosts=slice(1, HOSTS, 3)), rank) == [0, 1, 2]
    grid = probes.split(hosts=("racks", "slots"), slots=5)
    assert run_on(grid.slice(slots=4), os.getpid) == run_on(probes, os.getpid)[4::5]


def test_large_replies_come_up_the_tree_whole(probes):
    replies = run_on(probes, lambda: np.full(1 << 18, rank()))
    assert [(reply.size, set(reply)) for reply in replies] == [(1 << 18, {n}) for n in range(HOSTS)]


@pytest.mark.parametrize("size", [1, 200_000])
def test_equal_replies_are_not_one_object(probes, size):
    replies = run_on(probes, lambda: {"list": [], "array": np.zeros(size)})
    for number, reply in enumerate(replies):
        reply["list"].append(number)
        reply["array"] += number
    assert [(r["list"], r["array"][-1]) for r in replies] == [([n], n) for n in range(HOSTS)]


def test_a_call_raises_the_error_of_the_lowest_rank(probes):
    def fail():
        if rank() in (LEAF, 5, 9):
            raise KeyError(rank())

    with pytest.raises(ActorError) as caught:
        run_on(probes, fail)
    assert caught.value.exception.args == (LEAF,)


def test_a_stream_gives_a_leafs_reply_without_waiting_for_its_relay(probes, tmp_path):
    gate = tmp_path / "gate"
    replies = probes.run.stream(lambda: (rank() == RELAY and wait_for_file(gate)) or rank())
    try:
        early = [next(replies).get(timeout=20) for _ in range(HOSTS - 1)]
    finally:
        gate.touch()
    assert sorted(early) == [host for host in range(HOSTS) if host != RELAY]
    assert [reply.get() for reply in replies] == [RELAY]


def test_choose_runs_each_call_on_one_host_and_uses_them_all(probes):
    for call in [probes.note.choose(number) for number in range(300)]:
        call.get()
    seen = probes.numbers.call().get().values()
    assert all(seen) and sorted(n for each in seen for n in each) == list(range(300))


def test_every_host_can_answer_through_a_port(probes):
    port, receiver = Channel.open()
    send(probes.run, (rank,), {}, port)
    probes.run.broadcast(lambda: port.send(rank()))
    assert sorted(receiver.recv().get(timeout=20) for _ in range(2 * HOSTS)) == sorted(
        [*range(HOSTS)] * 2
    )


def test_a_timeout_names_the_leaf_that_has_not_answered(probes, tmp_path):
    gate = tmp_path / "gate"
    call = probes.run.call(lambda: rank() == LEAF and wait_for_file(gate))
    probes.numbers.broadcast()
    try:
        with pytest.raises(TimeoutError, match=r"1 of 10 have not answered.*'hosts': 4/10"):
            call.get(timeout=1)
    finally:
        gate.touch()


def test_a_cancelled_call_never_runs_on_any_host(probes, tmp_path):
    probes.run.broadcast(wait_for_file, tmp_path / "gate")
    try:
        calls = [probes.note.call(number) for number in range(6)]
        assert all(call.cancel() for call in calls[1::2])
        probes.initialized.get(timeout=20)  # the cancellations have arrived
    finally:
        (tmp_path / "gate").touch()
    assert probes.numbers.call().get().values() == [[0, 2, 4]] * HOSTS


def test_cancel_interrupts_a_coroutine_on_every_host(tree):
    sleepers = tree.procs.spawn("sleepers", Sleeper)
    port, started = Channel.open()
    call = sleepers.sleep.call(port)
    for _ in range(HOSTS):
        started.recv().get(timeout=20)
    assert call.cancel()
    with pytest.raises(CancelledError):
        call.get()
    assert sleepers.was_cancelled.call().get(timeout=20).values() == [True] * HOSTS


@pytest.mark.parametrize("view", [slice(HOSTS), slice(LEAF, LEAF + 1)], ids=["all", "one"])
def test_a_full_mailbox_on_a_leaf_holds_back_its_sender_and_nobody_else(
    tree, probes, tmp_path, view
):
    probes.slice(hosts=LEAF).run.broadcast(wait_for_file, tmp_path / "gate")
    accepted = 0
    limits = configured(mailbox_bytes=50_000, send_queue_bytes=200_000, send_timeout="500ms")
    try:
        with limits, pytest.raises(MailboxFull):
            for accepted in range(200):
                probes.slice(hosts=view).note.broadcast(accepted, bytes(10_000))
        assert run_on(tree.probes, rank) == list(range(HOSTS))
    finally:
        (tmp_path / "gate").touch()
    assert 20 <= accepted <= 40
    seen = probes.slice(hosts=view).numbers.call().get(timeout=20).values()
    assert seen == [list(range(accepted))] * len(seen)


def test_order_holds_across_slices_while_mailboxes_fill(probes):
    with configured(mailbox_bytes=20_000, send_queue_bytes=500_000):
        expected = joined([scatter(probes, range(1000))])
    assert probes.numbers.call().get().values() == expected


def test_order_holds_across_slices_and_direct_messages(probes):
    expected = joined([scatter(probes, range(2000))])
    assert probes.numbers.call().get().values() == expected


@pytest.mark.parametrize("sender", [0, RELAY, LEAF])
def test_order_holds_for_an_actor_that_casts_to_other_hosts(tree, probes, sender):
    def cast():
        return joined([scatter(probes, range(500))]), probes.numbers.call().get().values()

    [(expected, seen)] = run_on(tree.probes.slice(hosts=sender), cast)
    assert seen == expected


def test_order_holds_while_links_are_reset(tree, probes):
    before = [link.connections for link in tree.links]
    batches = []
    for batch in range(HOSTS):
        batches.append(scatter(probes, range(batch * 200, batch * 200 + 200)))
        tree.links[RELAY if batch % 2 else LEAF].reset()
        tree.links[batch].reset()
    assert probes.numbers.call().get(timeout=30).values() == joined(batches)
    assert all(link.connections > n for link, n in zip(tree.links, before, strict=True))


def test_a_short_freeze_of_a_relay_is_bypassed_and_loses_nothing(tree, probes):
    batches = [scatter(probes, range(300), RELAY)]
    tree.workers[RELAY].freeze()
    try:
        begun = time.monotonic()
        batches.append(scatter(probes, range(300, 600), RELAY))
        probes.slice(hosts=LEAF).numbers.call_one().get(timeout=20)
        assert time.monotonic() - begun < 10 / 7 + SLACK_S
    finally:
        tree.workers[RELAY].resume()
    batches.append(scatter(probes, range(600, 900)))
    assert probes.numbers.call().get(timeout=30).values() == joined(batches)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_order_holds_at_every_survivor_when_a_relay_is_lost(cluster, faults, wait_until, fault):
    def deaths():  # the other faults are broadcasts that came back
        return {(f.mesh_name, *f.crashed_ranks) for f in list(faults.queue) if f.crashed_ranks}

    tree = Tree(cluster, liveness_s=3)
    assert tree.parents[LEAF] == RELAY
    probes, gate = tree.probes, tree.workers[0].folder / "gate"
    others = tree.procs.slice(hosts=slice(RELAY, LEAF + 1)).spawn("others", Probe)
    others.numbers.call().get()
    through_the_relay = others.slice(hosts=1).run.call_one(lambda: wait_for_file(gate) or "late")
    to_both = others.run.call(lambda: rank() or time.sleep(600))
    batches = [scatter(probes, range(400), RELAY)]
    getattr(tree.workers[RELAY], fault)()
    gate.touch()
    batches.append(scatter(probes, range(400, 800), RELAY))
    wait_until(lambda: len(deaths()) == 2, timeout=20)
    tree.workers[RELAY].resume()
    batches.append(scatter(probes, range(800, 1200), RELAY))

    assert through_the_relay.get(timeout=20) == "late"
    assert isinstance(to_both.exception(timeout=20), SupervisionError)
    assert tree.links[RELAY].address in str(probes.numbers.call().exception(timeout=20))
    expected = joined(batches)
    for survivors in (slice(RELAY), slice(LEAF, HOSTS)):
        assert probes.slice(hosts=survivors).numbers.call().get(20).values() == expected[survivors]
    tree.hosts.stop().get(timeout=30)
    assert deaths() == {("probes", RELAY), ("others", 0)}


def test_output_and_the_death_of_a_leafs_proc_come_up_the_tree(tree, faults, capsys):
    probe = tree.hosts.slice(hosts=LEAF).spawn_procs(name="leaf").spawn("probe", Probe)
    run_on(probe, print, "hello")
    assert capsys.readouterr().out == "[leaf 0] hello\n"
    assert "status 7" in str(probe.run.call_one(os._exit, 7).exception())
    assert faults.get(timeout=20).exit_code == 7
