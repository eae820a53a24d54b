"""The program that a job runs on each machine, around its worker.

python -m monarch.job._node login PORT          the key comes on stdin, whose end ends the worker
python -m monarch.job._node slurm PORT FOLDER   the key is in the folder, and the port goes there
"""

import errno
import os
import socket
import sys
import threading
import time
from collections import deque
from subprocess import Popen

from monarch._runtime.network import key as _key
from monarch.actor import _worker_loop
from monarch.job import _store

#: What a node's file holds in place of a port: its worker was shut down, or has ended otherwise.
RETIRED, ENDED = "retired", "ended"
# A worker that dies is started again, unless it has been so often within that time.
_STARTS_MAX, _STARTS_WITHIN_S = 5, 60


def round_folder(folder: str, job_id: str, requeues: str) -> str:
    """It has a file for each node of one run of one Slurm job."""
    return os.path.join(folder, f"nodes-{job_id}-{requeues}")


def own_round_folder(folder: str) -> str:
    requeues = os.environ.get("SLURM_RESTART_COUNT", "0")
    return round_folder(folder, os.environ["SLURM_JOB_ID"], requeues)


def _start(port: str, key: _key.Key) -> "tuple[Popen[bytes], str]":
    """On a free port, if another job on this machine has that one."""
    everywhere = "tcp://[::]" if socket.has_dualstack_ipv6() else "tcp://0.0.0.0"
    try:
        return _worker_loop.start(f"{everywhere}:{port}", key, announce=True)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    return _worker_loop.start(f"{everywhere}:0", key, announce=True)


def _serve_login(port: str) -> int:
    worker, _ = _start(port, _key.derive(sys.stdin.buffer.readline().strip(), "the job's own"))

    def end_with_input() -> None:
        while os.read(0, 1024):
            pass
        worker.terminate()

    threading.Thread(target=end_with_input, daemon=True).start()
    return _worker_loop.wait_for(worker)[0]


def _serve_slurm(port: str, folder: str) -> int:
    key = _key.load(os.path.join(folder, "key"))
    file = os.path.join(own_round_folder(folder), os.environ["SLURMD_NODENAME"])
    starts: deque[float] = deque(maxlen=_STARTS_MAX)
    status, was_told = 1, False
    try:
        while status != 0 and not was_told:
            if len(starts) == _STARTS_MAX and time.monotonic() - starts[0] < _STARTS_WITHIN_S:
                break
            starts.append(time.monotonic())
            worker, address = _start(port, key)
            _store.write(file, address.rpartition(":")[2].encode())
            status, was_told = _worker_loop.wait_for(worker)
    finally:
        if os.path.exists(file):  # unless the job was killed, and its folder removed
            _store.write(file, (ENDED if status else RETIRED).encode())
    return 0 if was_told else status


if __name__ == "__main__":
    try:
        sys.exit(
            _serve_login(*sys.argv[2:]) if sys.argv[1] == "login" else _serve_slurm(*sys.argv[2:])
        )
    except (OSError, ValueError) as error:
        sys.exit(f"monarch worker on {socket.gethostname()}: {error}")
