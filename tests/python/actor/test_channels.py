"""These tests cover channels, and the functions beneath an endpoint's ways to call."""

import asyncio
import operator

import pytest

from monarch.actor import (
    Accumulator,
    Actor,
    ActorError,
    Channel,
    Port,
    PortReceiver,
    current_rank,
    endpoint,
    send,
)


class Source(Actor):
    @endpoint
    def emit(self, port, count):
        for number in range(count):
            port.send((current_rank().rank, number))

    @endpoint
    def divide(self, numerator, by=1):
        return (numerator + current_rank().rank) // by


@pytest.fixture
def sources(spawn_procs):
    return spawn_procs({"gpus": 2}).spawn("sources", Source)


def take(receiver, count):
    return [receiver.recv().get() for _ in range(count)]


def test_a_channel_carries_copies_and_exceptions_in_order():
    port, receiver = Channel[list].open()
    assert isinstance(port, Port) and isinstance(receiver, PortReceiver)
    value = [1]
    port.send(value)
    port.exception(KeyError("shard"))
    value.append(2)
    port.send(value)
    assert receiver.recv().get() == [1]
    with pytest.raises(KeyError):
        receiver.recv().get()
    assert receiver.recv().get() == [1, 2]


def test_many_senders_share_a_port_and_each_keeps_its_order(sources):
    port, receiver = Channel.open()
    sources.emit.call(port, 200).get()
    messages = take(receiver, 400)
    for rank in range(2):
        assert [number for sender, number in messages if sender == rank] == list(range(200))


def test_a_once_port_carries_one_message(sources):
    port, receiver = Channel.open(once=True)
    sources.slice(gpus=1).emit.broadcast(port, 1)
    assert receiver.recv().get() == (0, 0)
    with pytest.raises(ValueError):
        receiver.recv().get()


def test_a_once_port_refuses_a_second_message():
    port, receiver = Channel.open(once=True)
    port.send("first")
    with pytest.raises(RuntimeError):
        port.send("second")
    assert receiver.recv().get() == "first"


def test_recv_can_be_awaited(sources):
    async def main():
        port, receiver = Channel.open()
        sources.slice(gpus=0).emit.broadcast(port, 2)
        return [await receiver.recv(), await receiver.recv()]

    assert asyncio.run(main()) == [(0, 0), (0, 1)]


def test_a_recv_that_timed_out_loses_no_message():
    port, receiver = Channel.open()
    with pytest.raises(TimeoutError):
        receiver.recv().get(timeout=0.01)
    port.send("kept")
    assert receiver.recv().get(timeout=10) == "kept"


def test_an_awaited_recv_that_timed_out_loses_no_message():
    async def main():
        port, receiver = Channel.open()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(receiver.recv(), 0.01)
        port.send("kept")
        return await asyncio.wait_for(receiver.recv(), 10)

    assert asyncio.run(main()) == "kept"


def test_send_puts_each_result_or_error_on_the_port(sources):
    port, receiver = Channel.open()
    assert send(sources.divide, (10,), {}, port) is None
    assert sorted(take(receiver, 2)) == [10, 11]
    send(sources.divide, (10,), {"by": 0}, port=port)
    for _ in range(2):
        with pytest.raises(ActorError):
            receiver.recv().get()


def test_send_can_choose_one_member(sources):
    port, receiver = Channel.open()
    send(sources.emit, (port, 1), {}, selection="choose")
    sources.emit.call(port, 0).get()
    assert receiver.recv().get() in [(0, 0), (1, 0)]
    with pytest.raises(TimeoutError):
        receiver.recv().get(timeout=0.05)


def test_a_ranked_receiver_tells_who_replied(sources):
    port, receiver = Channel.open()
    for sink, ranked in (Channel.open_ranked(), (port, receiver.ranked())):
        send(sources.divide, (10,), {}, sink)
        assert sorted(take(ranked, 2)) == [(0, 10), (1, 11)]
        sink.send("from nobody")
        with pytest.raises(ValueError):
            ranked.recv().get()


def test_an_accumulator_folds_the_replies_afresh_each_time(sources):
    total = Accumulator(sources.divide, 100, operator.add)
    assert (total.accumulate(10).get(), total.accumulate(4, by=2).get()) == (121, 104)
    with pytest.raises(ActorError):
        total.accumulate(1, by=0).get()
