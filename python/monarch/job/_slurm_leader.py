"""A Slurm job's batch process: it runs the workers and the client, and ends the job.

python -m monarch.job._slurm_leader ORDERS_AS_JSON srun ...
"""

import contextlib
import glob
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from monarch._base.say import say
from monarch._runtime.preemption import BATCH_VARIABLE
from monarch.job import _node, _slurm_commands, _slurm_nodes
from monarch.job._job import ENCLOSING_VARIABLE

STATE_FILE = "job.pkl"
_LOOK_S = 2
_ASK_SLURM_S = 60


@dataclass
class Orders:
    folder: str
    hosts: int  # without spares
    client: list[str] | None = None
    persists: bool = True
    requeues: int = 0
    serves: str | None = None  # the job that has lost a node, if this one replaces that


def lead(orders: Orders, srun: list[str]) -> int:
    if not os.path.isdir(orders.folder):
        say(
            f"{orders.folder} is not on this node. The job has been killed, or else that folder is "
            "not shared: set MONARCH_KEY_FILE to a path that all nodes see"
        )
        return 1
    heard: set[int] = set()
    client: subprocess.Popen[bytes] | None = None

    def hear(number: int, frame: object) -> None:
        heard.add(number)
        if client and number == signal.SIGUSR1:  # SIGTERM goes to every process anyway
            client.send_signal(number)

    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, hear)
    step = subprocess.Popen(srun, stdin=subprocess.DEVNULL)
    status = None
    if orders.client:
        own = {BATCH_VARIABLE: "1", ENCLOSING_VARIABLE: os.path.join(orders.folder, STATE_FILE)}
        job_id = os.environ["SLURM_JOB_ID"]
        client = subprocess.Popen(orders.client, env=os.environ | own)
        status = _status_of(client)
        if status == 128 + signal.SIGUSR1 and signal.SIGUSR1 in heard:
            if int(os.environ.get("SLURM_RESTART_COUNT", 0)) < orders.requeues:
                _slurm_commands.run("scontrol", "requeue", job_id)
            else:
                say(f"the job has run out of time. `scontrol requeue {job_id}` starts it again")
    if status is None or (orders.persists and not heard):
        status = _serve(orders, step)
    if not orders.serves:
        with contextlib.suppress(_slurm_commands.SlurmError):
            _slurm_commands.cancel(_slurm_nodes.extra_jobs(orders.folder))
        if status == 0 and not heard:  # any other may be requeued
            shutil.rmtree(orders.folder, ignore_errors=True)
    return status


def _serve(orders: Orders, step: subprocess.Popen[bytes]) -> int:
    """Until the workers have ended, or only spares are left."""
    asked_at = 0.0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            step.wait(_LOOK_S)
        if not orders.serves:
            rounds = glob.glob(_node.round_folder(glob.escape(orders.folder), "*", "*"))
            states = [state for each in rounds for state in _slurm_nodes.read_nodes(each).values()]
            if states.count(_node.RETIRED) >= orders.hosts:
                return 0
        elif time.monotonic() > asked_at + _ASK_SLURM_S:
            asked_at = time.monotonic()
            with contextlib.suppress(_slurm_commands.SlurmError):
                if all(main.is_over for main in _slurm_commands.look_up([orders.serves])):
                    return 0
        if step.returncode is not None:
            return _status_of(step)


def _status_of(process: subprocess.Popen[bytes]) -> int:
    return status if (status := process.wait()) >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(lead(Orders(**json.loads(sys.argv[1])), sys.argv[2:]))
