"""All the Python tests share these fixtures."""

import contextlib
import inspect
import os
import queue
import signal
import subprocess
import sys
import textwrap
import time
import uuid

import pytest
from hosts import PATIENCE_S, Cluster

import monarch.actor

POLL_INTERVAL_S = 0.005

# A shell's background job ignores Ctrl-C, and what the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # real GPUs are for tests/gpu
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer otherwise
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # and `datasets` each file that it loads


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """Removes a variable that would make each test need a template of its own."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.fixture(scope="session", autouse=True)
def key_file(tmp_path_factory):
    """Takes the place of ~/.monarch/key, here and in every process that a test starts."""
    path = tmp_path_factory.mktemp("key") / "key"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MONARCH_KEY_FILE", str(path))
        yield path


@pytest.fixture(autouse=True)
def faults(request, monkeypatch):
    """Queues the failures that reach the controller. Only tests that name it may cause any."""
    recorded = queue.Queue()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", recorded.put)
    yield recorded
    if "faults" not in inspect.signature(request.function).parameters and not recorded.empty():
        pytest.fail(f"unexpected fault: {recorded.get().report()}", pytrace=False)


@contextlib.contextmanager
def _spawning():
    meshes = []

    def spawn(*args, **kwargs):
        meshes.append(monarch.actor.this_host().spawn_procs(*args, **kwargs))
        return meshes[-1]

    yield spawn
    for mesh in reversed(meshes):
        with contextlib.suppress(monarch.actor.ActorError):  # from a failed bootstrap
            mesh.stop().get(timeout=PATIENCE_S)


@pytest.fixture
def spawn_procs():
    """Gives `this_host().spawn_procs`, whose meshes are stopped after the test."""
    with _spawning() as spawn:
        yield spawn


@pytest.fixture(scope="module")
def spawn_for_module():
    """Gives what `spawn_procs` does, for procs that serve a whole module."""
    with _spawning() as spawn:
        yield spawn


@pytest.fixture(scope="module")
def four_procs(spawn_for_module):
    from models import PRELOAD

    return spawn_for_module({"ranks": 4}, preload=PRELOAD)


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    """Gives a cluster that serves a whole module, whose tests must leave them running."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


@pytest.fixture
def run_script(tmp_path):
    """Runs dedented source as a controller of its own, with extra environment variables."""

    def run(source, cwd=None, **env):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, str(script)],
            cwd=cwd,
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    return run


@pytest.fixture
def wait_until():
    """Polls a predicate until it gives a true value, and returns that value."""

    def wait(predicate, timeout=PATIENCE_S):
        deadline = time.monotonic() + timeout
        while not (value := predicate()):
            if time.monotonic() > deadline:
                pytest.fail(f"the condition was still false after {timeout} s")
            time.sleep(POLL_INTERVAL_S)
        return value

    return wait


class Job:
    """A controller in a session of its own, and every process that descends from it."""

    def __init__(self, script, folder, **options):
        self.folder = folder
        self._mark = f"MONARCH_TEST_JOB={uuid.uuid4()}"
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        with self._stdout.open("w") as out, self._stderr.open("w") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": folder}
            self.process = subprocess.Popen(
                [sys.executable, "-u", str(script)],
                env=os.environ | dict([self._mark.split("=")]),
                start_new_session=True,
                **defaults | options,
            )

    stdout = property(lambda self: self._stdout.read_text())
    stderr = property(lambda self: self._stderr.read_text())

    def wait(self):
        return self.process.wait(PATIENCE_S)

    def pids(self):
        found = []
        for pid in filter(str.isdecimal, os.listdir("/proc")):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:
                if self._mark.encode() in environment.read():
                    found.append(int(pid))
        return found


@pytest.fixture
def start_job(tmp_path, wait_until):
    """Starts dedented source as a `Job`. The test fails if any of its processes is left over."""
    jobs = []

    def start(source, **options):
        folder = tmp_path / f"job{len(jobs)}"
        folder.mkdir()
        (folder / "script.py").write_text(textwrap.dedent(source))
        jobs.append(Job(folder / "script.py", folder, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        try:
            wait_until(lambda job=job: not job.pids(), timeout=15)
        finally:
            for pid in job.pids():
                os.kill(pid, signal.SIGKILL)
            job.wait()


@pytest.fixture(scope="module")
def two_workers(shared_cluster):
    return shared_cluster.workers(2)
