"""Starts the ranks of `torch_ranks.py`, with the variables that torchrun would set.

The work `name-4` has 4 ranks on this host. In `remote_name-4`, each has a host of its own.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import clusters
import namespaces

SCRIPT = Path(__file__).with_name("torch_ranks.py")


def run(starts: Sequence[Callable[..., subprocess.Popen[bytes]]], master: str, remote: bool) -> int:
    """The status of the first rank that fails, for which the others might wait a long time."""
    shared = os.environ | {
        "GLOO_SOCKET_IFNAME": namespaces.INTERFACE if remote else "lo",
        "MASTER_ADDR": master,
        "MASTER_PORT": str(clusters.PORT),
        "OMP_NUM_THREADS": "1",
        "WORLD_SIZE": str(len(starts)),
    }
    command = [sys.executable, str(SCRIPT), *sys.argv[1:]]
    ranks = [
        start(command, env=shared | {"RANK": str(rank), "GROUP_RANK": str(rank if remote else 0)})
        for rank, start in enumerate(starts)
    ]
    while True:
        statuses = [rank.poll() for rank in ranks]
        if any(statuses) or None not in statuses:
            return next(filter(None, statuses), 0)
        time.sleep(10 * clusters.POLL_INTERVAL_S)


def main() -> int:
    name, count = sys.argv[1].split("-")
    if not name.startswith("remote_"):
        return run([subprocess.Popen] * int(count), "127.0.0.1", remote=False)
    with namespaces.network(int(count)) as network:
        return run([host.start for host in network.hosts], network.hosts[0].address, remote=True)


if __name__ == "__main__":
    sys.exit(main())
