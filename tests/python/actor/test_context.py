"""Code can learn about the actor that runs it, and about the message that it handles."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from monarch.actor import (
    Actor,
    Extent,
    Point,
    context,
    current_actor_name,
    current_rank,
    current_size,
    endpoint,
    this_proc,
)


class Probe(Actor):
    def __init__(self):
        self.first_rank = current_rank()

    @endpoint
    def run(self, function):
        return function()

    @endpoint
    def ranks(self):
        assert current_rank() == context().message_rank
        assert current_size() == dict(current_rank().extent)
        assert self.first_rank == me().rank
        return current_rank(), me().rank


class AsyncProbe(Actor):
    @endpoint
    async def rank_in_task(self):
        async def look():
            return current_rank().rank

        return await asyncio.create_task(look())


def me():
    return context().actor_instance


def point(rank, **sizes):
    return Point(rank, Extent(list(sizes), list(sizes.values())))


@pytest.fixture
def probes(spawn_procs):
    return spawn_procs({"gpus": 2}).spawn("probes", Probe)


def test_the_client_is_the_root_actor():
    assert (current_rank(), current_size(), me().rank) == (point(0), {}, point(0))
    assert (me().name, me().creator, str(me())) == ("root", None, "<root>")


def test_the_message_rank_follows_the_view_and_the_instance_rank_does_not(spawn_procs):
    probes = spawn_procs({"hosts": 2, "gpus": 3}).spawn("probes", Probe)
    last = point(5, hosts=2, gpus=3)
    for view, expected in [
        (probes, last),
        (probes.slice(gpus=slice(1, 3)), point(3, hosts=2, gpus=2)),
        (probes.slice(gpus=slice(1, 3)).slice(gpus=1), point(1, hosts=2)),
        (probes.slice(hosts=1, gpus=2), point(0)),
        (probes.flatten("all").split(all=("x", "y"), y=2), point(5, x=3, y=2)),
    ]:
        replies = view.ranks.call().get()
        assert replies.values()[-1] == (expected, last)
        assert all(where == seen for where, (seen, _) in replies)


def test_actors_on_a_slice_are_numbered_from_zero(spawn_procs):
    probes = spawn_procs({"gpus": 3}).slice(gpus=slice(1, 3)).spawn("probes", Probe)
    assert probes.ranks.call().get().values() == [(point(rank, gpus=2),) * 2 for rank in range(2)]
    assert probes.run.call(lambda: me().proc_mesh.sizes).get().values() == [{"gpus": 2}] * 2


def test_a_task_inherits_the_context_of_its_endpoint(spawn_procs):
    probes = spawn_procs({"gpus": 2}).spawn("probes", AsyncProbe)
    assert probes.rank_in_task.call().get().values() == [0, 1]


def test_an_instance_knows_its_names(probes):
    names = probes.run.call(lambda: (me().name, me().class_name, str(me()))).get()
    assert names.item(gpus=1) == (
        "probes",
        f"{__name__}.Probe",
        f"<root>.<{__name__}.Probe probes{{'gpus': 1/2}}>",
    )


def test_every_actor_has_its_own_id(probes):
    assert len({current_actor_name(), *probes.run.call(current_actor_name).get().values()}) == 3
    ids = probes.run.call(lambda: (me().actor_id, me().proc_id)).get().values()
    assert len({actor_id for actor_id, _ in ids}) == 2
    for actor_id, proc_id in ids:
        assert "probes" in actor_id.actor_name
        assert actor_id.proc_id == proc_id


def test_creators_lead_back_to_the_client(probes):
    def ask_a_child():
        child = me().proc.spawn("child", Probe)
        return child.run.call_one(lambda: (me().creator, str(me()))).get()

    creator, path = probes.slice(gpus=1).run.call_one(ask_a_child).get()
    assert (creator.name, creator.class_name) == ("probes", f"{__name__}.Probe")
    assert (creator.rank, creator.proc_mesh.sizes) == (point(1, gpus=2), {"gpus": 2})
    assert (creator.proc.sizes, creator.creator.name, creator.creator.creator) == ({}, "root", None)
    assert path == f"<root>.<{__name__}.Probe probes{{'gpus': 1/2}}>.<{__name__}.Probe child>"


def test_a_bare_thread_belongs_to_its_proc(probes):
    def look():
        return me().proc_id, this_proc().spawn("child", Probe).run.call_one(os.getpid).get()

    def look_from_a_thread():
        with ThreadPoolExecutor() as pool:
            return pool.submit(look).result()

    expected = probes.run.call(look).get().values()
    assert probes.run.call(look_from_a_thread).get().values() == expected
