"""A proc forked from a warm template cannot be told from a fresh one."""

import importlib
import multiprocessing
import os
import random
import re
import sys
import threading

import fake_gpu
import pytest

from monarch.actor import Actor, SupervisionError, current_rank, default_bootstrap_cmd, endpoint


class Probe(Actor):
    @endpoint
    def run(self, function):
        return function()


def ask(procs, function):
    return procs.spawn("probe", Probe).run.call(function).get().values()


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return tmp_path / "warm.py"


def test_nothing_heavy_is_imported_unless_asked(spawn_procs):
    assert ask(spawn_procs(), lambda: {"torch", "numpy"} & sys.modules.keys()) == [set()]


@pytest.mark.slow
def test_preloading_torch_covers_its_lazy_parts_and_reseeds(spawn_procs):
    def draw():
        assert "torch._dynamo" in sys.modules
        numpy, torch = sys.modules["numpy"], sys.modules["torch"]
        return random.random(), numpy.random.random(), torch.rand(1, dtype=torch.double).item()

    draws = ask(spawn_procs({"gpus": 3}, preload=["numpy.random", "torch"]), draw)
    assert len({number for drawn in draws for number in drawn}) == 9


def test_a_forked_proc_looks_like_a_fresh_one(spawn_procs):
    def look():
        with open("/proc/self/status") as status:
            signals = [line for line in status if line.startswith(("SigBlk", "SigIgn"))]
        own_session = os.getsid(0) == os.getpid()
        surroundings = dict(os.environ), sys.path, sys.argv, os.getcwd(), os.getppid()
        return surroundings, signals, own_session, multiprocessing.get_start_method()

    forked = ask(spawn_procs(), look)
    assert forked == ask(spawn_procs(bootstrap_command=default_bootstrap_cmd()), look)
    assert forked[0][-1] == "forkserver"


def test_each_proc_has_an_authkey_and_a_native_thread_id_of_its_own(spawn_procs, module):
    def look():
        authkey = bytes(multiprocessing.current_process().authkey)
        return authkey, threading.main_thread().native_id == os.getpid()

    module.write_text("import multiprocessing")
    (first, is_right), (second, _) = ask(spawn_procs({"gpus": 2}, preload=["warm"]), look)
    assert first != second and is_right


def test_an_authkey_that_a_preloaded_module_sets_holds(spawn_procs, module):
    module.write_text("import multiprocessing as m; m.current_process().authkey = b'k' * 32")
    procs = spawn_procs(preload=["warm"])
    assert ask(procs, lambda: bytes(multiprocessing.current_process().authkey)) == [b"k" * 32]


def test_a_template_is_reused_until_a_file_or_the_environment_changes(
    spawn_procs, module, monkeypatch
):
    def imported():
        warm = sys.modules["warm"]
        return warm.VERSION, warm.PID

    module.write_text("import os; VERSION = 1; PID = os.getpid()")
    first = ask(spawn_procs(preload=["warm"]), imported)
    assert ask(spawn_procs(preload=["warm"]), imported) == first
    module.write_text("import os; VERSION = os.environ.get('VERSION', 2); PID = 0")
    assert ask(spawn_procs(preload=["warm"]), imported) == [(2, 0)]
    monkeypatch.setenv("VERSION", "3")
    assert ask(spawn_procs(preload=["warm"]), imported) == [("3", 0)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "No module named 'warm'"),
        ("raise ValueError('bad import')", "bad import"),
        ("import os; os._exit(3)", "status 3"),
        ("import threading; threading.Timer(99, print).start()", "starts a thread"),
    ],
)
def test_a_bad_preload_names_its_cause_and_can_be_put_right(spawn_procs, module, source, cause):
    if source:
        module.write_text(source)
    with pytest.raises(SupervisionError, match=cause):
        spawn_procs({"gpus": 2}, preload=["warm"]).initialized.get()
    module.write_text("")
    assert spawn_procs(preload=["warm"]).initialized.get()


def test_a_preload_may_load_the_gpus_driver_but_not_start_it(spawn_procs, module, tmp_path):
    load = f"import ctypes; driver = ctypes.CDLL({str(fake_gpu.build('cuda', tmp_path))!r})"
    module.write_text(f"{load}; driver.cuInit(0)")
    with pytest.raises(SupervisionError, match="initialises a GPU"):
        spawn_procs(preload=["warm"]).initialized.get()
    module.write_text(load)
    assert spawn_procs(preload=["warm"]).initialized.get()


def test_only_the_preloads_look_for_gpus_without_the_driver(spawn_procs, module, monkeypatch):
    monkeypatch.delenv(name := "PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)
    module.write_text(f"import os; SEEN = os.environ[{name!r}]")
    procs = spawn_procs(preload=["warm"])
    assert ask(procs, lambda: (sys.modules["warm"].SEEN, os.getenv(name))) == [("1", None)]


@pytest.mark.parametrize("through", ["bootstrap_command", "bootstrap"])
def test_a_ranks_variable_is_set_before_its_actors_class_imports_anything(
    spawn_procs, module, monkeypatch, through
):
    def bootstrap():
        with open("/proc/self/maps") as maps:
            assert not re.search("libtorch|libcuda|libamdhip", maps.read())
        assert "torch" not in sys.modules
        if through == "bootstrap":
            os.environ["CUDA_VISIBLE_DEVICES"] = str(current_rank().rank)

    def command(point):
        return default_bootstrap_cmd().with_env({"CUDA_VISIBLE_DEVICES": str(point.rank)})

    module.write_text("import os; SEEN = os.environ.get('CUDA_VISIBLE_DEVICES')")
    monkeypatch.delitem(sys.modules, "warm", raising=False)
    warm = importlib.import_module("warm")

    class Device(Actor):
        @endpoint
        def seen(self):
            return warm.SEEN

    chosen = command if through == "bootstrap_command" else None
    procs = spawn_procs({"gpus": 2}, bootstrap, bootstrap_command=chosen)
    assert procs.spawn("devices", Device).seen.call().get().values() == ["0", "1"]


def test_a_string_in_place_of_the_list_is_refused(spawn_procs):
    with pytest.raises(ValueError, match="list of module names"):
        spawn_procs(preload="torch")


def test_a_preloaded_modules_seeds_hold(spawn_procs, module):
    def draw():
        return random.random(), sys.modules["numpy"].random.random()

    import numpy  # not at the top, where every proc that loads this file would get it

    module.write_text("import numpy, random; random.seed(1); numpy.random.seed(2)")
    expected = random.Random(1).random(), numpy.random.RandomState(2).random()
    assert ask(spawn_procs({"gpus": 2}, preload=["warm"]), draw) == [expected] * 2


def test_a_proc_that_starts_afresh_imports_its_preloads_itself(spawn_procs, module):
    module.write_text("")
    procs = spawn_procs(preload=["warm"], bootstrap_command=default_bootstrap_cmd())
    assert ask(procs, lambda: "warm" in sys.modules) == [True]
