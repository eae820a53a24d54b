"""A replacement runs the code that its mesh or run began with, or is refused."""

import asyncio
import importlib
import inspect
import multiprocessing
import os
import queue
import shutil
import signal
import sys

import cloudpickle
import pytest
from hosts import PATIENCE_S, Probe, run_on
from launching import WAITER, Site, free_port

from monarch import ft, testing
from monarch.actor import Restart, SupervisionError, this_host
from monarch.spmd import SPMDActor
from monarch.tools.config import Workspace

SOURCE = """
from hosts import Probe

VALUE = {}

class Reader(Probe):
    def __init__(self):
        self.seen = VALUE

def get():
    return VALUE
"""


@pytest.fixture(autouse=True, scope="module")
def by_value():
    """So that the procs need not import this file, and with it pytest."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes the module `project.settings`, whose `VALUE` is 1 at first."""
    folder = tmp_path / "code" / "project"
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    monkeypatch.syspath_prepend(folder.parent)

    def edit(value):
        (folder / "settings.py").write_text(SOURCE.format(value))

    edit.folder = folder
    edit(1)
    yield edit
    for name in "project", "project.settings":
        sys.modules.pop(name, None)


class Restarts:
    def __init__(self):
        self._heard = queue.Queue()
        self.policy = Restart(on_restart=self._heard.put)

    def replace(self, procs):
        testing.kill(procs)
        self.wait()

    def wait(self):
        self._heard.get(timeout=PATIENCE_S)


@pytest.fixture
def restarts():
    return Restarts()


def value():
    return importlib.import_module("project.settings").VALUE


@pytest.mark.slow
@pytest.mark.parametrize("change", ["edited", "broken", "removed"])
@pytest.mark.parametrize("preload", [[], ["project.settings"]], ids=["lazy", "preloaded"])
def test_a_replacement_runs_the_original(spawn_procs, edit, restarts, preload, change):
    procs = spawn_procs({"gpus": 2}, preload=preload, restart=restarts.policy)
    probes = procs.spawn("probes", Probe)
    assert run_on(probes, value) == [1, 1]
    shutil.rmtree(edit.folder) if change == "removed" else edit(2 if change == "edited" else "(")
    restarts.replace(procs.slice(gpus=1))
    assert run_on(probes, value) == [1, 1]


def test_a_class_is_constructed_again_from_the_original_and_a_new_mesh_sees_the_edit(
    spawn_procs, edit, restarts
):
    def start():
        procs = spawn_procs(preload=["project.settings"], restart=restarts.policy)
        return procs, procs.spawn("reader", importlib.import_module("project.settings").Reader)

    procs, old = start()
    assert old.numbers.call_one().get() == 1
    edit(22)
    assert start()[1].numbers.call_one().get() == 22
    restarts.replace(procs)
    assert old.numbers.call_one().get() == 1
    assert run_on(old, lambda: inspect.getsource(sys.modules["project.settings"])) == [
        SOURCE.format(1)
    ]


def test_a_module_that_no_proc_had_loaded_is_the_original_too_also_in_a_child(
    spawn_procs, edit, restarts
):
    def here_and_in_a_child():
        own = value()
        with multiprocessing.Pool(1) as pool:
            return own, pool.apply(value)

    procs = spawn_procs(restart=restarts.policy)
    probe = procs.spawn("probe", Probe)
    procs.initialized.get()
    edit(2)
    restarts.replace(procs)
    assert run_on(probe, here_and_in_a_child) == [(1, 1)]


def test_a_reload_changes_the_code_of_the_mesh(spawn_procs, edit, restarts):
    procs = spawn_procs(restart=restarts.policy)
    probe = procs.spawn("probe", Probe)
    assert run_on(probe, value) == [1]
    edit(2)
    assert run_on(probe, lambda: importlib.reload(sys.modules["project.settings"]).VALUE) == [2]
    edit(3)
    restarts.replace(procs)
    assert run_on(probe, value) == [2]


def test_a_script_is_run_again_as_it_was(spawn_procs, edit, restarts, tmp_path):
    script, log = tmp_path / "train.py", tmp_path / "log"
    procs = spawn_procs({"gpus": 1}, restart=restarts.policy)
    ranks = procs.spawn("ranks", SPMDActor)
    for text in "old", "new":
        script.write_text(f"with open({str(log)!r}, 'a') as file: file.write({text!r})")
        ranks.main.call("127.0.0.1", free_port(), [str(script)]).get()
        restarts.replace(procs)
    assert log.read_text() == "oldold"


@pytest.mark.parametrize("preload", [[], ["installed"]], ids=["lazy", "preloaded"])
def test_a_replacement_is_refused_a_package_that_was_installed_anew(
    spawn_procs, restarts, tmp_path, monkeypatch, faults, preload
):
    file = tmp_path / "site-packages" / "installed.py"
    file.parent.mkdir()
    file.write_text("VERSION = 1")
    monkeypatch.syspath_prepend(file.parent)
    procs = spawn_procs(preload=preload, restart=restarts.policy)
    probe = procs.spawn("probe", Probe)
    assert run_on(probe, lambda: __import__("installed").VERSION) == [1]
    file.write_text("VERSION = 22")
    restarts.replace(procs)
    error = probe.run.call_one(lambda: __import__("installed").VERSION).exception()
    assert f"{file} has changed since" in str(error)
    if isinstance(error, SupervisionError):
        assert str(file) in faults.get(timeout=PATIENCE_S).report()


@pytest.mark.slow
@pytest.mark.parametrize("preload", [[], ["project.settings"]], ids=["lazy", "preloaded"])
def test_a_spare_runs_the_original_although_it_fetches_a_later_workspace(
    cluster, edit, restarts, tmp_path, preload
):
    workers = [cluster.worker(env={"WORKSPACE_DIR": str(tmp_path / name)}) for name in "ab"]
    hosts = cluster.attach(workers[:1], spares=workers[1:], liveness_s=2)
    asyncio.run(hosts.sync_workspace(Workspace([edit.folder])))
    probe = hosts.spawn_procs(preload=preload, restart=restarts.policy).spawn("probe", Probe)
    assert run_on(probe, value) == [1]
    edit(2)
    workers[0].kill()
    restarts.wait()
    assert run_on(probe, value) == [1]
    assert run_on(hosts.spawn_procs().spawn("new", Probe), value) == [2]


@pytest.mark.slow
def test_a_new_replica_and_the_procs_that_it_starts_run_the_original(edit, wait_until):
    def train(replica):
        import torch

        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in replica.steps(10**9, global_batch=2, model=model, optimizer=optimizer):
            for part in step.parts:
                (model(torch.zeros(1)) * part.weight).sum().backward()
            if step.commit():
                optimizer.step()
        return value(), *run_on(this_host().spawn_procs().spawn("helper", Probe), value)

    with ft.start(train, replicas=2) as run:
        assert run.wait(step=2, timeout=PATIENCE_S)
        edit(2)
        testing.kill(run.procs(replica=1)[0])
        wait_until(lambda: run.failures)
        assert run.wait(step=run.step + 2, timeout=PATIENCE_S)
        wait_until(lambda: run.members == [0, 1])
        run.stop()
        assert run.result().values == [(1, 1), (1, 1)]


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    site.write("import own\nprint('old', own.VALUE, __name__)\n" + WAITER)
    site.write("VALUE = 1", "own.py")
    yield site
    site.close()


@pytest.mark.parametrize("program", ["script.py", "-m script"])
def test_restarted_ranks_run_the_original_script_and_modules(site, program):
    launch = site.start(f"--max-restarts 1 {program}")
    (pid,) = site.await_ranks(1)
    site.write("print('new')")
    site.write("VALUE = 22", "own.py")
    os.kill(pid, signal.SIGKILL)
    site.await_ranks(1, attempt=1)
    site.release()
    assert launch.lines() == ["old 1 __main__"] * 2


def test_a_restart_without_python_is_refused_if_its_script_has_changed(site):
    launch = site.start(f"--max-restarts 1 --no-python {sys.executable} script.py")
    (pid,) = site.await_ranks(1)
    site.write("print('new')")
    os.kill(pid, signal.SIGKILL)
    assert launch.wait() == 1
    assert "script.py has changed since the run began" in launch.stderr


def test_a_restarted_rank_is_refused_a_package_that_was_installed_anew(site):
    site.write("import installed\n" + WAITER)
    site.write("", "site-packages/installed.py")
    path = os.pathsep.join([str(site.folder / "site-packages"), os.getenv("PYTHONPATH", "")])
    launch = site.start("--max-restarts 1 script.py", PYTHONPATH=path.rstrip(os.pathsep))
    (pid,) = site.await_ranks(1)
    site.write("VERSION = 2", "new.py")
    (site.folder / "new.py").replace(site.folder / "site-packages/installed.py")
    os.kill(pid, signal.SIGKILL)
    assert launch.wait() == 1
    assert "installed.py has changed since" in launch.stderr


def test_a_node_that_comes_after_an_edit_is_refused(site):
    flags = f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}"
    first = site.start(f"{flags} --rdzv-conf last_call_timeout=0.1 script.py")
    site.await_ranks(1)
    site.write("VALUE = 22", "own.py")
    late = site.start(f"{flags} script.py")
    assert late.wait() == 1
    assert "own.py on " in late.stderr and "is not what the run began with" in late.stderr
    site.release()
    assert first.lines() == ["old 1 __main__"]
