"""A future can be waited for, watched and cancelled."""

import asyncio
import math
import queue
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    Future,
    concurrent_endpoint,
    endpoint,
)


class Worker(Actor):
    def __init__(self):
        self.events = []

    async def _wait(self, started):
        port, receiver = Channel.open()
        started.send(port)
        try:
            return await receiver.recv()
        except asyncio.CancelledError:
            self.events.append("cancelled")
            raise

    @endpoint
    async def wait(self, started):
        return await self._wait(started)

    @concurrent_endpoint
    async def wait_concurrently(self, started):
        return await self._wait(started)

    @endpoint
    async def note(self, event):
        self.events.append(event)

    @endpoint
    async def history(self):
        return self.events

    @endpoint(explicit_response_port=True)
    async def throw(self, port, error):
        port.exception(error)


def start(waiting_endpoint):
    """The future of a running call, and a port that ends the call with a value or an error."""
    started, receiver = Channel.open()
    return waiting_endpoint.call_one(started), receiver.recv().get()


async def awaited(future):
    return await future


@pytest.fixture
def worker(spawn_procs):
    return spawn_procs().spawn("worker", Worker)


def test_a_future_cannot_be_made_by_hand():
    with pytest.raises(TypeError):
        Future()


def test_every_observer_gets_the_same_value(worker):
    future, finish = start(worker.wait)
    with ThreadPoolExecutor(4) as pool:
        waiters = [pool.submit(future.get) for _ in range(4)]
        finish.send(["value"])
    values = [future.result(), asyncio.run(awaited(future)), *(w.result() for w in waiters)]
    assert isinstance(future, Future)
    assert (future.get(), future.exception()) == (["value"], None)
    assert all(value is future.get() for value in values)


def test_every_observer_gets_the_same_exception(worker):
    future, finish = start(worker.wait)
    finish.exception(KeyError("shard"))
    for wait in (future.get, lambda: asyncio.run(awaited(future))):
        with pytest.raises(ActorError) as raised:
            wait()
        assert raised.value is future.exception()


def test_a_timeout_cancels_nothing(worker):
    future, finish = start(worker.wait)
    with pytest.raises(TimeoutError):
        future.get(timeout=0.01)
    with pytest.raises(TimeoutError):
        future.result(timeout=0)
    finish.send("late")
    assert future.get() == "late"


def test_exception_raises_its_own_timeout_and_returns_that_of_the_call(worker):
    future, finish = start(worker.wait)
    try:
        with pytest.raises(TimeoutError):
            future.exception(timeout=0.01)
    finally:
        finish.send(None)
    assert isinstance(worker.throw.call_one(TimeoutError()).exception(), TimeoutError)


@pytest.mark.parametrize("timeout", [-1, math.nan, math.inf])
def test_a_timeout_must_be_a_duration(timeout):
    _, receiver = Channel.open()
    with pytest.raises(ValueError):
        receiver.recv().get(timeout=timeout)


def test_ctrl_c_interrupts_get(run_script):
    result = run_script("""
        import os, signal, threading
        from monarch.actor import Channel

        signal.signal(signal.SIGINT, signal.default_int_handler)
        port, receiver = Channel.open()
        try:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            receiver.recv().get()
        except KeyboardInterrupt:
            print("interrupted")
    """)
    assert (result.returncode, result.stdout) == (0, "interrupted\n"), result.stderr


def test_get_on_an_event_loop_works_but_warns(worker):
    async def main():
        with pytest.warns(UserWarning):
            assert worker.history.call_one().get() == []

    asyncio.run(main())


def test_futures_work_with_the_asyncio_combinators(worker):
    async def main():
        future = worker.history.call_one()
        first, second = future.as_asyncio(), future.as_asyncio()
        assert isinstance(first, asyncio.Future) and first is not second
        waits = [future, first, second, asyncio.wait_for(future, 60), asyncio.ensure_future(future)]
        return await asyncio.gather(*waits)

    assert asyncio.run(main()) == [[]] * 5


def test_awaiting_needs_an_event_loop(worker):
    future = worker.history.call_one()
    with pytest.raises(RuntimeError):
        future.as_asyncio()
    with pytest.raises(ValueError):
        awaited(future).send(None)


def test_cancelling_an_asyncio_waiter_cancels_nothing(worker):
    future, finish = start(worker.wait)

    async def give_up():
        future.as_asyncio().cancel()
        await asyncio.wait_for(future, 0.01)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(give_up())
    finish.send("late")
    assert asyncio.run(awaited(future)) == "late"


def test_stop_iteration_reaches_an_awaiter_as_runtime_error(worker):
    future = worker.throw.call_one(StopIteration())
    with pytest.raises(RuntimeError):
        asyncio.run(awaited(future))


def test_done_turns_true_without_anyone_waiting(worker, wait_until):
    future, finish = start(worker.wait)
    assert not future.done()
    finish.send("value")
    wait_until(future.done)
    assert future.cancel() is False
    assert future.get(timeout=0) == "value"


@pytest.mark.parametrize("ending", ["value", "error", "cancel"])
def test_a_callback_gets_the_future_once_however_it_ends(worker, ending):
    future, finish = start(worker.wait)
    calls = queue.Queue()
    future.add_done_callback(lambda argument: calls.put((argument, argument.done())))
    assert calls.empty()
    if ending == "cancel":
        future.cancel()
    else:
        (finish.send if ending == "value" else finish.exception)(KeyError())
    assert calls.get(timeout=60) == (future, True)
    future.add_done_callback(calls.put)
    assert calls.get(timeout=60) is future
    worker.history.call_one().get()
    assert calls.empty()


def test_a_callback_that_raises_does_not_silence_the_next(worker):
    future, finish = start(worker.wait)
    calls = queue.Queue()
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(calls.put)
    finish.send("value")
    assert calls.get(timeout=60).get() == "value"


@pytest.mark.parametrize("name", ["wait", "wait_concurrently"])
def test_cancel_interrupts_a_running_coroutine_and_the_actor_lives(worker, wait_until, name):
    future, _ = start(getattr(worker, name))
    assert future.cancel() is True
    assert future.done()
    with pytest.raises(CancelledError):
        future.get()
    with pytest.raises(CancelledError):
        asyncio.run(awaited(future))
    assert wait_until(lambda: worker.history.call_one().get()) == ["cancelled"]


@pytest.mark.parametrize("adverb", ["call_one", "call"])
def test_cancel_drops_a_queued_call(worker, adverb):
    running, _ = start(worker.wait)
    queued = getattr(worker.note, adverb)("dropped")
    worker.note.broadcast("kept")
    assert queued.cancel()
    running.cancel()
    assert worker.history.call_one().get() == ["cancelled", "kept"]
