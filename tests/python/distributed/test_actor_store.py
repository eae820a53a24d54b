"""These tests check the store that an actor serves, and the groups that form through it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from monarch._groups.groups import Groups, any_rank, is_same_on_all_ranks
from monarch._groups.store_actor import ScopeClosed, StoreActor
from monarch._groups.store_client import ActorStore
from monarch.actor import this_proc


@pytest.fixture
def server():
    actor = this_proc().spawn("store", StoreActor, "rank")
    yield actor
    actor.stop().get()


def on_two_ranks(server, function):
    def run(rank):
        groups = Groups(ActorStore(server, 0), rank, needs_default=False)
        try:
            return function(groups)
        finally:
            groups.close()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))


def test_the_store_answers_as_torchs_own_does(server):
    def use(store):
        store.set("a", "1")
        return [
            store.get("a"),
            store.add("count", 2),
            store.add("count", 3),
            store.multi_get(["a", "count"]),
            store.compare_set("a", "0", "2"),
            store.compare_set("a", "1", "2"),
            store.compare_set("b", "", "3"),
            store.compare_set("c", "4", "5"),
            store.check(["a", "b"]),
            store.delete_key("a"),
            store.delete_key("a"),
            store.check(["a", "b"]),
        ]

    assert use(ActorStore(server, 0)) == use(dist.HashStore())


def test_scopes_and_prefixes_keep_keys_apart(server):
    ActorStore(server, 0).set("key", "value")
    assert ActorStore(server, 0).check(["key"])
    assert not ActorStore(server, 1).check(["key"])
    assert not ActorStore(server, 0, "other/").check(["key"])


def test_closing_a_scope_ends_its_waits_and_spares_the_others(server):
    waits = [server.get_keys.call_one(scope, ["key"]) for scope in (0, 1)]
    server.close_scope.call_one(0).get()
    assert isinstance(waits[0].get(), ScopeClosed)
    with pytest.raises(ScopeClosed, match="a rank that was needed has gone"):
        ActorStore(server, 0).set("key", "late")
    ActorStore(server, 1).set("key", "value")
    assert waits[1].get() == [b"value"]


def test_a_store_whose_actor_has_gone_counts_as_closed(server):
    server.stop().get()
    with pytest.raises(ScopeClosed):
        ActorStore(server, 0).get("key")


@pytest.mark.parametrize("on_a_new_store", [False, True])
def test_ranks_abort_agree_and_form_a_group_again(server, on_a_new_store):
    def fail_and_recover(groups):
        control, group = groups.form("control", [0, 1]), groups.form("work", [0, 1])
        answers = [any_rank(control, False)]
        if groups.rank == 1:
            groups.abort(["work"])
        with pytest.raises(dist.DistBackendError):
            group.allreduce([torch.ones(1)]).wait()
        answers.append(any_rank(control, groups.rank == 1))
        groups.reform("work", ActorStore(server, 1) if on_a_new_store else None)
        return [*answers, is_same_on_all_ranks(group, 7), is_same_on_all_ranks(group, groups.rank)]

    assert on_two_ranks(server, fail_and_recover) == [[False, True, True, False]] * 2
