"""Queues are bounded, keep their order when full, and hold up nobody else."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import CancelledError

import pytest

from monarch.actor import Actor, Channel, MailboxFull, endpoint
from monarch.config import configured

PAYLOAD = bytes(10_000)


class Slow(Actor):
    def __init__(self, gate):
        self.gate = gate
        self.seen = []

    @endpoint
    def take(self, number, payload=b""):
        while not os.path.exists(self.gate):
            time.sleep(0.005)
        self.seen.append(number)

    @endpoint
    def numbers(self):
        return self.seen

    @endpoint
    def pid(self):
        return os.getpid()

    @endpoint
    def feed(self, port, count):
        for number in range(count):
            port.send((number, PAYLOAD))

    def __cleanup__(self, error):
        with open(f"{self.gate}.{os.getpid()}", "w") as file:
            file.write(str(len(self.seen)))


@pytest.fixture(autouse=True)
def small_queues():
    with configured(mailbox_bytes=50_000, send_queue_bytes=200_000, send_timeout="200ms"):
        yield


@pytest.fixture
def gate(tmp_path):
    return tmp_path / "gate"


@pytest.fixture
def slow(spawn_procs, gate):
    yield spawn_procs({"gpus": 2}).spawn("slow", Slow, str(gate))
    gate.touch()


def fill(actor):
    """Returns how many messages were accepted."""
    for number in range(1000):
        try:
            actor.take.broadcast(number, PAYLOAD)
        except MailboxFull:
            return number
    pytest.fail("the queues took ten times their limits")


def test_a_sender_is_refused_at_the_bound_and_nothing_accepted_is_lost(slow, gate):
    accepted = fill(slow)
    assert 20 <= accepted <= 30
    gate.touch()
    with configured(send_timeout="1m"):
        assert slow.numbers.call().get().values() == [list(range(accepted))] * 2


def test_a_sync_sender_waits_for_room_and_order_holds_across_slices(slow, gate):
    threading.Timer(0.2, gate.touch).start()
    with configured(send_timeout="1m"):
        for number in range(600):
            view = slow if number % 3 == 2 else slow.slice(gpus=number % 3)
            view.take.broadcast(number, PAYLOAD * (number % 9))
        seen = slow.numbers.call().get().values()
    assert seen == [[n for n in range(600) if n % 3 in (rank, 2)] for rank in range(2)]


def test_a_sender_on_an_event_loop_is_refused_without_waiting(slow):
    async def main():
        return fill(slow)

    with configured(send_timeout="1h"):
        assert asyncio.run(main()) >= 20


def test_a_full_mailbox_delays_no_other_actor(spawn_procs, gate):
    procs = spawn_procs()
    stuck, free = procs.spawn("stuck", Slow, str(gate)), procs.spawn("free", Slow, os.devnull)
    fill(stuck)
    free.take.call_one(7, bytes(1_000_000)).get()
    assert free.numbers.call_one().get() == [7]
    gate.touch()


def test_a_stop_follows_the_messages_that_still_wait_in_the_sender(slow, gate):
    pids = slow.pid.call().get().values()
    accepted = fill(slow)
    stopped = slow.stop()
    gate.touch()
    stopped.get()
    assert [gate.with_suffix(f".{pid}").read_text() for pid in pids] == [str(accepted)] * 2


def test_a_cancelled_call_never_runs_wherever_it_was_queued(slow, gate):
    one = slow.slice(gpus=0)
    calls = [one.take.call_one(number, PAYLOAD) for number in range(15)]
    assert all(call.cancel() for call in calls[1::2])
    one.initialized.get()  # the cancellations have arrived
    gate.touch()
    assert one.numbers.call_one().get() == list(range(0, 15, 2))
    with pytest.raises(CancelledError):
        calls[1].get()


def test_a_waiting_sender_is_released_by_the_receivers_death(slow, faults):
    one = slow.slice(gpus=0)
    pid = one.pid.call_one().get()
    fill(one)
    threading.Timer(0.1, os.kill, [pid, signal.SIGKILL]).start()
    with configured(send_timeout="1h"):
        assert "SIGKILL" in str(one.take.call_one(0, PAYLOAD).exception())
    assert faults.get().crashed_ranks == [0]


def test_a_channel_holds_its_sender_back_until_it_is_read(spawn_procs, gate):
    with configured(send_timeout="1m"):
        feeder = spawn_procs().spawn("feeder", Slow, str(gate))
    port, receiver = Channel.open()
    fed = feeder.feed.call_one(port, 200)
    with pytest.raises(TimeoutError):
        fed.get(timeout=0.5)
    assert [receiver.recv().get()[0] for _ in range(200)] == list(range(200))
    fed.get()


def test_choose_avoids_the_member_that_is_behind(slow):
    behind = slow.slice(gpus=0).take.call_one(0)
    free = slow.slice(gpus=1).pid.call_one().get()
    assert {slow.pid.choose().get() for _ in range(20)} == {free}
    assert not behind.done()
