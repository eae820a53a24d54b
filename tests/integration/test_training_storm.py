"""After 100 failures of every kind and at every point, the weights are those of one process."""

import collections
import contextlib
import os
import random
import threading
import time

import pytest
import replicas
from hosts import Cluster
from replicas import FAULTS, OPTIONS, alone, assert_all_equal, assert_counted_once

from monarch import ft

FAILURES, REPLICAS = 100, 3
POINTS = ["top", "part", "before commit", "in commit", "after commit", "start", "heal", "catch up"]
QUICK = ["kill", "segfault", "exit", "raise"]


def storm_trainer(folder, how):
    """A file in `folder` orders a fault, which the first rank that gets to its point suffers."""

    def strike(point, replica):
        for order in folder.glob(f"{replica.index} {point}, *"):
            with contextlib.suppress(FileNotFoundError):
                order.unlink()
                fault = FAULTS[order.name.partition(", ")[2]]
                if point != "in commit":
                    return fault()
                threading.Timer(random.random() / 300, fault).start()

    def train(replica):
        class Trap:
            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                time.sleep(0.1)  # so that there are steps to catch up
                strike("heal", replica)

        def at(point, replica, step):
            strike(point if step is None or step.parts else "catch up", replica)
            if point == "before commit" and step.parts:
                strike("in commit", replica)

        return replicas.trainer(10**6, at, how, pause_s=0.005, trap=Trap())(replica)

    return train


@pytest.mark.timeout(900)
@pytest.mark.parametrize("hosts_per_replica", [1, 2], ids=["single procs", "FSDP2 on two hosts"])
def test_a_hundred_failures_change_no_weight(tmp_path, monkeypatch, hosts_per_replica):
    monkeypatch.setenv("MONARCH_KEY_FILE", str(tmp_path / "key"))
    (orders := tmp_path / "orders").mkdir()
    chance, lost_hosts = random.Random(hosts_per_replica), 2
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        count = REPLICAS * hosts_per_replica + lost_hosts
        workers = cluster.workers(count, env={"PYTHONPATH": os.path.dirname(replicas.__file__)})
        run = ft.start(
            storm_trainer(orders, "fsdp" if hosts_per_replica > 1 else ""),
            REPLICAS,
            hosts=cluster.attach(workers, liveness_s=4),
            hosts_per_replica=hosts_per_replica,
            spares=lost_hosts,
            progress_timeout=3,
            startup_timeout=10,
            **OPTIONS,
        )

        def wait_for(failures):
            """Until there have been that many, and all replicas have committed since."""
            while len(run.failures) < failures or any(
                each.replica is not None and each.recovery_seconds is None for each in run.failures
            ):
                assert not run.done(), run.result()
                time.sleep(0.01)

        with run:
            assert run.wait(1)
            struck = collections.Counter()
            while (before := len(run.failures)) < FAILURES:
                if lost_hosts and before >= 90 - 30 * lost_hosts:
                    workers[2 - lost_hosts].kill()
                    lost_hosts -= 1
                    struck["lost host"] += 1
                    wait_for(before + 1)
                    continue
                expected = before
                for victim in chance.sample(range(REPLICAS), chance.choice([1, 1, 2])):
                    point = POINTS[sum(struck.values()) % len(POINTS)]
                    is_slow = chance.random() < (0.25 if point in POINTS[:5] else 0.08)
                    fault = chance.choice(["freeze", "hold the GIL"] if is_slow else QUICK)
                    fault = "kill" if (point, fault) == ("in commit", "raise") else fault
                    (orders / f"{victim} {point}, {fault}").touch()
                    if point in POINTS[5:]:  # which only a replacement gets to
                        (orders / f"{victim} part, kill").touch()
                    struck[fault] += 1
                    expected += 1 + (point in POINTS[5:])
                wait_for(expected)
            run.stop()
            result = run.result()

    assert struck.keys() == {*QUICK, "freeze", "hold the GIL", "lost host"}
    assert {failure.kind for failure in result.failures} <= {"died", "raised", "stalled", "link"}
    assert len(result.values) == REPLICAS
    assert_all_equal(result.values, alone(result.steps))
    assert_counted_once(result)
