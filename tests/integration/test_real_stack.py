"""The real TorchFT and TorchTitan train on our process group, under our supervision.

Each runs in its own pinned environment under build/, and in a network with only loopback.
"""

import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.timeout(1800)  # a test may have to install its environment
RUN_TIMEOUT_S = 280

GROUP = """
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
import torch
from monarch.distributed.torchft import ProcessGroupTorchFT
assert "torchft" not in sys.modules
from torchft.checkpointing.pg_transport import PGTransport

timeout = timedelta(seconds=10)
store = torch.distributed.TCPStore("localhost", 0, is_master=True)
groups = [ProcessGroupTorchFT(timeout) for _ in range(3)]

def quorum(number, members):
    def join(rank):
        group, total = members[rank], torch.ones(1)
        group.configure(f"localhost:{store.port}/torchft/{number}/0", "a", rank, len(members))
        group.allreduce([total]).wait()
        return group.rank(), int(total), group.errored()
    print(list(ThreadPoolExecutor(len(members)).map(join, range(len(members)))))

quorum(1, groups)
waiting = groups[0].allreduce([torch.ones(1)])
groups[1].abort()
try:
    waiting.wait()
except torch.distributed.DistBackendError:
    print("failed", groups[0].errored() is not None, groups[1].errored() is not None)
try:
    groups[0].configure("no port", "a", 0, 1)
except ValueError as error:
    print("refused", groups[0].errored() is error)
quorum(2, [groups[1], groups[0]])

source, target = (PGTransport(groups[i], timeout, torch.device("cpu")) for i in (1, 0))
sent = ThreadPoolExecutor().submit(source.send_checkpoint, [1], 7, {"w": torch.arange(3)}, timeout)
print(target.recv_checkpoint(0, source.metadata(), 7, timeout))
sent.result()
"""


def run(environment: str, *arguments: str, status: int = 0) -> str:
    python = [str(ROOT / "scripts/run_with_torchft.sh"), environment]
    subprocess.run([*python, "-c", ""], check=True)  # installs, outside the run's time limit
    result = subprocess.run(
        [*python, "-u", *arguments], cwd=ROOT, capture_output=True, text=True, timeout=RUN_TIMEOUT_S
    )
    assert result.returncode == status, result.stdout + result.stderr[-10_000:]
    return result.stdout


def check_recovery(output: str, causes: dict[int, str]) -> None:
    """Only the victims were replaced, each for its cause. Each healed, and the loss fell."""
    replaced = re.findall(r"^replica (\d) is replaced: (.*)", output, re.MULTILINE)
    assert [int(index) for index, _ in replaced] == list(causes), output
    for index, reason in replaced:
        assert causes[int(index)] in reason
        story = rf"into replica {index} at step (\d+).*replica {index} healed from step 0 to (\d+)"
        ((lost_at, healed_at),) = re.findall(story, output, re.DOTALL)
        assert int(healed_at) > int(lost_at) >= 10
    ((first, last),) = re.findall(r"^loss (\S+) at step \d+, (\S+) at", output, re.MULTILINE)
    assert float(last) < float(first) / 3


def weights(output: str) -> list[str]:
    return re.findall(r"^replica \d has weights (.+)", output, re.MULTILINE)


def test_the_group_follows_quorums_through_failures_and_carries_a_checkpoint() -> None:
    assert run("torchft", "-c", GROUP).splitlines() == [
        "[(0, 3, None), (1, 3, None), (2, 3, None)]",
        "failed True True",
        "refused True",
        "[(0, 2, None), (1, 2, None)]",
        "{'w': tensor([0, 1, 2])}",
    ]


def test_torchft_replicas_end_equal_after_a_kill_a_crash_and_a_hang() -> None:
    output = run("torchft", "examples/torchft_replicas.py")
    check_recovery(output, {0: "SIGKILL", 1: "SIGSEGV", 2: "silent"})
    first, second, third = weights(output)
    assert first == second == third


def test_torchtitan_replicas_end_equal_after_a_kill() -> None:
    output = run("torchtitan", "examples/torchtitan_llama.py")
    check_recovery(output, {1: "SIGKILL"})
    first, second = weights(output)
    assert first == second
    assert len(set(first.split())) == 2  # a shard in each rank
    assert set(re.findall(r"gradients cross replicas by (\S+)", output)) == {"monarch"}


def test_torchtitan_replicas_differ_without_the_repair_of_its_healing() -> None:
    output = run("torchtitan", "examples/torchtitan_llama.py", "--stock-healing", status=1)
    check_recovery(output, {1: "SIGKILL"})
    first, second = weights(output)
    assert first != second
