"""WeightStore: whole versions, failures, sharding, and the bytes that cross between hosts."""

import contextlib
import os
import signal

import pytest
import torch
import torch.distributed as dist
from hosts import PATIENCE_S
from torch import nn
from torch.testing import assert_close
from weights import User, build, filled, held_bytes, split, whole

from monarch import ft, testing
from monarch._inspection.client import snapshot
from monarch._inspection.client.history import HistoryReader
from monarch._inspection.client.job_client import JobClient
from monarch._runtime import process
from monarch.actor import SupervisionError
from monarch.rdma import WeightStore
from monarch.spmd import setup_torch_elastic_env

PRELOAD = ["torch", "weights"]
MIB = 1 << 20


@pytest.fixture
def store():
    store = WeightStore()
    yield store
    store.close().get(timeout=PATIENCE_S)


def on(users, function, *args):
    return users.run.call(function, *args).get(timeout=PATIENCE_S).values()


def pull_one_value(store, count=1000, least=1):
    version = store.pull(state := filled(0, count), least).get(timeout=PATIENCE_S)
    assert all((each == version).all() for each in state.values())
    return version


def host_caches():
    procs = snapshot.take(JobClient.own(process.current().runtime)).procs
    return [p for p in procs if any(actor["name"] == "host_cache" for actor in p.actors)]


def test_a_pull_waits_for_a_version_which_is_a_snapshot(store):
    trained, served = build(1), build(2)
    pulling, expected = store.pull(served), whole(trained)
    assert not pulling.done() and store.publish(trained.state_dict()).get() == 1
    trained[0].weight.data.zero_()
    assert pulling.get() == 1
    assert_close(served.state_dict(), expected, rtol=0, atol=0)
    pulling = store.pull(served, min_version=3)
    assert [store.publish(trained.state_dict()).get() for _ in range(2)] == [2, 3]
    assert pulling.get() == 3 and not served[0].weight.any()


def test_types_are_cast_and_wrappers_ties_and_strides_do_not_matter(store):
    def tied(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5), nn.Conv2d(2, 3, 2))
        model[1].weight = model[0].weight
        model.register_buffer("empty", torch.zeros(0, 2))
        return model

    trained, served = tied(1), tied(2).to(torch.bfloat16, memory_format=torch.channels_last)
    store.publish({f"module._orig_mod.{n}": t for n, t in trained.state_dict().items()}).get()
    store.pull(torch.compile(served, backend="eager")).get()
    assert_close(served.state_dict(), trained.bfloat16().state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change, message",
    [
        ({"d": torch.zeros(1)}, "the model has d, which the version lacks"),
        ({"c": None}, "the version has c, which the model lacks"),
        ({"c": torch.zeros(10, 100)}, r"c has the shape \(10, 100\) in the model, but \(1000,\)"),
        ({"c": torch.zeros(1000).long()}, "c is torch.int64 in the model"),
        ({"c": torch.zeros(1).expand(1000)}, "expanded"),
    ],
)
def test_a_model_that_does_not_fit_is_left_unchanged(store, change, message):
    store.publish(filled(1)).get()
    state = {name: each for name, each in (filled(0) | change).items() if each is not None}
    with pytest.raises(ValueError, match=message):
        store.pull(state).get()
    assert not any(each.any() for each in state.values())
    assert store.pull(part := {"a": state["a"]}, strict=False).get() == 1 and part["a"].all()


def test_a_given_number_is_harmless_twice_and_cannot_fall(store):
    assert [store.publish(filled(n), version=7).get() for n in (7, 8)] == [7, 7]
    with pytest.raises(ValueError, match="version 6 cannot follow version 7"):
        store.publish(filled(6), version=6).get()
    assert pull_one_value(store) == 7 and store.publish(filled(8)).get() == 8


def test_a_cancelled_pull_changes_nothing_and_a_closed_store_raises():
    store, state = WeightStore(), filled(0)
    assert store.pull(state).cancel()
    store.publish(filled(1)).get()
    waiting = store.pull(filled(0), min_version=2)
    store.close().get()
    assert isinstance(waiting.exception(PATIENCE_S), SupervisionError) and not state["a"].any()


@pytest.mark.slow
def test_readers_get_whole_versions_from_a_publisher_that_runs_flat_out_and_dies(
    store, spawn_procs, faults
):
    count = MIB // 4
    publisher = spawn_procs(preload=PRELOAD).spawn("publisher", User, store)
    publisher.publish_flat_out.broadcast(count)
    seen = [0]
    for _ in range(200):
        seen.append(pull_one_value(store, count, seen[-1] + 1))
    testing.kill(publisher)
    faults.get(timeout=PATIENCE_S)
    last = pull_one_value(store, count)
    assert store.publish(filled(0, count)).get() > last >= seen[-1]


def test_a_frozen_reader_keeps_one_more_version_and_a_dead_one_none(
    store, spawn_procs, wait_until, faults
):
    def freeze_in_a_pull(store):
        from monarch.rdma._weights import copying

        copying.copy_all = lambda *_: signal.raise_signal(signal.SIGSTOP)
        store.pull(filled(0, MIB)).get()

    def versions_held():
        with contextlib.suppress(FileNotFoundError):
            return held_bytes(host_cache.pid) / (12 * MIB)

    store.publish(filled(1, MIB)).get()
    reader = spawn_procs(preload=PRELOAD).spawn("reader", User, store)
    reader.run.call(freeze_in_a_pull)
    job = JobClient.own(process.current().runtime)
    wait_until(lambda: any(p.state == "suspended" for p in snapshot.take(job).procs))
    [host_cache] = host_caches()
    for version in range(2, 8):
        assert store.publish(filled(version, MIB)).get() == pull_one_value(store, MIB) == version
    assert versions_held() == 3
    testing.kill(reader)
    wait_until(lambda: versions_held() == 2)


def test_a_version_is_lost_with_its_host_cache_and_can_be_published_again(store, wait_until):
    store.publish(filled(1)).get()
    os.kill(host_caches()[0].pid, signal.SIGKILL)
    wait_until(lambda: not host_caches())
    with pytest.raises(RuntimeError, match="no host can give version 1"):
        store.pull(state := filled(0)).get(timeout=PATIENCE_S)
    assert not state["a"].any()
    assert store.publish(filled(1), version=1).get() == pull_one_value(store) == 1
    assert store.publish(filled(2)).get() == pull_one_value(store) == 2


@pytest.fixture(scope="module")
def ranks(shared_cluster, two_workers):
    """Two on each of two hosts, in one process group."""
    procs = shared_cluster.attach(two_workers).spawn_procs({"gpus": 2}, preload=PRELOAD)
    setup_torch_elastic_env(procs)
    on(procs.spawn("joiners", User, None), lambda _: dist.init_process_group("monarch"))
    return procs


@pytest.mark.slow
@pytest.mark.parametrize(
    "publisher, reader", [("shard", "tensor"), ("both", "shard"), ("hybrid", "both")]
)
def test_publisher_and_reader_may_be_sharded_differently(store, ranks, publisher, reader):
    def publish(store):
        return store.publish(split(build(1, 12), publisher).state_dict()).get()

    def pull(store):
        store.pull(model := split(build(2, 12), reader)).get()
        return whole(model)

    users = ranks.spawn("users", User, store)
    assert on(users, publish) == [1] * 4
    store.pull(alone := build(3, 12)).get()
    for state in *on(users, pull), alone.state_dict():
        assert_close(state, dict(build(1, 12).state_dict()), rtol=0, atol=0)


def test_a_version_exists_when_all_ranks_have_published_and_all_ranks_pull_the_same(store, ranks):
    def publish(store):
        own = {f"stage{dist.get_rank()}": torch.ones(2)}
        return store.publish(own, group=dist.group.WORLD).get()

    def pull(store):
        return store.pull({"stage0": torch.zeros(2)}, strict=False, group=dist.group.WORLD).get()

    first, rest = (ranks.spawn("users", User, store).slice(hosts=n) for n in range(2))
    early, pulling = first.run.call(publish), store.pull({"stage0": torch.zeros(2)}, strict=False)
    with pytest.raises(TimeoutError):
        pulling.get(timeout=0.5)
    assert on(rest, publish) == early.get().values() == [pulling.get()] * 2
    early = first.run.call(pull)
    assert store.publish({"stage0": torch.ones(2)}).get() == 2
    assert on(rest, pull) == early.get().values() == [2, 2]


def test_one_ranks_mistake_fails_all_and_they_stay_in_step(store, ranks):
    def publish_twice(store):
        state = split(build(1, 12), "shard").state_dict()
        with pytest.raises((TypeError, RuntimeError)):
            store.publish(state | ({} if dist.get_rank() else {"note": "text"})).get()
        return store.publish(split(build(2, 12), "shard").state_dict()).get()

    assert on(ranks.spawn("users", User, store), publish_twice) == [1] * 4
    store.pull(model := build(3, 12)).get()
    assert_close(model.state_dict(), build(2, 12).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_sharded_model_runs_what_was_pulled_into_it_or_its_state_dict(store, ranks, has_hook):
    def pull(store, into_dict):
        model, calls = split(build(2, 12)[:2], "shard"), []
        if has_hook:
            model[1].register_load_state_dict_post_hook(lambda *_: calls.append(None))
        state = model.state_dict()
        with torch.no_grad():
            model(torch.ones(1, 7))  # which leaves the weights gathered
            with pytest.raises(ValueError, match="Pull into the module"):
                store.pull({"0.bias": state["0.bias"]}, strict=False)
            model(torch.ones(1, 7))
            store.pull(state if into_dict else model).get()
            return model(torch.ones(1, 7)), len(calls)

    store.publish((trained := build(1, 12)[:2]).state_dict()).get()
    users = ranks.spawn("users", User, store)
    for into_dict in False, True:
        assert_close(on(users, pull, into_dict), [(trained(torch.ones(1, 7)), int(has_hook))] * 4)


@pytest.mark.parametrize("mistake", ["shape", "hook"])
def test_if_one_rank_cannot_load_a_version_none_does(store, ranks, mistake):
    def pull(store):
        model = split(build(2, 12), "shard")
        if dist.get_rank() == 3 and mistake == "shape":
            model[2].running_mean = torch.zeros(4)
        elif dist.get_rank() >= 2 and mistake == "hook":
            model.register_load_state_dict_post_hook(lambda *_: 1 / (3 - dist.get_rank()) and None)
        error, weight = store.pull(model).exception(), model[0].weight.full_tensor()
        return repr(error), weight, store.pull(split(build(3, 12), "shard")).get()

    store.publish(build(1, 12).state_dict()).get()
    for error, weight, later in on(ranks.spawn("users", User, store), pull):
        assert {"shape": "has the shape (4,)", "hook": "ZeroDivisionError"}[mistake] in error
        assert torch.equal(weight, build(2, 12)[0].weight) and later == 1


def test_a_groups_ranks_cannot_publish_different_values_under_one_name(store, ranks):
    def publish(store):
        def stage(bias):
            return {f"weight{dist.get_rank()}": torch.ones(3), "bias": torch.full([3], bias)}

        with pytest.raises(ValueError, match=r"ranks 0 and 1 .* different values for bias"):
            store.publish(stage(float(dist.get_rank())), group=dist.group.WORLD).get()
        return store.publish(stage(5.0), group=dist.group.WORLD).get()

    assert on(ranks.spawn("users", User, store), publish) == [1] * 4


def test_strided_shards_are_published_and_pulled(store, ranks):
    def flattened_columns(matrix):
        """Each rank has a few elements of each row."""
        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

        mesh = DeviceMesh("cpu", [0, 1, 2, 3])
        return distribute_tensor(matrix, mesh, [Shard(1)]).view(-1)

    def publish(store):
        return store.publish({"w": flattened_columns(torch.arange(2400.0).view(3, 800))}).get()

    def pull(store):
        store.pull(state := {"w": flattened_columns(torch.zeros(6, 400))}).get()
        return state["w"].to_local()

    users = ranks.spawn("users", User, store)
    assert on(users, publish) == [1] * 4
    store.pull(alone := {"w": torch.zeros(2400)}).get()
    assert torch.equal(alone["w"], torch.arange(2400.0))
    expected = [columns.flatten() for columns in alone["w"].view(6, 400).chunk(4, dim=1)]
    assert_close(on(users, pull), expected, rtol=0, atol=0)


def test_two_values_for_tied_weights_are_refused(store):
    tied = torch.zeros(2)
    store.publish({"a": torch.ones(2), "b": torch.ones(2) * 2}).get()
    with pytest.raises(ValueError, match="ties a and b"):
        store.pull({"a": tied, "b": tied}).get()
    assert not tied.any()


@pytest.mark.slow
def test_sharded_replicas_publish_through_a_kill(store):
    def train(replica):
        model = torch.distributed.fsdp.fully_shard(build(1)[:2], mesh=replica.device_mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in replica.steps(40, 4, model=model, optimizer=optimizer):
            if step.is_leader:
                store.publish(model.state_dict(), version=step.index + 1).get()
            for part in step.parts:
                (model(torch.ones(len(part.samples), 7)).mean() * part.weight).backward()
            if step.commit():
                optimizer.step()
        store.publish(model.state_dict(), version=41).get()
        return model.state_dict()

    with ft.start(train, replicas=2, per_host={"gpus": 2}) as run:
        run.wait(10)
        testing.kill(run.procs(0)[0].slice(ranks=1))
        trained = run.result().values[0]
    model = build(2)[:2]
    assert store.pull(model).get() == 41
    assert_close(dict(model.state_dict()), dict(trained), rtol=0, atol=0)


def fetched_by_host(reader):
    fetched = {}
    for event in reader.decoded(reader.events()):
        if event.activity == "transfer":
            fetched[event.host] = fetched.get(event.host, 0) + event.other
    return sorted(fetched.values())


@pytest.mark.slow
@pytest.mark.parametrize("dim, share", [(None, 1), (0, 0.5), (1, 0.5)])
def test_a_host_fetches_once_and_only_what_its_ranks_hold(store, ranks, dim, share):
    def pull(store):
        from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

        places = [Replicate() if dim is None else Shard(dim)]
        own = distribute_tensor(torch.zeros(512, 512), DeviceMesh("cpu", [0, 1, 2, 3]), places)
        for _ in range(2):
            store.pull({"w": own}).get()
        return own.full_tensor()

    store.publish({"w": (weight := torch.randn(512, 512))}).get()
    fetched_by_host(reader := HistoryReader(JobClient.own(process.current().runtime)))
    assert_close(on(ranks.spawn("users", User, store), pull), [weight] * 4)
    assert fetched_by_host(reader) == [share * MIB] * 2


@pytest.mark.slow
def test_hosts_pass_a_version_on_and_it_outlives_the_publishers_host(store, cluster, faults):
    workers = cluster.workers(4)
    users = cluster.attach(workers).spawn_procs().spawn("users", User, store)
    on(users.slice(hosts=0), lambda store: store.publish(filled(1)).get())
    assert on(users.slice(hosts=1), pull_one_value) == [1]
    workers[0].kill()
    assert on(users.slice(hosts=slice(2, 4)), pull_one_value) == [1, 1]
