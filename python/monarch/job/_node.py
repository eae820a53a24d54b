"""A job runs this program on each machine. It starts the worker, and under Slurm restarts it.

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

from monarch._base import sockets
from monarch._runtime import worker_process
from monarch._runtime.network import key as keys
from monarch.job import _store

#: A node's file holds this instead of a port once its worker has been shut down on purpose.
RETIRED = "retired"
#: It holds this once its worker has ended in any other way.
ENDED = "ended"
# A worker that dies is started again, unless it has started this often within this time.
_STARTS_MAX, _STARTS_WITHIN_S = 5, 60


def attempt_folder(folder: str, job_id: str, requeues: str) -> str:
    """Returns the folder with a file for each node. A requeued job gets a new one."""
    return os.path.join(folder, f"nodes-{job_id}-{requeues}")


def own_attempt_folder(folder: str) -> str:
    requeues = os.environ.get("SLURM_RESTART_COUNT", "0")
    return attempt_folder(folder, os.environ["SLURM_JOB_ID"], requeues)


def _start(port: str, key: keys.Key) -> "tuple[Popen[bytes], str]":
    """Starts the worker on `port`, or on a free one if another job on this machine has that."""
    everywhere = f"tcp://{sockets.wildcard_host()}"
    try:
        return worker_process.start(f"{everywhere}:{port}", key, announce=True)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    return worker_process.start(f"{everywhere}:0", key, announce=True)


def _serve_login(port: str) -> int:
    worker, _ = _start(port, keys.derive(sys.stdin.buffer.readline().strip(), "the job's own"))

    def end_with_input() -> None:
        while os.read(0, 1024):
            pass
        worker.terminate()

    threading.Thread(target=end_with_input, daemon=True).start()
    return worker_process.wait_for(worker)[0]


def _serve_slurm(port: str, folder: str) -> int:
    key = keys.load(os.path.join(folder, "key"))
    file = os.path.join(own_attempt_folder(folder), os.environ["SLURMD_NODENAME"])
    starts: deque[float] = deque(maxlen=_STARTS_MAX)
    status = 1
    was_signalled = False
    try:
        while status != 0 and not was_signalled:
            if len(starts) == _STARTS_MAX and time.monotonic() - starts[0] < _STARTS_WITHIN_S:
                break
            starts.append(time.monotonic())
            worker, address = _start(port, key)
            _store.write(file, address.rpartition(":")[2].encode())
            status, was_signalled = worker_process.wait_for(worker)
    finally:
        if os.path.exists(file):  # unless the job was killed, and its folder removed
            _store.write(file, (ENDED if status else RETIRED).encode())
    return 0 if was_signalled else status


if __name__ == "__main__":
    try:
        mode, *arguments = sys.argv[1:]
        sys.exit(_serve_login(*arguments) if mode == "login" else _serve_slurm(*arguments))
    except (OSError, ValueError) as error:
        sys.exit(f"monarch worker on {socket.gethostname()}: {error}")
