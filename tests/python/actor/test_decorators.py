"""The body of an endpoint or a hook runs, or its class is refused where it is defined."""

import asyncio
import functools

import pytest

from monarch.actor import (
    Actor,
    ActorError,
    Channel,
    Restart,
    concurrent_endpoint,
    endpoint,
    this_proc,
)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def opaque(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def unawaited(function):
    async def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Callable:
    def __init__(self, function):
        self.function = function

    def __call__(self, *args):
        return self.function(*args)


@pytest.fixture
def spawn():
    actors = []
    yield lambda *recipe: actors.append(this_proc().spawn("actor", *recipe)) or actors[-1]
    for actor in actors:
        actor.stop().get()


@pytest.mark.parametrize("decorate", [logged, opaque, unawaited, Callable, functools.partial])
def test_a_decorated_async_endpoint_runs(spawn, decorate):
    class Counter(Actor):
        count = 0

        @endpoint
        @decorate
        async def add(self):
            await asyncio.sleep(0)
            self.count += 1
            return self.count

        @endpoint(explicit_response_port=True)
        @decorate
        async def tell(self, port):
            port.send(self.count)

    counter = spawn(Counter)
    counter.add.broadcast()
    assert (counter.add.call_one().get(), counter.tell.call_one().get()) == (2, 2)


def test_decorated_endpoints_share_the_actors_loop_with_the_others(spawn):
    class Gate(Actor):
        def __init__(self):
            self.opened = asyncio.Event()

        @concurrent_endpoint
        @logged
        async def enter(self):
            return await self.opened.wait()

        @endpoint
        async def open(self):
            self.opened.set()

    gate = spawn(Gate)
    entering = gate.enter.call_one()
    gate.open.broadcast()
    assert entering.get() is True


def generator(self):
    yield


async def async_generator(self):
    yield


@pytest.mark.parametrize("method", [generator, async_generator, logged(generator)])
def test_a_generator_is_refused_where_it_is_given(spawn_procs, method):
    for give in (
        lambda: endpoint(method),
        lambda: type("Owner", (Actor,), {"__supervise__": method}),
        lambda: type("Owner", (Actor,), {"__cleanup__": method}),
        lambda: Restart(on_restart=method),
        lambda: spawn_procs(bootstrap=functools.partial(method, None)),
    ):
        with pytest.raises(ValueError, match="has a `yield`"):
            give()


def test_a_generator_that_a_decorator_hides_fails_its_call_or_its_actor(spawn, faults):
    actor = spawn(type("Hidden", (Actor,), {"work": endpoint(opaque(generator))}))
    with pytest.raises(ActorError, match="generator, which nothing would run"):
        actor.work.call_one().get()
    actor.work.broadcast()
    assert "generator, which nothing would run" in faults.get(timeout=20).report()


@pytest.mark.parametrize("decorate", [logged, staticmethod, classmethod])
def test_a_decorator_above_endpoint_is_refused(decorate):
    with pytest.raises(ValueError, match=r"Worker\.work has a decorator above @endpoint"):
        type("Worker", (Actor,), {"work": decorate(endpoint(lambda self: None))})


@pytest.mark.parametrize("decorate", [staticmethod, classmethod, property])
def test_an_endpoint_is_a_method_of_the_instance(decorate):
    with pytest.raises(ValueError, match="one plain method"):
        endpoint(decorate(lambda: None))


async def asynchronous(self):
    pass


@pytest.mark.parametrize("kind", [asynchronous, lambda self: None], ids=["async", "sync"])
def test_async_hooks_run_in_either_kind_of_actor(spawn, kind):
    class Sender(Actor):
        def __init__(self, port, gone):
            self.port = port
            gone.work.broadcast()

        work = endpoint(kind)

        async def _handle_undeliverable_message(self, message):
            self.port.send("returned")
            return True

        @logged
        async def __cleanup__(self, error):
            self.port.send("cleaned")

    gone = spawn(type("Gone", (Actor,), {"work": endpoint(kind)}))
    gone.stop().get()
    port, receiver = Channel.open()
    sender = spawn(Sender, port, gone)
    assert receiver.recv().get(timeout=20) == "returned"
    sender.stop().get()
    assert receiver.recv().get(timeout=20) == "cleaned"
