"""These tests check replicas that are meshes, span hosts, or meet only now and then."""

import copy
import os
import queue
import sys

import cloudpickle
import pytest
import replicas
import torch
from hosts import PATIENCE_S, TESTS_PATH
from replicas import (
    BATCH,
    OPTIONS,
    alone,
    assert_all_equal,
    assert_counted_once,
    once,
    run,
    trainer,
)

from monarch import ft

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "per_host", "point"),
    [
        ("fsdp", {"gpus": 3}, "part"),
        ("tp", {"gpus": 2}, "after commit"),
        ("fsdp tp", {"data": 2, "tensor": 2}, "before commit"),
    ],
)
def test_a_split_replica_heals_and_equals_one_process(tmp_path, how, per_host, point):
    result = run(trainer(12, once(tmp_path, point, 0, 3), how), 2, per_host=per_host)
    assert [(failure.kind, failure.replica) for failure in result.failures] == [("died", 0)]
    assert len(result.values) == 2
    assert_all_equal(result.values, alone(12))
    assert_counted_once(result, times=2 if "tp" in how else 1)


def test_a_break_on_only_some_ranks_is_an_error():
    def at(point, replica, step):
        return "break" if (point, replica.rank) == ("bottom", 0) else None

    with pytest.raises(ft.TrainingError, match="only some ranks of replica 0 left the loop"):
        run(trainer(5, at, "fsdp"), 1, per_host={"gpus": 2}, progress_timeout=1)


def test_a_model_that_is_not_split_over_its_replica_is_refused():
    with pytest.raises(ft.TrainingError, match="has 2 ranks, but the model is split over 1"):
        run(trainer(2), 1, per_host={"gpus": 2})


@pytest.mark.slow
def test_a_lost_host_gives_way_to_a_spare_and_then_the_run_goes_on_short(cluster, wait_until):
    def at(point, replica, step):
        if point == "top":
            step.record(host=os.path.basename(os.getcwd()))

    workers = cluster.workers(3, env={"PYTHONPATH": TESTS_PATH})
    hosts = cluster.attach(workers, liveness_s=2)
    with ft.start(trainer(10**6, at, pause_s=0.01), 2, hosts=hosts, spares=1, **OPTIONS) as handle:

        def in_use():
            last = handle.step - 1
            return [r["host"] for r in handle.records if r.step == last and "host" in r.values]

        assert handle.wait(3, PATIENCE_S)
        assert in_use() == ["worker0", "worker1"]
        workers[0].kill()
        wait_until(lambda: in_use() == ["worker2", "worker1"])
        workers[1].kill()
        wait_until(lambda: in_use() == ["worker2"])
        handle.stop()
        result = handle.result(PATIENCE_S)
    assert [(failure.kind, failure.replica) for failure in result.failures] == [
        ("died", 0),
        ("died", 1),
    ]
    assert_all_equal(result.values, alone(result.steps))
    assert_counted_once(result)


def rounds_in_one_process(sync, total, shares):
    """Each share of the batch has a copy of the model, and an optimizer of its own."""
    shared = replicas.build()
    outer = torch.optim.SGD(shared.parameters(), sync.lr, sync.momentum, nesterov=sync.momentum > 0)
    states = [replicas.with_optimizer(copy.deepcopy(shared)) for _ in shares]
    for first in range(0, total, sync.every):
        outer.zero_grad()
        for state, share in zip(states, shares, strict=True):
            state["model"].load_state_dict(shared.state_dict())
            for step in range(first, min(first + sync.every, total)):
                state["optimizer"].zero_grad()
                replicas.loss_of(state["model"], [step * BATCH + n for n in share]).backward()
                replicas.update(**state)
            for old, new in zip(shared.parameters(), state["model"].parameters(), strict=True):
                change = (old - new).detach() * len(share) / BATCH
                old.grad = change if old.grad is None else old.grad + change
        outer.step()
    return shared.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(("sync", "how"), [(ft.LocalSGD(3), ""), (ft.DiLoCo(4), "fsdp")], ids=str)
def test_rounds_equal_their_definition(sync, how):
    result = run(trainer(10, how=how, sync=sync), 2, per_host={"gpus": 2} if how else None)
    shares = (range(12), range(12, 23))
    assert_all_equal(result.values, rounds_in_one_process(sync, 10, shares))
    assert_counted_once(result)


def test_a_failed_round_is_done_again_and_a_replacement_keeps_the_rate(tmp_path):
    train = trainer(90, once(tmp_path, "part", 1, 7), pause_s=0.002, sync=ft.DiLoCo(3))
    result = run(train, 3)
    assert (len(result.values), len(result.failures)) == (3, 1)
    assert_all_equal(result.values)
    assert_counted_once(result)
    for record in result.records:
        assert record.values.get("rate") in (None, pytest.approx(0.01 * 0.99 ** (record.step + 1)))


@pytest.mark.parametrize("last", [5, 6])
def test_a_break_keeps_the_rounds_that_are_whole(last):
    def at(point, replica, step):
        return "break" if point == "bottom" and step.index == last else None

    result = run(trainer(100, at, sync=ft.LocalSGD(3)), 2)
    expected = rounds_in_one_process(ft.LocalSGD(3), 6, (range(12), range(12, 23)))
    assert result.steps == 6
    assert_all_equal(result.values, expected)


def test_an_exception_before_a_round_s_last_update_undoes_the_round(tmp_path):
    train = trainer(6, once(tmp_path, "after commit", 1, 2, "raise"), sync=ft.LocalSGD(3))
    result = run(train, 2)
    assert [failure.kind for failure in result.failures] == ["raised"]
    assert {record.replica for record in result.records if record.step < 3} == {0}
    assert_counted_once(result)


def test_rounds_resume_with_their_momentum(tmp_path):
    sync = ft.DiLoCo(2)
    for total in 4, 8:
        result = run(trainer(total, sync=sync), 1, checkpoint_dir=tmp_path)
    assert_all_equal(result.values, rounds_in_one_process(sync, 8, [range(BATCH)]))


@pytest.mark.slow
def test_a_replica_returns_when_its_host_is_replaced_and_is_not_waited_for(cluster, wait_until):
    variables = {"PYTHONPATH": TESTS_PATH}
    workers, newcomers = cluster.workers(2, env=variables), queue.Queue()
    hosts = cluster.attach(workers, replace=lambda index: newcomers.get().address)
    with ft.start(trainer(10**6, pause_s=0.01), 2, hosts=hosts, **OPTIONS) as handle:
        assert handle.wait(3, PATIENCE_S)
        workers[1].process.terminate()
        wait_until(lambda: handle.members == [0] and not handle.procs(1))
        assert handle.wait(handle.step + 30, PATIENCE_S)
        newcomers.put(cluster.worker(env=variables))
        wait_until(lambda: handle.members == [0, 1])
        workers[0].process.terminate()
        wait_until(lambda: handle.members == [1])
        handle.stop()
        result = handle.result(PATIENCE_S)
    assert_all_equal(result.values, alone(result.steps))
    assert_counted_once(result)
