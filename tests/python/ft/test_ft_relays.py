"""A run whose messages pass relays gives the same result, whatever becomes of the relays."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from hosts import is_alive
from replicas import OPTIONS, alone, assert_all_equal, assert_counted_once, trainer

from monarch import ft, testing

pytestmark = pytest.mark.slow


def relay_pids():
    command = [sys.executable, "-m", "monarch", "status", "--json", "--job", str(os.getpid())]
    procs = json.loads(subprocess.run(command, capture_output=True, check=False).stdout)["procs"]
    return [each["pid"] for each in procs if "relay" in each["mesh"] and is_alive(each["pid"])]


def note_route(point, replica, step):
    if point == "before commit":
        route = replica._client._route
        step.record(route=route.number if route.relay else 0)


def test_relays_that_die_or_freeze_cost_no_replica_and_change_no_weight():
    options = ft.Options(2, per_host={"gpus": 2}, progress_timeout=8, **OPTIONS)
    options.direct_ranks_max = 0
    seen = {0}

    def wait_for_new_routes():
        """Returns the relay's pid, once all four ranks have committed a step through a new one."""
        while True:
            assert not run.done(), run.result()
            step = run.step - 1
            routes = [each.values.get("route") for each in run.records if each.step == step]
            if len(new := [each for each in routes if each and each not in seen]) == 4:
                seen.update(new)
                (pid,) = relay_pids()
                return pid
            time.sleep(0.05)

    with ft.Run(trainer(10**6, note_route, "fsdp", pause_s=0.02), options) as run:
        for fault in signal.SIGKILL, signal.SIGSTOP:
            os.kill(wait_for_new_routes(), fault)
        last_relay = wait_for_new_routes()
        assert not run.failures
        testing.kill(run.procs(1)[0])
        while not (run.failures and run.failures[-1].recovery_seconds):
            assert run.wait(run.step + 1, timeout=100)
        run.stop()
        result = run.result(100)
    assert not is_alive(last_relay)
    assert [failure.replica for failure in result.failures if failure.kind != "link"] == [1]
    assert_all_equal(result.values, alone(result.steps))
    assert_counted_once(result)
