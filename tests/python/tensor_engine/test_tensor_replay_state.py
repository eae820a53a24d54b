"""Whatever state a replayed step reads, and whoever issues beside it, it equals the plain step."""

import concurrent.futures
import datetime
import importlib.util
import os
import sys
import time
import types

import numpy as np
import pytest
import torch
from hosts import PATIENCE_S, Probe
from torch import nn
from torch.testing import assert_close

import monarch
from monarch import RemoteException, inspect, remote, replayed, replicate
from monarch.tensor_engine import _settings
from monarch.tensor_engine._aliases import copy_together
from monarch.tensor_engine._controller import issue_lock
from monarch.tensor_engine._replay import call_tracer

LIBRARY = """
import types

FACTOR = 1.0
settings = types.SimpleNamespace(factor=1.0)

def scaled(x):
    return x * FACTOR * settings.factor

class Node:
    def __init__(self, child):
        self.child = child
"""


@pytest.fixture(scope="module")
def procs(spawn_for_module):
    return spawn_for_module({"gpus": 2}, preload=["monarch.tensor_engine"])


@pytest.fixture
def one(procs):
    with procs.activate():
        return torch.ones(())


@pytest.fixture
def library(tmp_path, monkeypatch):
    (path := tmp_path / "site-packages/library.py").parent.mkdir()
    path.write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("library", path)
    monkeypatch.setitem(sys.modules, "library", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def test_a_replay_follows_libraries_large_containers_and_deep_objects(one, library, monkeypatch):
    long, array, local = [1.0] * 5000, np.ones(300_000), torch.ones(1)
    deep = leaf = library.Node(1.0)
    for _ in range(20):
        deep = library.Node(deep)
    dropout, data, holder = nn.Dropout(0.5), bytearray([1]), types.SimpleNamespace(name="FACTOR")
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)

    @replayed
    def step(x):
        node = deep
        while isinstance(node, library.Node):
            node = node.child
        near = long[-1] * float(array[-1]) * local.item() * data[0] * node
        torchs = 2 * dropout.p * optimizer.param_groups[0]["lr"]
        return library.scaled(x) * near * torchs * float(os.getenv(holder.name, "1"))

    changes = [
        lambda: None,
        lambda: setattr(library, "FACTOR", 2.0),
        lambda: setattr(library.settings, "factor", 2.0),
        lambda: long.__setitem__(-1, 2.0),
        lambda: array.__setitem__(-1, 2.0),
        lambda: local.data.fill_(2),
        lambda: data.__setitem__(0, 2),
        lambda: setattr(leaf, "child", 2.0),
        lambda: setattr(dropout, "p", 1.0),
        lambda: optimizer.param_groups[0].update(lr=2.0),
        lambda: monkeypatch.setenv("FACTOR", "2"),
    ]
    for power, change in enumerate(changes):
        change()
        replays = step.replays
        assert [step(one).item() for _ in range(4)] == [2**power] * 4
        assert step.replays > replays


@pytest.mark.parametrize("source", ["file", "time", "date", "actor", "too much"])
def test_a_step_that_reads_what_cannot_be_watched_runs_as_it_is(procs, one, tmp_path, source):
    path, probe = tmp_path / "late", procs.spawn("probes", Probe).slice(gpus=0)
    huge, end = np.zeros(3 << 20) if source == "too much" else None, [float("inf")]
    read = {
        "file": lambda: path.exists(),
        "time": lambda: time.time() > end[0],
        "date": lambda: datetime.datetime.now().timestamp() > end[0],
        "actor": lambda: probe.run.call_one(os.path.exists, str(path)).get(),
        "too much": lambda: bool(huge[-1]),
    }[source]
    step = replayed(lambda x: x * read())
    with pytest.warns(UserWarning, match="not replayed, since it (calls|communicates|can reach)"):
        assert [step(one).item() for _ in range(8)] == [0] * 8
    path.touch()
    end[0] = 0
    if huge is not None:
        huge[-1] = 1
    assert step(one).item() == 1 and step.replays == 0


def test_a_step_that_prints_goes_on_printing(one, capsys):
    step = replayed(lambda x: print("ran") or x + 1)
    for _ in range(5):
        step(one)
    assert capsys.readouterr().out.count("ran") == 5


def test_threads_replay_and_coalesce_beside_each_other(procs):
    def count(way):
        with procs.activate():
            total = torch.zeros(())
        step = replayed(lambda: total.add_(1))
        for _ in range(150):
            if way == "replays":
                step()
            elif way == "issues":
                assert total.add_(1).item()
            else:
                with pytest.raises(KeyError), monarch.coalescing():
                    total.neg()
                    time.sleep(0.001)
                    raise KeyError
                with monarch.coalescing():
                    total.add_(1)
        return inspect(total).item(), step.replays > 0

    ways = ["replays", "coalesces", "issues"] * 2
    with concurrent.futures.ThreadPoolExecutor(len(ways)) as threads:
        assert [*threads.map(count, ways)] == [(150, way == "replays") for way in ways]


def test_a_block_that_waits_for_another_threads_operation_does_not_hang(one, monkeypatch):
    monkeypatch.setattr(issue_lock, "STALL_S", 0.1)
    with concurrent.futures.ThreadPoolExecutor(1) as thread, monarch.coalescing():
        error = thread.submit(one.add_, 1).exception(PATIENCE_S)
    assert "must not wait for them" in str(error) and one.item() == 1


def test_the_procs_follow_the_scripts_global_settings(procs, one):
    def settings():
        return torch.get_float32_matmul_precision(), torch._C._get_cudnn_allow_tf32()

    assert _settings.current() == _settings.DEFAULTS
    with procs.activate():
        remote(lambda: torch._C._set_cudnn_allow_tf32(False)).call().get()
        index, values = torch.zeros(1).long(), torch.ones(1)
        values.put_(index, values.clone())
        torch.set_float32_matmul_precision("high")
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(RemoteException, match="deterministic"):
                inspect(values.put_(index, values.clone()))
            assert remote(settings).call().get().values() == [("high", False)] * 2
        finally:
            torch.set_float32_matmul_precision("highest")
            torch.use_deterministic_algorithms(False)
        assert remote(settings).call().get().values() == [("highest", False)] * 2


def test_a_remote_functions_plain_values_are_those_of_this_call(procs, one):
    describe = remote(lambda x: (x + 1, x.item()))
    assert [describe(one * n)[1] for n in (1, 2)] == [1, 2]
    with monarch.coalescing():
        result, _ = describe(one * 3)
    with pytest.raises(RemoteException, match=r"gave the values \[3.0\], where \[2.0\]"):
        inspect(result)
    with pytest.raises(RuntimeError, match="different values that are no tensors"):
        describe(one * procs.rank_tensor("gpus"))


def test_replicated_tensors_that_overlap_still_share_their_elements(procs):
    def run(send, fetch):
        flat = torch.arange(8.0)
        state = send(
            {
                "a": flat[1:5].view(2, 2),
                "tied": flat[1:5].view(2, 2).T,
                "b": flat[4:6],
                "c": flat[6:],
            }
        )
        state["a"].mul_(10)
        return fetch(state)

    with procs.activate() as mesh, monarch.no_mesh.activate():

        def send(state):
            with mesh.activate():
                return replicate(state)

        assert_close(run(send, inspect), run(lambda state: state, lambda state: state))


def test_the_files_and_folders_that_the_tracer_names_exist():
    assert all(map(os.path.exists, [call_tracer._ENGINE_FOLDER, *call_tracer._COMMUNICATING]))


def test_copies_share_elements_exactly_where_their_sources_do():
    matrix = torch.arange(12.0).view(3, 4)
    sources = [matrix[1:, 0], matrix[:, 1], matrix[2, :1], torch.ones(2), matrix[:0]]
    copies = copy_together(sources, torch.Tensor.clone)
    assert_close(copies, sources)
    copies[0].fill_(-1)
    assert copies[2].item() == -1 and copies[1].tolist() == [1, 5, 9] and matrix.min() == 0
