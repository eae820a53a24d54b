"""The backend "monarch" needs no actors: it runs under plain torchrun, on one node or several."""

import os
import socket
import subprocess
import sys

import pytest
from hosts import PATIENCE_S

SCRIPT = """
import torch
import torch.distributed as dist

import monarch.distributed

dist.init_process_group("monarch")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
dist.all_reduce(torch.ones(1 << 20), async_op=True)  # exit must cope with one under way
print(f"{total.item()} {' '.join(dist.group.WORLD.routes())}\\n", end="")
"""


@pytest.fixture
def torchrun(tmp_path):
    """Starts a node for each pair of a count of ranks and a key file. Returns how each ended."""
    (tmp_path / "script.py").write_text(SCRIPT)

    def run(*nodes):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(nodes)}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
        started = [
            subprocess.Popen(
                [*command, f"--node-rank={node}", f"--nproc-per-node={ranks}", "script.py"],
                cwd=tmp_path,
                env=os.environ | {"MONARCH_KEY_FILE": str(tmp_path / key)},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for node, (ranks, key) in enumerate(nodes)
        ]
        try:
            return [(*node.communicate(timeout=2 * PATIENCE_S), node.wait()) for node in started]
        finally:
            for node in started:
                node.terminate()

    return run


@pytest.mark.slow
def test_nodes_use_tls_and_the_ranks_of_one_share_memory(torchrun):
    first, second = torchrun((2, "key"), (1, "key"))
    assert (first[2], second[2]) == (0, 0), first[1] + second[1]
    assert sorted(first[0].splitlines()) == ["6 copy shared_memory tls", "6 shared_memory copy tls"]
    assert second[0] == "6 tls tls copy\n"


@pytest.mark.slow
def test_nodes_with_different_keys_both_say_which_file_to_copy(torchrun, tmp_path):
    for output, errors, status in torchrun((1, "one"), (1, "other")):
        assert (output, status) == ("", 1)
        assert "the ranks have different keys" in errors
        assert str(tmp_path / "one") in errors
        assert str(tmp_path / "other") in errors
