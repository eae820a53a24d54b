"""Fixtures that all the Python tests share."""

import contextlib
import inspect
import os
import queue
import subprocess
import sys
import textwrap
import time

import pytest

import monarch.actor

PATIENCE_S = 60  # Only a broken test waits this long.
POLL_INTERVAL_S = 0.005


@pytest.fixture(autouse=True)
def faults(request, monkeypatch):
    """A queue of the failures that reach the controller. Only tests that name it may cause any."""
    recorded = queue.Queue()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", recorded.put)
    yield recorded
    if "faults" not in inspect.signature(request.function).parameters and not recorded.empty():
        pytest.fail(f"unexpected fault: {recorded.get().report()}", pytrace=False)


@pytest.fixture
def spawn_procs():
    """`this_host().spawn_procs`, whose meshes are stopped after the test."""
    meshes = []

    def spawn(*args, **kwargs):
        meshes.append(monarch.actor.this_host().spawn_procs(*args, **kwargs))
        return meshes[-1]

    yield spawn
    for mesh in reversed(meshes):
        with contextlib.suppress(monarch.actor.ActorError):  # from a failed bootstrap
            mesh.stop().get(timeout=PATIENCE_S)


@pytest.fixture
def run_script(tmp_path):
    """Runs dedented source as a controller of its own, with extra environment variables."""

    def run(source, **env):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, str(script)],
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
