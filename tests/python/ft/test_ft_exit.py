"""A run ends with its script or its owner, promptly and in silence."""

import itertools
import sys

import pytest
import replicas

from monarch import ft
from monarch._runtime import process
from monarch.config import configured

pytestmark = pytest.mark.slow

# A stop that waited for a replica would outlast the test.
NO_TIMEOUT = {"HYPERACTOR_STOP_ACTOR_TIMEOUT": "1h", "HYPERACTOR_PROCESS_EXIT_TIMEOUT": "1h"}

ENDLESS = """
import time
from monarch import ft
from monarch.actor import Actor, endpoint, this_host

def train(replica):
    import torch

    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for step in replica.steps(10**9, global_batch=2, model=model, optimizer=optimizer):
        list(step.parts)
        step.commit()
        if step.index == 2:
            while True:
                print("still here")
                time.sleep(0.001)

class Owner(Actor):
    @endpoint
    def begin(self):
        assert ft.start(train, 1).wait(3)
"""


def test_a_script_that_raises_ends_its_run_and_shows_its_traceback_last(run_script):
    begin = "assert ft.start(train, 2).wait(3)"
    done = run_script(f"{ENDLESS}\n{begin}\nraise ValueError('typo')", **NO_TIMEOUT)
    assert done.returncode == 1
    assert done.stderr.endswith("ValueError: typo\n")
    assert "replica" not in done.stderr


def test_a_run_ends_while_its_replicas_wait_for_their_template(tmp_path, monkeypatch, wait_until):
    importing = tmp_path / "importing"
    source = f"import time\nopen({str(importing)!r}, 'w').close()\ntime.sleep(10**6)"
    (tmp_path / "endless_import.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    limits = "stop_actor_timeout", "host_spawn_ready_timeout", "mesh_proc_spawn_max_idle"
    with configured(**dict.fromkeys(limits, "1h")):
        run = ft.start(replicas.trainer(2), 2, preload=["endless_import"])
        wait_until(importing.exists)
        run.abort()
        with pytest.raises(ft.TrainingError, match="aborted"):
            run.result(100)


def test_a_run_ends_with_the_actor_that_started_it(run_script):
    begin = "this_host().spawn_procs().spawn('owner', Owner).begin.call_one().get()"
    assert run_script(f"{ENDLESS}\n{begin}", **NO_TIMEOUT).returncode == 0


def test_a_script_that_raises_stops_its_replicated_fit(run_script):
    source = """
        import threading, torch
        from torch.utils.data import DataLoader, TensorDataset
        from monarch.actor import this_host
        from monarch.parallel import parallelize

        trainer = parallelize(
            lambda: torch.nn.Linear(4, 1), this_host(), replicas=2,
            data=DataLoader(TensorDataset(torch.ones(8, 4), torch.ones(8, 1)), batch_size=4),
            loss=torch.nn.functional.mse_loss, optimizer=lambda each: torch.optim.SGD(each, 0.01),
        )
        has_begun = threading.Event()
        trainer.fit(10**9, callbacks=[lambda record: has_begun.set()])
        has_begun.wait()
        raise ValueError("typo")
    """
    done = run_script(source, **NO_TIMEOUT)
    assert done.returncode == 1
    assert "its fit is stopped" in done.stderr
    assert done.stderr.endswith("ValueError: typo\n")


def test_ctrl_c_at_any_line_of_start_leaves_no_run(tmp_path):
    def interrupt_at(count):
        lines = itertools.count()

        def trace(frame, event, argument):
            if frame.f_globals["__name__"] != ft.start.__module__:
                return None
            if event == "line" and next(lines) == count:
                raise KeyboardInterrupt
            return trace

        return trace

    earlier_work = {*process.current().background_work}
    for count in itertools.count():
        outer = sys.gettrace()
        sys.settrace(interrupt_at(count))
        try:
            run = ft.start(replicas.trainer(2), 1, checkpoint_dir=tmp_path, **replicas.OPTIONS)
            break
        except KeyboardInterrupt:
            assert {*process.current().background_work} <= earlier_work
        finally:
            sys.settrace(outer)
    with run:  # an earlier one would hold the folder's lock, or have made these steps
        replicas.assert_counted_once(run.result(100))
    assert count > 15
