"""A type checker sees through `spawn` and the adverbs."""

import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
from monarch.actor import Actor, Port, ValueMesh, concurrent_endpoint, endpoint, this_host

class Counter(Actor):
    def __init__(self, start: int) -> None: ...
    @endpoint
    async def add(self, amount: int, *, note: str = "") -> int:
        return amount
    @concurrent_endpoint
    async def name(self) -> str:
        return ""
    @endpoint(explicit_response_port=True)
    async def later(self, port: Port[float], delay: float) -> None: ...

async def main() -> None:
    procs = this_host().spawn_procs({"gpus": 2})
    counters = procs.spawn("counters", Counter, 0)
    totals: ValueMesh[int] = await counters.add.call(1, note="fine")
    name: str = counters.slice(gpus=0).name.call_one().get()
    delay: float = await counters.later.choose(0.5)
    await counters.stop()
    procs.spawn("counters", Counter, "zero")  # wrong
    counters.add.call("one")  # wrong
    counters.add.broadcast(1, colour="red")  # wrong
    counters.later.call_one()  # wrong
    counters.subtract.call(1)  # wrong
    text: str = counters.add.call_one(1).get()  # wrong
"""


def test_mypy_finds_exactly_the_wrong_calls(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line) for line in re.findall(r"^program.py:(\d+): error", report, re.MULTILINE)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, report
