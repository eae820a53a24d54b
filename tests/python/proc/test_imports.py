"""The actors of one proc can import the same package at the same time."""

import importlib
import sys

import pytest
from hosts import PATIENCE_S, Probe

from monarch.actor import this_proc

pytestmark = pytest.mark.slow


def test_actors_that_enter_torch_by_different_modules_all_start(run_script):
    done = run_script("""
        import torch
        from torch.nn import Linear
        from monarch.actor import Actor, endpoint, this_host

        class ByClass(Actor):
            @endpoint
            def run(self, value):
                return Linear(1, 2).out_features

        class ByArgument(Actor):
            @endpoint
            def run(self, value):
                return len(value)

        class InTheBody(Actor):
            @endpoint
            def run(self, value):
                from torch.utils.data import TensorDataset
                from torch import ones

                return len(TensorDataset(ones(2)))

        proc = this_host().spawn_procs()
        work = [
            (ByArgument, torch.ones(2)),
            (ByArgument, torch.nn.Parameter(torch.ones(2))),
            (InTheBody, None),
            (ByClass, None),
        ]
        calls = [proc.spawn("actor", kind).run.call_one(value) for kind, value in work]
        print([call.get() for call in calls])
    """)
    assert done.stdout == "[2, 2, 2, 2]\n", done.stderr


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize("pause_s", [0.3, 2.5], ids=["brief", "stalled"])
def test_no_actor_sees_a_half_loaded_package(folder, spawn_procs, wait_until, pause_s):
    (folder / "slow").mkdir()
    (folder / "slow/part.py").write_text("import slow; VALUE = slow.EARLY")
    (folder / "slow/__init__.py").write_text(
        f"import os, time; os.mkdir({str(folder / 'begun')!r}); time.sleep({pause_s})\n"
        "EARLY = 1; from slow.part import VALUE"
    )
    proc = spawn_procs()
    first, second = proc.spawn("first", Probe), proc.spawn("second", Probe)
    whole = first.run.call_one(lambda: importlib.import_module("slow").VALUE)
    wait_until((folder / "begun").exists)
    part = second.run.call_one(lambda: importlib.import_module("slow.part").VALUE)
    assert (whole.get(), part.get()) == (1, 1)


def test_an_import_can_wait_for_an_actor_that_imports(folder, spawn_procs):
    (folder / "inner.py").write_text("VALUE = 7")
    (folder / "outer.py").write_text("import sys; VALUE = sys.ask()")

    def load():
        helper = this_proc().spawn("helper", Probe)
        sys.ask = lambda: helper.run.call_one(lambda: __import__("inner").VALUE).get()
        return importlib.import_module("outer").VALUE

    assert spawn_procs().spawn("probe", Probe).run.call_one(load).get(timeout=PATIENCE_S) == 7
