"""An edited module runs on the hosts without a new allocation."""

import asyncio
import contextlib
import fcntl
import importlib
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from hosts import PATIENCE_S, Probe, run_on

from monarch.actor import ActorError, Restart, SupervisionError, this_host
from monarch.job import exec_command
from monarch.tools.config import Workspace


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "model.py").write_text("VALUE = 1")
    return folder


@pytest.fixture
def start(cluster, tmp_path):
    """Workers, each with the root of that name, and an older `model` in its working directory."""

    def start(*roots):
        workers = [cluster.worker(env={"WORKSPACE_DIR": str(tmp_path / root)}) for root in roots]
        for worker in workers:
            (worker.folder / "model.py").write_text("VALUE = 0")
        return workers

    return start


def sync(hosts, *dirs, auto_reload=False, **options):
    workspace = Workspace(dirs[0] if isinstance(dirs[0], dict) else dirs, **options)
    asyncio.run(hosts.sync_workspace(workspace, auto_reload=auto_reload))


def probes_on(hosts, **options):
    return hosts.spawn_procs(**options).spawn("probes", Probe)


def values(probes, module="model"):
    return run_on(probes, lambda: importlib.import_module(module).VALUE)


def tree(folder):
    paths = (os.path.join(top, n) for top, dirs, files in os.walk(folder) for n in dirs + files)
    return {os.path.relpath(path, folder): os.lstat(path).st_ino for path in paths}


@pytest.mark.slow
def test_each_edit_reaches_new_procs_even_from_a_warm_template(cluster, start, source):
    hosts = cluster.attach(start("a", "b"))
    early_slice = hosts.slice(hosts=1)
    assert values(probes_on(hosts, preload=["model"])) == [0, 0]
    for number in 1, 2, 3:  # of one size, within a second, which bytecode cannot tell apart
        (source / "model.py").write_text(f"VALUE = {number}")
        sync(hosts, source)
        assert values(probes_on(hosts, preload=["model"])) == [number, number]
    assert values(probes_on(early_slice)) == [3]


def test_a_new_module_displaces_one_that_a_template_has_imported(cluster, start, source):
    hosts = cluster.attach(start("a"))
    (source / "model.py").unlink()
    sync(hosts, source)
    assert values(probes_on(hosts, preload=["model"])) == [0]
    (source / "model.py").write_text("VALUE = 1")
    sync(hosts, source)
    assert values(probes_on(hosts, preload=["model"])) == [1]


def test_copies_nested_procs_and_commands_have_it_too(cluster, start, source, spawn_procs):
    hosts = cluster.attach(start("a"))
    (source / "tool.py").write_text("import model; exit(model.VALUE + 10)")
    sync(hosts, source)

    def value_on(hosts):
        probe = (hosts or this_host()).spawn_procs().spawn("probe", Probe)
        return probe.run.call_one(lambda: importlib.import_module("model").VALUE).get()

    assert run_on(spawn_procs().spawn("probe", Probe), value_on, hosts) == [1]
    assert run_on(probes_on(hosts), value_on, None) == [1]
    assert exec_command(hosts, ["tool.py"]).get(PATIENCE_S) == 11


def test_packages_and_src_folders_are_importable(cluster, start, source, tmp_path, monkeypatch):
    for file in source / "src/inner.py", tmp_path / "package/__init__.py":
        file.parent.mkdir()
        file.write_text("VALUE = 5")
    hosts = cluster.attach(start("a"))
    monkeypatch.syspath_prepend(source / "src")
    sync(hosts, {source: "", tmp_path / "package": "lib/package"})
    probes = probes_on(hosts)
    files = run_on(probes, lambda: [__import__(n).__file__ for n in ("inner", "package")])
    assert files == [[f"{tmp_path}/a/src/inner.py", f"{tmp_path}/a/lib/package/__init__.py"]]


def test_only_changes_are_sent_and_once_for_a_shared_file_system(cluster, start, source, tmp_path):
    (source / "weights").write_bytes(data := os.urandom(9 << 20))
    relays = [cluster.relay(worker) for worker in start("shared", "shared")]
    hosts = cluster.attach(relays)
    sync(hosts, source)
    assert (tmp_path / "shared/project/weights").read_bytes() == data
    assert len(data) < (sent := sum(r.bytes_forwarded for r in relays)) < 1.1 * len(data)
    before = tree(tmp_path / "shared/project")
    (source / "model.py").write_text("VALUE = 2")
    (source / "weights").touch()
    sync(hosts, source)
    assert sum(relay.bytes_forwarded for relay in relays) - sent < 200 << 10
    assert tree(tmp_path / "shared/project")["weights"] == before["weights"]
    assert values(probes_on(hosts)) == [2, 2]


def test_it_removes_only_what_it_has_put_there(cluster, start, source, tmp_path):
    (copy := tmp_path / "a/project").mkdir(parents=True)
    for path in "gone/deep/part.py", "runs/config", "edited", "theirs", "swapped":
        (source / path).parent.mkdir(parents=True, exist_ok=True)
        (source / path).write_text("VALUE = 1")
    shutil.copy(source / "theirs", copy)
    hosts = cluster.attach(start("a"))
    sync(hosts, source)
    assert values(probes_on(hosts), "gone.deep.part") == [1]
    (copy / "runs/checkpoint").touch()
    (copy / "edited").write_text("on the host")
    (copy / "model.py").write_text("VALUE = 9")
    shutil.rmtree(source)
    (source / "swapped").mkdir(parents=True)
    (source / "swapped/file").touch()
    (source / "model.py").write_text("VALUE = 1")
    sync(hosts, source)
    kept = {"runs", "runs/checkpoint", "edited", "theirs"}
    assert set(tree(copy)) == {"model.py", "swapped", "swapped/file", *kept}
    assert (copy / "model.py").read_text() == "VALUE = 1"


def test_odd_files_arrive_and_private_ones_do_not(cluster, start, source, tmp_path):
    names = "-rf", "a b\n*[c].py", os.fsdecode(b"\xff"), "n" * 255
    private = ".git/config", ".monarch/job_state.pkl", "env/pyvenv.cfg", "out/x", "big.ckpt"
    for path in *names, *private:
        (source / path).parent.mkdir(exist_ok=True)
        (source / path).write_bytes(os.fsencode(path))
    (source / "-rf").chmod(0o700)
    os.mkfifo(source / "pipe")
    (source / "inside").symlink_to(source / "model.py")
    (source / "outside").symlink_to("../data")
    (source / "loop").symlink_to(".")
    sync(cluster.attach(start("a")), source, exclude=["out/", "*.ckpt"])
    copy = tmp_path / "a/project"
    assert set(tree(copy)) == {"model.py", "inside", "outside", "loop", *names}
    assert all((copy / name).read_bytes() == os.fsencode(name) for name in names)
    assert (copy / "-rf").stat().st_mode & 0o777 == 0o700
    links = [os.readlink(copy / name) for name in ("inside", "outside", "loop")]
    assert links == ["model.py", str(tmp_path / "data"), "."]


def test_it_never_writes_through_a_link(cluster, start, source, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "file").write_text("precious")
    (source / "ours").symlink_to(data)
    hosts = cluster.attach(start("a"))
    sync(hosts, source)
    (source / "ours").unlink()
    (source / "ours").mkdir()
    (source / "ours/file").write_text("new")
    sync(hosts, source)
    assert (tmp_path / "a/project/ours/file").read_text() == "new"
    (tmp_path / "a/project/theirs").symlink_to(data)
    (source / "ours").rename(source / "theirs")
    with pytest.raises(FileExistsError, match="behind a link"):
        sync(hosts, source)
    assert (data / "file").read_text() == "precious"


def test_the_default_root_is_private(cluster, source, tmp_path, monkeypatch):
    monkeypatch.delenv("WORKSPACE_DIR", raising=False)
    hosts = cluster.attach([cluster.worker(env={"HOME": str(tmp_path)})])
    sync(hosts, source)
    [root] = (tmp_path / ".monarch/workspaces").iterdir()
    assert root.stat().st_mode & 0o777 == 0o700
    assert run_on(probes_on(hosts), os.getenv, "WORKSPACE_DIR") == [str(root)]


def test_auto_reload_changes_running_procs(cluster, start, source):
    hosts = cluster.attach(start("a"))
    (source / "steady.py").write_text("import os; VALUE = os.urandom(8)")
    probes = probes_on(hosts)
    assert values(probes) == [0]
    sync(hosts, source, auto_reload=True)
    assert values(probes) == [1]
    steady = values(probes, "steady")
    (source / "model.py").write_text("VALUE = 2")
    sync(hosts, source)
    assert values(probes) == [1]
    sync(hosts, source, auto_reload=True)
    assert (values(probes), values(probes, "steady")) == ([2], steady)
    (source / "model.py").write_text("VALUE =")
    with pytest.raises(ActorError, match="SyntaxError"):
        sync(hosts, source, auto_reload=True)
    assert values(probes) == [2]


def test_a_host_that_replaces_a_lost_one_catches_up(cluster, start, source, wait_until):
    lost, spare = start("a", "spare")
    hosts = cluster.attach([lost], [spare])
    sync(hosts, source)
    probes = probes_on(hosts, preload=["model"], restart=Restart(max_restarts=1))
    assert values(probes) == [1]
    lost.close()

    def has_moved():
        with contextlib.suppress(SupervisionError):
            return run_on(probes, os.getcwd) == [str(spare.folder)]

    wait_until(has_moved)
    assert values(probes) == [1]


def test_a_cancelled_sync_ends_and_leaves_no_part_of_a_file(cluster, start, source, tmp_path):
    (source / "weights").write_bytes(bytes(64 << 20))
    relay = cluster.relay(*start("a"), bytes_per_s=32 << 20)
    hosts = cluster.attach([relay])

    async def cancel_midway():
        syncing = asyncio.create_task(hosts.sync_workspace(Workspace([source])))
        while relay.bytes_forwarded < 6 << 20:
            assert not syncing.done()
            await asyncio.sleep(0.005)
        syncing.cancel()

    asyncio.run(cancel_midway())
    assert set(tree(tmp_path / "a/project")) <= {"model.py"}


def test_what_cannot_work_is_refused(cluster, start, source, tmp_path):
    (tmp_path / "file").touch()
    hosts = cluster.attach(start("file/below"))
    for reference in hosts.slice(hosts=0), pickle.loads(pickle.dumps(hosts)):
        with pytest.raises(RuntimeError, match="a slice or a copy"):
            sync(reference, source)
    with pytest.raises(NotImplementedError, match="conda"):
        asyncio.run(hosts.sync_workspace(Workspace([source]), conda=True))
    with pytest.raises(NotADirectoryError, match="missing, which is not a folder"):
        sync(hosts, tmp_path / "missing")
    with pytest.raises(OSError, match="set WORKSPACE_DIR"):
        sync(hosts, source)
    for dirs in {source: "../up"}, {source: "/etc"}, {source: "x", tmp_path: "x/"}:
        with pytest.raises(ValueError, match=r"relative path|two folders"):
            Workspace(dirs)


def test_a_sync_waits_for_another_into_the_same_root(cluster, start, source, tmp_path):
    hosts = cluster.attach(start("a"))
    sync(hosts, source)
    (source / "model.py").write_text("VALUE = 2")
    with ThreadPoolExecutor() as pool, open(tmp_path / "a/.monarch-sync/lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        second = pool.submit(sync, hosts, source)
        assert not wait([second], timeout=1).done
        assert (tmp_path / "a/project/model.py").read_text() == "VALUE = 1"
    second.result()
    assert values(probes_on(hosts)) == [2]
