"""Actors work in a real IPython kernel."""

import textwrap

import pytest
from jupyter_client.manager import KernelManager

WORKER = """
    class Worker(Actor):
        @endpoint
        async def version(self):
            print("version", "{0}")
            return {0}

        @endpoint
        async def sleep(self):
            await asyncio.sleep(3600)

        @endpoint
        async def divide(self):
            return {0} / 0

        @endpoint
        async def crash(self):
            ctypes.string_at(0)

    worker = this_host().spawn_procs().spawn("worker", Worker)
"""


class Notebook:
    def __init__(self, manager):
        self.manager = manager
        self.client = manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(60)
        self.shown = ""

    def run(self, source, interrupt_at=None):
        """Returns the cell's streams and error."""
        start = len(self.shown)
        request = self.client.execute(textwrap.dedent(source), stop_on_error=False)
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            content = message["content"]
            self.shown += content.get("text", "")
            if message["msg_type"] == "error":
                self.shown += f"{content['ename']}: {content['evalue']}"
            if interrupt_at and interrupt_at in content.get("text", ""):
                self.manager.interrupt_kernel()
            is_ours = message["parent_header"].get("msg_id") == request
            if is_ours and content.get("execution_state") == "idle":
                return self.shown[start:]


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.start_kernel()
    started = Notebook(manager)
    yield started
    started.client.stop_channels()
    manager.shutdown_kernel()


def test_a_notebook_outlives_interrupts_redefinitions_and_crashes(notebook, wait_until):
    notebook.run("import asyncio, ctypes, os\nfrom monarch.actor import *")
    assert notebook.run(WORKER.format(1)) == ""
    assert "[anon 0] version 1" in notebook.run("assert await worker.version.call_one() == 1")
    assert "got 1" in notebook.run("print('got', worker.version.call_one().get())")
    assert "return 1 / 0" in notebook.run("await worker.divide.call_one()")

    cell = "sleeping = worker.sleep.call_one(); print('wait' + 'ing', flush=True); sleeping.get()"
    assert "KeyboardInterrupt" in notebook.run(cell, interrupt_at="waiting")
    assert "got 1" in notebook.run(
        "sleeping.cancel(); print('got', await worker.version.call_one())"
    )

    notebook.run(WORKER.format(2))
    assert "got 2" in notebook.run("print('got', await worker.version.call_one())")
    crashed = notebook.run("await worker.crash.call_one()")
    assert "SupervisionError" in crashed and "SIGSEGV" in crashed
    wait_until(lambda: notebook.run("pass") is None or "Unhandled monarch error" in notebook.shown)

    notebook.run(WORKER.format(3))
    assert "got 3" in notebook.run("print('got', await worker.version.call_one())")
    assert notebook.shown.count("KeyboardInterrupt") == 1 and "SystemExit" not in notebook.shown
